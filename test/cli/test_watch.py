import os
import re
import signal
import subprocess
import sys
import threading

from harness import write

SUITE = """
import pathlib, time
import kernel

class T(TestCase):
    def test_a(self):
        pathlib.Path("own.txt").write_text(str(time.time()))
        pathlib.Path("own.txt").read_text()
    def test_data(self): self.assertEqual(pathlib.Path("data.txt").read_text(), "good")
    def test_kernel(self):
        while kernel.VALUE == 9:
            pathlib.Path("stuck").touch()
            time.sleep(0.01)
        self.assertEqual(kernel.VALUE, 1)
"""


def test_each_save_reruns_fresh_code_with_failures_first(tmp_path):
    write(tmp_path, SUITE)
    kernel, data = tmp_path / "kernel.py", tmp_path / "data.txt"
    kernel.write_text("VALUE = 1")
    data.write_text("good")
    second = kernel.stat().st_mtime_ns // 10**9 * 10**9

    def save(text):
        """Keep the size and the second, which is all that Python checks bytecode by."""
        nonlocal second
        second += 1000
        (draft := tmp_path / "draft").write_text(text)
        os.utime(draft, ns=(second, second))
        draft.replace(kernel)

    def next_run():
        lines = iter(watch.stderr.readline, "")
        text = "".join(iter(lines.__next__, "Watching for changes. Ctrl-C ends it.\n"))
        return re.findall(r"^test_(\w+) .* \.\.\. (\w+)", text, re.MULTILINE), text

    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    command = [sys.executable, "-m", "devtest", "watch", "-v", "-j", "1", "--timeout", "60"]
    command += ["--junit", "report.xml", "--timings", "timings.json"]
    watch = subprocess.Popen(
        command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True
    )
    guard = threading.Timer(120, watch.kill)  # A missed save must fail the test, and not hang it.
    guard.start()
    try:
        assert next_run()[0] == [("a", "ok"), ("data", "ok"), ("kernel", "ok")]
        (tmp_path / "timings.json").write_text("{")
        save("VALUE = 3")
        assert "not a timings file" in next_run()[1]
        assert "<error" in (tmp_path / "report.xml").read_text()
        (tmp_path / "timings.json").unlink()
        save("VALUE = 2")
        outcomes, text = next_run()
        assert outcomes[-1] == ("kernel", "FAIL") and "Changed: kernel.py\n" in text
        save("VALUE = (")
        assert "SyntaxError" in next_run()[1]
        save("VALUE = 9")
        while not (tmp_path / "stuck").exists():
            assert watch.poll() is None
        save("VALUE = 1")
        assert "INTERRUPTED: test_kernel" in next_run()[1]
        assert next_run()[0] == [("kernel", "ok"), ("a", "ok"), ("data", "ok")]
        data.write_text("bad")
        assert ("data", "FAIL") in next_run()[0]
        write(tmp_path, "class N(TestCase):\n def test_new(self): pass", "test_a_new.py")
        outcomes = next_run()[0]
        assert outcomes[0] == ("data", "FAIL") and ("new", "ok") in outcomes
        watch.send_signal(signal.SIGINT)
        assert watch.communicate(timeout=60)[1] == "" and watch.returncode == 1
    finally:
        guard.cancel()
        watch.kill()
