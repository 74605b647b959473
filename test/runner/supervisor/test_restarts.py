"""A worker that dies in a journalled call is replaced, and the test is told of the crash."""

import signal
import subprocess
import sys
import time

import pytest
from harness import Events, devtest, python, slow, write

from devtest._base.call_journal import MAX_RESTARTS

SEARCH = """
import ctypes, os, time
from devtest._base import call_journal

def segfault():
    print("about to die")
    ctypes.string_at(0)

def is_first_run(name):
    return not os.path.exists(name) and not open(name, "w").close()

def search(*calls):
    call_journal.begin_search()
    crashes = []
    for number, call in enumerate(calls):
        try:
            call_journal.run_journalled(f"op(input {number})", call)
        except call_journal.ProcessCrash as crash:
            crashes.append(f"{number}: {crash}")
    return crashes

def check(*calls):
    assert not (crashes := search(*calls)), "\\n".join(crashes)
"""
CRASHES = """
class T(TestCase):
    def test_a_before(self): open("runs", "a").write("a")
    def test_b_goes_on(self): check(int, segfault, int, os.abort, lambda: os._exit(0))
    def test_c_after(self): open("runs", "a").write("c")
    def test_accepted(self): self.assertEqual(len(search(os.abort, int)), 1)
    def test_second_search(self):
        self.assertEqual([len(search(call)) for call in (int, os.abort, int)], [0, 1, 0])
    def test_not_reached(self):
        if is_first_run("not reached"):
            search(os.abort)
    def test_skipped_later(self):
        if not is_first_run("skipped"):
            self.skipTest("no longer")
        search(os.abort)
    def test_between_calls(self):
        search(int, int)
        os.abort()
    def test_between_without_calls(self): os.abort()
    def test_always(self): search(*[os.abort] * 20)
    def test_abandoned(self):
        if not (crashes := search(int, int)):
            call_journal.abandon_process("left cuda unusable")
        self.assertEqual(crashes, ["1: left cuda unusable"])
    def test_abandoned_too_often(self):
        for count in range(20):
            if not search(int):
                call_journal.abandon_process("left cuda unusable")
                self.fail(f"returned after {count}")
    def test_fork(self):
        def fork():
            if not (pid := os.fork()):
                search(int, int, int)
                os._exit(0)
            os.waitpid(pid, 0)
            os.abort()
        self.assertEqual([crash[:2] for crash in search(fork)], ["0:"])
    @devtest.serialTest()
    def test_serial(self): self.assertEqual(len(search(os.abort)), 1)

class SetUp(TestCase):
    @classmethod
    def setUpClass(cls): check(os.abort)
    def test(self): pass
"""
NEEDS_PYTEST = "\ndef test_function(tmp_path): check(os.abort)\n"


@pytest.fixture(scope="module", params=["unittest", slow("pytest")])
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("restarts")
    write(folder, SEARCH + CRASHES + (NEEDS_PYTEST if request.param == "pytest" else ""))
    done = devtest(folder, "run", "-j", 2)
    assert done.returncode == 1, done.stderr
    assert (request.param == "pytest") == (done.events.outcomes.get("test_function") == "failed")
    assert sorted((folder / "runs").read_text()) == ["a", "c"]
    return done.events


def test_the_search_goes_on_after_each_crash(run):
    text = run.text("T.test_b_goes_on")
    assert run.outcomes["T.test_b_goes_on"] == "failed"
    for part in ("1: was killed by SIGSEGV", "3: was killed by SIGABRT", "4: exited with 0"):
        assert part in text
    assert "in op(input 1)" in text and "in segfault" in text and "about to die" in text


@pytest.mark.parametrize("name", ["accepted", "second_search", "abandoned", "fork", "serial"])
def test_a_test_may_accept_a_crash_that_it_was_told_of(run, name):
    assert run.outcomes[f"T.test_{name}"] == "passed", run.text(f"T.test_{name}")


@pytest.mark.parametrize("name", ["T.test_not_reached", "T.test_skipped_later"])
def test_a_crash_that_is_not_met_again_is_an_error(run, name):
    assert run.outcomes[name] == "error"
    assert "was killed by SIGABRT, in the call op(input 0)" in run.text(name)
    assert "Rerun: " in run.text(name)


def test_a_crash_between_calls_names_only_the_tests_own_last_input(run):
    assert run.outcomes["T.test_between_calls"] == "error"
    assert "which had ended, was op(input 1)" in run.text("T.test_between_calls")
    assert "op(input" not in run.text("T.test_between_without_calls")


def test_restarts_are_limited(run):
    text = run.text("T.test_always")
    assert run.outcomes["T.test_always"] == "error"
    assert [n for n in range(20) if f"op(input {n})" in text] == list(range(MAX_RESTARTS + 1))
    assert f"returned after {MAX_RESTARTS}" in run.text("T.test_abandoned_too_often")


def test_a_crash_in_a_fixture_is_not_green(run):
    assert run.outcomes["SetUp.test"] in ("not_run", "error", "failed")


@pytest.mark.slow
def test_a_timeout_is_blamed_on_a_call_only_if_that_took_most_of_the_time(tmp_path):
    source = """
class T(TestCase):
    def test_hangs(self): check(int, lambda: time.sleep(1000), int)
    def test_is_long(self): check(*[lambda: time.sleep(0.05)] * 1000)
"""
    write(tmp_path, SEARCH + source)
    events = devtest(tmp_path, "run", "-j", 1, "--timeout", 3).events
    assert events.outcomes == {"T.test_hangs": "failed", "T.test_is_long": "error"}
    assert "1: timed out after 3 s" in events.text("T.test_hangs")
    assert "op(input " in events.text("T.test_is_long")


@pytest.mark.slow
def test_failfast_waits_for_the_result_of_a_restarted_test(tmp_path):
    source = """
class T(TestCase):
    def test_a(self): search(os.abort)
    def test_b(self): check(os.abort)
    def test_c(self): pass
"""
    write(tmp_path, SEARCH + source)
    events = devtest(tmp_path, "run", "-j", 1, "--failfast").events
    assert events.outcomes == {"T.test_a": "passed", "T.test_b": "failed", "T.test_c": "not_run"}


@pytest.mark.slow
@pytest.mark.parametrize("stuck_in", ["import", "test"])
def test_an_interrupted_restart_keeps_its_crash(tmp_path, stuck_in):
    source = f"""
def stick(place):
    if place == {stuck_in!r} and not is_first_run(place):
        open("stuck", "w").close()
        time.sleep(1000)

stick("import")

class T(TestCase):
    def test(self):
        stick("test")
        search(os.abort)
"""
    write(tmp_path, SEARCH + source)
    command = [sys.executable, "-m", "devtest", "run", "-j", "1", "--events", "events.jsonl"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        while not (tmp_path / "stuck").exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        printed = process.communicate(timeout=60)[1]
    assert process.returncode == 1 and "SIGABRT, in the call op(input 0)" in printed
    assert Events(tmp_path / "events.jsonl").outcomes == {"T.test": "not_run"}


@pytest.mark.parametrize("death", ["segfault", "lambda: os.kill(os.getpid(), 2) or time.sleep(9)"])
def test_without_a_supervisor_the_stack_names_the_input(tmp_path, death):
    source = f"""
call_journal.abandon_process("has nobody to take over")
with call_journal.naming_crashes():
    search(int, {death})
"""
    done = python(tmp_path, "-c", SEARCH + source)
    assert done.returncode < 0 and "in op(input 1)" in done.stderr


@pytest.mark.slow
def test_check_op_reports_a_crash_beside_its_other_findings(tmp_path):
    source = """
        import ctypes

        def double(x):
            if not x.numel():
                ctypes.string_at(0)
            return 2 * x.abs()

        class T(TestCase):
            def test(self):
                devtest.check_op(double, [(torch.rand(3, 5),)], torch_ref=lambda x: 2 * x)
    """
    write(tmp_path, source)
    events = devtest(tmp_path, "run", "-j", 1).events
    text = events.text("T.test")
    assert events.outcomes == {"T.test": "failed"}, text
    assert "was killed by SIGSEGV" in text and "Values: " in text
