"""A worker's output is reported with its test, and takes little room however long it is."""

import errno
import os
import random
import re
import sys

import pytest
from harness import devtest, write

from devtest.runner.capture import OutputCollector, WorkerOutput
from devtest.runner.protocol import WorkerFiles

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's C library")

MIB = 2**20

FLOODS = """
import ctypes, os, pathlib, subprocess, tempfile

def disk_usage():
    paths = pathlib.Path(tempfile.gettempdir()).rglob("*")
    return sum(path.stat().st_size for path in paths if path.suffix != ".journal")

def flood(test, write):
    print("first")
    write(b"x" * 30_000_000)
    test.assertLess(disk_usage(), 4 * 2**20)
    print("last")

class T(TestCase):
    def test_python(self): flood(self, lambda data: print(data.decode(), end=""))
    def test_c(self): flood(self, lambda data: ctypes.PyDLL(None).printf(b"%s", data))
    def test_child(self): flood(self, lambda data: subprocess.run("cat", input=data))
    def test_crash(self):
        self.test_c()
        os.abort()
    def test_quiet(self): pass
    def test_reopened(self):
        print("first")
        subprocess.run("echo last > /dev/stderr", shell=True)

class Ranks(devtest.MultiProcessTestCase):
    world_size = 1
    def setUp(self): self._spawn_processes()
    test_rank = T.test_python
"""


@pytest.mark.slow
def test_a_flood_is_capped_while_it_lasts_and_keeps_both_ends(tmp_path):
    write(tmp_path, FLOODS)
    (temporary := tmp_path / "tmp").mkdir()
    events = devtest(tmp_path, "run", "-j1", TMPDIR=str(temporary)).events
    assert [name for name, kind in events.outcomes.items() if kind != "passed"] == ["T.test_crash"]
    assert "SIGABRT" in events.text("T.test_crash")
    outputs = {name: result.get("output", "") for name, result in events.results.items()}
    assert (outputs.pop("T.test_quiet"), outputs.pop("T.test_reopened")) == ("", "first\nlast\n")
    assert len(outputs) == 5
    for output in outputs.values():
        parts = re.fullmatch(r"first\n(x+)\n\[(\d+) bytes cut]\n(x+)last\n", output)
        head, cut, tail = parts.groups()
        assert len(head) + int(cut) + len(tail) == 30_000_000 and len(output) < MIB + 100


def shortened(text):
    if len(text) <= MIB:
        return text
    return f"{text[: MIB // 2]}\n[{len(text) - MIB} bytes cut]\n{text[-MIB // 2 :]}"


@pytest.mark.parametrize("has_pipes", [True, False])
def test_each_step_gets_exactly_its_own_output(tmp_path, monkeypatch, has_pipes):
    def refuse(*arguments):
        raise OSError(errno.EPERM, "no named pipes on this file system")

    if not has_pipes:
        monkeypatch.setattr(os, "mkfifo", refuse)
    files, chance = WorkerFiles.create(tmp_path, 1), random.Random(0)
    sizes = [0, 1, 100, 5000, 70_000] * 40 + [MIB - 1, MIB, MIB + 1, 2 * MIB + 1, 5 * MIB]
    chance.shuffle(sizes)
    collector = OutputCollector(files)
    if not (pid := os.fork()):  # File locks tell processes apart, and not threads.
        status = 1
        try:
            output = WorkerOutput(files)
            for size in sizes:
                text = chance.randbytes(size).hex()[:size]
                os.write(output.descriptor, text.encode())
                assert output.take() == shortened(text)
            os.write(output.descriptor, b"not taken")
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(pid, 0)[1] == 0
    assert collector.read() == "not taken"
    collector.close()
