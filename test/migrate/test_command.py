"""``devtest migrate`` and the files on disk."""

import os
import shutil
import subprocess

import pytest
from harness import python

from devtest.cli import main

BEFORE = b"from torch.testing._internal.common_utils import TestCase\r\nx = 1"
AFTER = b"from devtest import TestCase\r\nx = 1"


def put(path, data=BEFORE):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def test_it_imports_no_torch(tmp_path):
    path = put(tmp_path / "a.py")
    put(tmp_path / "torch.py", b"raise SystemExit('torch was imported')")
    done = python(tmp_path, "-m", "devtest", "migrate", "a.py")
    assert (done.returncode, done.stderr, path.read_bytes()) == (0, "", AFTER)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_diff_changes_nothing_and_applies(tmp_path, command):
    paths = [put(tmp_path / "a.py"), put(tmp_path / "my tests" / "é.py")]
    put(tmp_path / "kept.py", BEFORE.replace(b"TestCase", b"absent"))
    done = command("--diff", ".")
    assert [path.read_bytes() for path in paths] == [BEFORE, BEFORE]
    assert "kept.py:1: kept absent: no counterpart\nWould rewrite 2 of 3 files" in done.report
    subprocess.run(["git", "-c", "core.autocrlf=false", "apply"], input=done.out, check=True)
    assert [path.read_bytes() for path in paths] == [AFTER, AFTER]


def test_a_search_stays_among_the_projects_own_files(tmp_path, command):
    others = ["outside/a.py", "p/env/a.py", "p/.git/a.py", "p/torch/testing/_internal/a.py", "p/a"]
    untouched = [put(tmp_path / name) for name in others]
    put(tmp_path / "p/env/pyvenv.cfg", b"")
    own = put(tmp_path / "p/sub/helper.py")
    own.chmod(0o750)
    links = {"out": "../outside", "out.py": untouched[0], "in.py": own, "lost.py": "nowhere"}
    for name, target in links.items():
        (tmp_path / "p" / name).symlink_to(target)
    assert "Rewrote 1 of 1 files" in command("p", "p/in.py").report
    assert {path.read_bytes() for path in untouched} == {BEFORE}
    assert (own.read_bytes(), own.stat().st_mode & 0o777) == (AFTER, 0o750)
    assert (tmp_path / "p/in.py").is_symlink()


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (BEFORE + b"\nprint 1", "line 3: Missing parentheses"),
        (BEFORE + b"\n# \xe9", "can't decode byte 0xe9"),
        (BEFORE + b"\0", "null bytes"),
        (b"# coding: klingon\n" + BEFORE, "unknown encoding"),
        (b"# coding: cp932\n# \x87\x90\n" + BEFORE, "Save it as UTF-8"),
        (b"def f():\n from torch.testing._internal.common_utils import *\n", "line 2: import *"),
    ],
)
def test_a_bad_file_is_named_and_the_others_are_migrated(tmp_path, command, data, complaint):
    bad, good = put(tmp_path / "bad.py", data), put(tmp_path / "good.py")
    done = command(".")
    assert (done.status, bad.read_bytes(), good.read_bytes()) == (1, data, AFTER)
    assert done.err.startswith("bad.py: not migrated: ")
    assert complaint in done.err


@pytest.mark.parametrize("links", [[], ["link"]])
def test_a_failed_write_leaves_the_file_whole(tmp_path, capsys, limit_file_size, links):
    path = put(tmp_path / "a.py")
    for name in links:
        os.link(path, tmp_path / name)
    with limit_file_size(10), pytest.raises(SystemExit) as stop:
        main(["migrate", str(path)])
    assert (stop.value.code, path.read_bytes()) == (1, BEFORE)
    assert sorted(os.listdir(tmp_path)) == ["a.py", *links]
    printed = capsys.readouterr()
    assert "File too large" in printed.err and "Rewrote 0" in printed.out


def test_hard_links_stay_one_file(tmp_path, command):
    first = put(tmp_path / "a.py")
    for name in ("b.py", "elsewhere"):
        os.link(first, tmp_path / name)
    assert command(".").status == 0
    assert (first.stat().st_nlink, (tmp_path / "elsewhere").read_bytes()) == (3, AFTER)


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid() != 0, reason="needs root")
def test_a_file_keeps_its_owner_and_gets_a_new_time(tmp_path, command):
    path = put(tmp_path / "a.py")
    os.chown(path, 4321, 8765)
    os.utime(path, (0, 0))
    assert command(".").status == 0 and path.read_bytes() == AFTER
    status = path.stat()
    assert (status.st_uid, status.st_gid) == (4321, 8765) and status.st_mtime > 0


@pytest.mark.parametrize(("target", "complaint"), [("no", "no file"), ("a.txt", "not a Python")])
def test_a_bad_path_stops_it_before_any_change(tmp_path, command, target, complaint):
    path = put(tmp_path / "a.py")
    put(tmp_path / "a.txt")
    done = command("a.py", target)
    assert (done.status, path.read_bytes()) == (2, BEFORE)
    assert complaint in done.err
