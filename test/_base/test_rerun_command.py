"""Rerun lines, in the quoting of the user's shell."""

import json
import shlex
import shutil
import subprocess
import sys

import pytest

from devtest._base import rerun_command
from devtest._base.settings import RunConfig

WORDS = [
    "a.py::T.test",
    "a b",
    "it's",
    "\u2019",
    'say "a & b"',
    "$x`;(@,",
    "%PATH%",
    "a b\\",
    "-a.b",
]
OPTIONS = RunConfig(seed=7)


def line_on_windows(monkeypatch, words, **variables):
    with monkeypatch.context() as patch:
        for key in ("MSYSTEM", "PROMPT", "PSModulePath"):
            patch.setenv(key, variables.get(key, ""))
        patch.setattr(sys, "platform", "win32")
        return rerun_command.rerun_by(words, OPTIONS)


def test_git_bash_gets_a_posix_line(monkeypatch):
    line = line_on_windows(monkeypatch, WORDS, MSYSTEM="MINGW64", PSModulePath="C:")
    assert shlex.split(line) == ["DEVTEST_SEED=7", *WORDS]


def test_cmd_gets_double_quotes_and_carets(monkeypatch):
    line = line_on_windows(monkeypatch, ["pytest", *WORDS], PROMPT="$P$G", PSModulePath="C:")
    assert line == (
        'set "DEVTEST_SEED=7" & pytest a.py::T.test "a b" "it\'s" "\u2019" '
        r'^"say \^"a ^& b\^"^" "$x`;(@," ^"^%PATH^%^" "a b\\" "-a.b" & set "DEVTEST_SEED="'
    )


def test_powershell_gets_single_quotes(monkeypatch):
    line = line_on_windows(monkeypatch, ["pytest", r"t\a.py::T", "it's $x"], PSModulePath="C:")
    assert line == r"$env:DEVTEST_SEED='7'; pytest t\a.py::T 'it''s $x'; $env:DEVTEST_SEED=$null"


@pytest.mark.skipif(not shutil.which("pwsh"), reason="needs PowerShell")
def test_powershell_passes_on_every_word(monkeypatch, tmp_path):
    code = "import json, os, sys; print(json.dumps([os.environ['DEVTEST_SEED'], *sys.argv[1:]]))"
    line = line_on_windows(monkeypatch, [sys.executable, "-c", code, *WORDS], PSModulePath="C:")
    (script := tmp_path / "rerun.ps1").write_text(line, encoding="utf-8-sig")
    done = subprocess.run(["pwsh", "-NoProfile", script], capture_output=True, check=True)
    assert json.loads(done.stdout) == ["7", *WORDS]
