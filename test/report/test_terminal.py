"""The console as a terminal shows it."""

import os
import sys

import pexpect
import pyte
from harness import write

SUITE = r"""
import os, time

class T(TestCase):
    def test_a(self):
        print("\x1b[2J\x1b[31mloud\x1b[0m")
        self.fail("[bold]not markup[/bold]")
    def test_b(self): pass
    def test_c(self): time.sleep(1000)
    def test_d(self): pass
"""


def test_a_bar_failures_as_they_happen_and_a_summary_on_ctrl_c(tmp_path):
    write(tmp_path, SUITE)
    screen = pyte.Screen(100, 60)
    stream = pyte.Stream(screen)
    environment = {**os.environ, "TERM": "xterm-256color"}
    arguments = ["-m", "devtest", "run", "-j", "1"]
    with pexpect.spawn(
        sys.executable, arguments, cwd=tmp_path, env=environment, dimensions=(60, 100)
    ) as terminal:

        def watch_for(text):
            while text not in (shown := "\n".join(map(str.rstrip, screen.display)).rstrip()):
                stream.feed(terminal.read_nonblocking(2**16, timeout=60).decode(errors="replace"))
            return shown

        during = watch_for("s  test_it.py::T.test_c")
        assert "2/4  1 failed" in during and "FAIL: test_a" in during
        assert "[bold]not markup[/bold]" in during and "Captured output:\nloud" in during
        terminal.sendintr()
        after = watch_for("FAILED (failures=1)")
        assert "2/4" not in after and "INTERRUPTED: test_c" in after
        assert not screen.cursor.hidden and "KeyboardInterrupt" not in after
        assert terminal.wait() == 1
