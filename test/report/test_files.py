"""Which files a report replaces, and what is left in them when a run stops or the disk is full."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import devtest, load, python, write
from junitparser import JUnitXml

from devtest import run_tests
from devtest.cli import main

SUITE = "class T(TestCase):\n def test(self): pass"
OUTPUTS = "--junit r.xml --events r.jsonl --html r.html"
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and RLIMIT_FSIZE")


@pytest.fixture(scope="module")
def green_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("green")
    write(folder, SUITE)
    assert python(folder, "test_it.py", *OUTPUTS.split()).returncode == 0
    shutil.copy(folder / "r.jsonl", folder / "run.jsonl")
    merging = "run.jsonl --events all.jsonl --timings t.json"
    assert devtest(folder, "report", *merging.split()).returncode == 0
    return folder


@pytest.fixture
def command(green_folder, tmp_path, monkeypatch, capsys):
    """Run a command in this process, in a folder that has the reports of a green run."""
    shutil.copytree(green_folder, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def call(line, source=SUITE):
        words = shlex.split(line)
        with pytest.raises(SystemExit) as stop:
            if words[0] == "test_it.py":
                monkeypatch.setitem(sys.modules, "__main__", load(source, __file__=words[0]))
                run_tests(words)
            main(words)
        return stop.value.code, capsys.readouterr().err

    return call


def contents():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def green_reports(events="r.jsonl"):
    """Name the reports that say that a run passed."""
    xml, page, stream = (Path(name).read_text() for name in ("r.xml", "r.html", events))
    ends = [event for event in map(json.loads, stream.splitlines()) if event["event"] == "ended"]
    verdicts = {
        "junit": xml and not any(suite.errors for suite in JUnitXml.fromfile("r.xml")),
        "html": "<title>OK" in page,
        "events": any(end["status"] == 0 for end in ends),
    }
    return {name for name, is_green in verdicts.items() if is_green}


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("test_it.py --junit test_it.py", "is a Python file"),
        ("test_it.py --events __init__.py", "is a Python file"),
        ("test_it.py --junit pom.xml", "is not a JUnit report"),
        ("test_it.py --junit link", "is not a JUnit report"),
        ("test_it.py --junit r.html", "is not a JUnit report"),
        ("test_it.py --html index.html", "is not the page"),
        ("test_it.py --events data.jsonl", "is not a file of events"),
        ("test_it.py --events .", "is a folder"),
        ("test_it.py --junit new --html ./new", "both name"),
        ("test_it.py --junit pom.xml/r.xml", "Cannot write"),
        ("test_it.py --junit loop", "Cannot write"),
        ("report --html r.jsonl run.jsonl", "is not the page"),
        ("report --timings r.jsonl run.jsonl", "is not a timings file"),
        ("report --timings package.json run.jsonl", "is not a timings file"),
        ("report --events r.jsonl run.jsonl", "that `devtest report` wrote"),
        ("report --events r.jsonl", "required: EVENTS"),
        ("report all.jsonl --events all.jsonl", "is an input"),
        ("diff a b --json package.json", "is not the JSON"),
        ("diff a b --html r.html", "is not the page"),
        ("test_it.py --update-expectations --expectations __init__.py", "is a Python file"),
    ],
)
def test_a_report_replaces_no_other_file(command, line, complaint):
    Path("__init__.py").touch()
    Path("pom.xml").write_text("<project><testsuite/></project>")
    Path("index.html").write_text("<!doctype html><title>devtest</title>My notes")
    Path("data.jsonl").write_text('{"event": "click"}\n')
    Path("package.json").write_text('{"version": 1, "files": ["dist"]}')
    Path("link").symlink_to("pom.xml")
    Path("loop").symlink_to("loop")
    before = contents()
    status, printed = command(line)
    assert status == 2 and complaint in printed
    assert contents() == before


@pytest.mark.parametrize(
    "old",
    [
        b"",
        b'<?xml version="1.0" encoding="utf-8"?><testsuites name="pytest tests"><testsuite',
        b"\xef\xbb\xbf<!-- Surefire -->\r\n<testsuite tests='1'/>",
        "<testsuites/>".encode("utf-16"),
    ],
)
def test_any_junit_report_is_replaced_through_its_links(command, old):
    Path("r.xml").write_bytes(old)
    os.link("r.xml", "hard")
    Path("soft").symlink_to("hard")
    assert command("test_it.py --junit soft")[0] == 0
    assert JUnitXml.fromfile("r.xml").tests == 1 and Path("soft").is_symlink()


def test_each_command_replaces_its_own_reports(command):
    for _ in range(2):
        assert command(f"test_it.py {OUTPUTS} --baseline r.jsonl")[0] == 0
        assert command("report r.jsonl --events all.jsonl --timings t.json")[0] == 0
    assert green_reports() == green_reports("all.jsonl") == {"junit", "html", "events"}
    assert "New: 1" not in Path("r.html").read_text()


@pytest.mark.parametrize(
    "line",
    [
        *(f"{name} no_such.py" for name in ("run", "watch", "check")),
        *(f"{name} --no-such-option" for name in ("run", "watch", "check", "test_it.py")),
        "test_it.py T.no_such",
        "test_it.py --device no_such",
        "test_it.py --expectations no_such.toml",
        "test_it.py --seed x",
        "test_it.py --shard 3/2",
        "test_it.py --baseline no_such.jsonl",
        "test_it.py --shard 1/2 --timings r.xml",
    ],
)
def test_a_run_that_stops_early_leaves_no_green_report(command, line):
    assert command(f"{line} {OUTPUTS}")[0] == 2
    assert not green_reports()


@pytest.mark.parametrize("words", ["no_such.jsonl", "run.jsonl test_it.py", "", "run.jsonl --what"])
def test_a_merge_that_stops_early_leaves_no_green_report(command, words):
    assert command(f"report {words} --junit=r.xml --html r.html --events all.jsonl")[0] == 2
    assert not green_reports("all.jsonl")


@pytest.mark.parametrize("words", ["--suite no_such", "--expectations no_such.toml"])
def test_a_supervised_run_that_stops_early_leaves_no_green_report(command, tmp_path, words):
    done = python(tmp_path, "-m", "devtest", "run", *words.split(), *OUTPUTS.split())
    assert done.returncode == 2 and not green_reports()


def test_help_leaves_the_reports_alone(command):
    before = contents()
    assert command(f"run {OUTPUTS} --help")[0] == 0 and contents() == before


def test_events_that_are_also_read_keep_their_results(command):
    assert command("run no_such.py --timings r.jsonl --events r.jsonl")[0] == 2
    status, printed = command("report r.jsonl")
    assert status == 1 and "Ran 1 test" in printed


def test_a_file_that_fails_to_import_leaves_no_green_report(command, tmp_path):
    start = "from devtest import run_tests\nimport no_such_module\n"
    Path("tool.py").write_text(start)
    python(tmp_path, "tool.py", *OUTPUTS.split())
    assert green_reports() == {"junit", "html", "events"}
    Path("test_it.py").write_text(f"{start}run_tests()")
    assert "no_such_module" in python(tmp_path, "test_it.py", *OUTPUTS.split()).stderr
    assert not green_reports()


@needs_linux
@pytest.mark.parametrize("flag", ["--junit", "--html", "--events", "--timings"])
def test_a_report_that_cannot_be_written_turns_the_others_red(command, flag):
    line = f"report run.jsonl --junit r.xml --html r.html --events all.jsonl {flag} /dev/full"
    status, printed = command(line)
    assert status != 0 and "Cannot write /dev/full: No space left on device." in printed
    assert green_reports("all.jsonl") <= {flag.lstrip("-")} and not printed.endswith("OK\n")


@needs_linux
@pytest.mark.parametrize(("limit", "expected_status"), [(10, 2), (2000, 1)])
def test_a_disk_that_fills_up_gives_a_message(command, limit_file_size, limit, expected_status):
    many = "class T(TestCase):\n" + "".join(f" def test_{n}(self): pass\n" for n in range(100))
    with limit_file_size(limit):
        status, printed = command(f"test_it.py {OUTPUTS}", many)
    assert status == expected_status and "File too large" in printed
    assert ("Ran 100 tests" in printed) == (status == 1)
    assert not list(Path().glob(".*.tmp"))
    assert command("report r.jsonl")[0] != 0
    Path("r.jsonl").write_text("")
    assert not green_reports()


@needs_linux
def test_stdout_gets_one_report_after_what_it_already_has(command, tmp_path):
    Path("log").write_text("earlier\n")
    with open("log", "a") as log:
        words = ["-m", "devtest", "report", "run.jsonl", "--junit", "/dev/stdout"]
        subprocess.run([sys.executable, *words], stdout=log, check=True)
    first, report = Path("log").read_text().split("\n", 1)
    assert first == "earlier" and JUnitXml.fromstring(report.encode()).errors == 0


@needs_linux
def test_a_full_stdout_gives_a_message(tmp_path):
    with open("/dev/full", "w") as full:
        words = [sys.executable, "-m", "devtest", "migrate", tmp_path]
        done = subprocess.run(words, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1 and done.stderr.endswith("No space left on device.\n")
    assert done.stderr.count("\n") == 1
