"""Each way to install the package gives a working one, far from the checkout."""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.release

ROOT = Path(__file__).parents[1]
USER = """\
import torch

from devtest import TestCase, assert_close, check_op, dtypes, make_tensor, op_db, parametrize


class TestIt(TestCase):
    @parametrize("n", [1, 2])
    @dtypes(torch.float32)
    def test(self, device: str, dtype: torch.dtype, n: int) -> None:
        x: torch.Tensor = make_tensor(n, device=device, dtype=dtype)
        self.assertEqual(x, x, atol=0, rtol=0)
        assert_close(x, x)
        self.assertEqual(x, x, atol="small")  # Wrong.


names: list[str] = [op.name for op in op_db]
count: int = check_op(torch.neg, [(torch.ones(3),)])  # Wrong.
TestIt().test("cpu", torch.float32, "one")  # Wrong.
"""


def run(*command, folder=None, status=0):
    done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with what is committed, its wheel and sdist, and an environment with only torch."""
    home = tmp_path_factory.mktemp("release")
    run("git", "clone", "-q", ROOT, home / "clone")
    run(sys.executable, "-m", "build", "--outdir", home / "dist", home / "clone")
    venv.create(home / "env", with_pip=True)
    run(home / "env/bin/pip", "install", "torch==2.13.0")
    return home


@pytest.mark.parametrize("form", ["*.whl", "*.tar.gz", "git"])
def test_it_installs_and_does_its_main_jobs(home, tmp_path, form):
    source = (
        f"git+{(home / 'clone').as_uri()}" if form == "git" else next(home.glob(f"dist/{form}"))
    )
    run(home / "env/bin/pip", "uninstall", "-y", "devtest")
    run(home / "env/bin/pip", "install", source)
    shutil.copy(ROOT / "examples" / "test_softmax.py", tmp_path)
    (tmp_path / "user.py").write_text(USER)

    def devtest(line):
        return run(home / "env/bin/devtest", *line.split(), folder=tmp_path)

    assert "\nOK" in devtest("run --device cpu,sim --html page.html --junit junit.xml")
    assert "The slowest tests" in (tmp_path / "page.html").read_text()
    assert "\nOK" in devtest("check --op erf --dtype float32 -k samples")
    save = "import torch; torch.save({'x': torch.ones(3)}, 'a.pt')"
    run(home / "env/bin/python", "-c", save, folder=tmp_path)
    devtest("diff a.pt a.pt --html diff.html")

    flags = "--strict", "--python-executable", home / "env/bin/python", "--cache-dir", home / "mypy"
    printed = run(sys.executable, "-m", "mypy", *flags, "user.py", folder=tmp_path, status=1)
    flagged = {int(line.split(":")[1]) for line in printed.splitlines() if ": error:" in line}
    assert flagged == {n for n, line in enumerate(USER.splitlines(), 1) if "# Wrong" in line}, (
        printed
    )
