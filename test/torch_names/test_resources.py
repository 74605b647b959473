import socket
from pathlib import Path

import pytest

import devtest


def test_a_temporary_file_can_be_reopened_and_is_removed(tmp_path):
    with pytest.raises(KeyError), devtest.TemporaryFileName(suffix=".pt", dir=tmp_path) as name:
        Path(name).write_text("content")
        assert [path.suffix for path in tmp_path.iterdir()] == [".pt"]
        raise KeyError
    assert not Path(name).exists()


def test_a_temporary_file_may_be_removed_early_or_kept(tmp_path):
    with devtest.TemporaryFileName(dir=tmp_path) as name:
        Path(name).unlink()
    with devtest.TemporaryFileName(dir=tmp_path, delete=False) as kept:
        pass
    assert list(tmp_path.iterdir()) == [Path(kept)]


def test_a_temporary_directory_goes_with_its_contents():
    with devtest.TemporaryDirectoryName(suffix="-x") as name:
        Path(name, "file").touch()
    assert name.endswith("-x")
    assert not Path(name).exists()


def test_a_buffer_outlives_its_block():
    with devtest.BytesIOContext() as buffer:
        buffer.write(b"kept")
    assert buffer.getvalue() == b"kept"


def test_a_free_port_can_be_bound():
    port = devtest.find_free_port()
    with socket.create_server(("localhost", port)) as server:
        assert server.getsockname()[1] == port
