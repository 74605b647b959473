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
def project(tmp_path):
    """Write files, and return their paths. ``T.`` is the framework, and ``a__b`` is ``a/b.py``."""

    def write(**files):
        names = (name.replace("__", "/").replace("INIT", "__init__") for name in files)
        paths = [tmp_path / f"{name}.py" for name in names]
        for path, text in zip(paths, files.values(), strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            spelt = textwrap.dedent(text).replace("T.", "torch.testing._internal.")
            path.write_bytes(spelt.replace("from T ", "from torch.testing._internal ").encode())
        return paths

    return write


@pytest.fixture
def migrate(project, command):
    """Migrate files that ``project`` writes. Return their new text, then the report.

    A second run must change nothing.
    """

    def run(source=None, *options, **others):
        files = others if source is None else {"test_it": source, **others}
        paths = project(**files)
        done = command(".", *options)
        assert (done.status, done.err) == (0, "")
        after = [path.read_bytes() for path in paths]
        assert "Rewrote 0 " in command(".", *options).report
        assert [path.read_bytes() for path in paths] == after
        texts = (data.decode().replace("torch.testing._internal", "T") for data in after)
        return (*texts, done.report)

    return run
