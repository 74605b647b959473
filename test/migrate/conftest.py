import textwrap
from typing import NamedTuple

import pytest

from devtest.cli import main


class Done(NamedTuple):
    status: int
    out: bytes
    err: str

    @property
    def report(self):
        return self.out.decode()


@pytest.fixture
def command(tmp_path, monkeypatch, capfdbinary):
    """Run ``devtest migrate`` in ``tmp_path``, in this process."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(["migrate", *map(str, arguments)])
        out, err = capfdbinary.readouterr()
        return Done(exit.value.code, out, err.decode())

    return run


@pytest.fixture
def migrate(tmp_path, command):
    """Migrate files, in which ``T.`` is the framework. Return their new text, then the report.

    A second run must change nothing.
    """

    def run(source=None, **others):
        files = others if source is None else {"test_it": source, **others}
        paths = [tmp_path / f"{name.replace('__', '/')}.py" for name in files]
        for path, text in zip(paths, files.values(), strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            spelt = textwrap.dedent(text).replace("T.", "torch.testing._internal.")
            path.write_bytes(spelt.replace("from T ", "from torch.testing._internal ").encode())
        done = command(".")
        assert (done.status, done.err) == (0, "")
        after = [path.read_bytes() for path in paths]
        assert "Rewrote 0 " in command(".").report
        assert [path.read_bytes() for path in paths] == after
        texts = (data.decode().replace("torch.testing._internal", "T") for data in after)
        return (*texts, done.report)

    return run
