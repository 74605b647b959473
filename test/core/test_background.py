"""Failures that raise nothing in the test's own thread."""

import pytest
from harness import devtest, python, run, slow, write

pytestmark = pytest.mark.filterwarnings(
    "ignore:Exception in thread",
    "ignore::pytest.PytestUnraisableExceptionWarning",
    "ignore:coroutine .* was never awaited",
)

PRELUDE = """
import asyncio, os, pickle, concurrent.futures, threading, time, weakref, numpy as np
from unittest import mock
def in_thread(function, *args):
    thread = threading.Thread(target=function, args=args)
    thread.start()
    thread.join()
def in_pool(function, read=lambda futures: None):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        read([pool.submit(function) for _ in range(3)])
def slowly_fail():
    time.sleep(0.05)
    assert 0
async def failing(): assert 0
async def in_task():
    asyncio.create_task(failing())
    await asyncio.sleep(0)
"""
BODIES = {
    "in_thread(self.assertEqual, 1, 2)": "fail",
    "in_thread(lambda: 1 / 0)": "error",
    "in_thread(torch.add, 'no tensor')": "error",
    "in_thread(__import__('pytest').fail, 'why')": "fail",
    "self.addCleanup(in_thread, self.fail)": "fail",
    "in_pool(self.fail)": "fail",
    "asyncio.run(in_task())": "fail",
    "r = weakref.ref(f := lambda: 0, self.fail); del f": "fail",
    "failing()": "error",
    "self.assertTrue(failing())": "error",
    "self.addCleanup(failing)": "error",
    "return torch.allclose(torch.ones(1), torch.zeros(1))": "fail",
    "return torch.arange(2) == 0": "fail",
    "return np.float32(1) == 2": "fail",
    "in_pool(lambda: 1 / 0)": "error",
    "in_pool(lambda: 1 / 0, lambda each: each[0].exception()); in_pool(self.fail)": "fail",
    "in_pool(slowly_fail, lambda each: self.assertRaises(AssertionError, each[0].result))": "pass",
    "return self._compareScalars(1, 2)": "fail",
    "return True": "pass",
    "return torch.zeros(1)": "pass",
    "in_thread(self.assertRaises, AssertionError, self.fail)": "pass",
    "in_thread(__import__('sys').exit)": "pass",
    "in_thread(__import__('json').loads, '')": "pass",
    "with mock.patch('threading.excepthook'): in_thread(self.fail)": "pass",
    "in_pool(self.fail, lambda each: self.assertRaises(AssertionError, each[0].result))": "pass",
    "failing().close()": "pass",
    "mock.AsyncMock()()": "pass",
}


@pytest.mark.parametrize("body", BODIES)
def test_the_outcome_of_a_body(body):
    source = f"{PRELUDE}class T(TestCase):\n def test_a(self):\n  {body}\n def test_b(self): pass"
    outcomes = run(source)
    assert outcomes.kinds == {"T.test_a": BODIES[body], "T.test_b": "pass"}, outcomes.texts


def test_fixtures_async_tests_and_expected_failures():
    outcomes = run(
        PRELUDE
        + """
class A(TestCase):
    async def tearDown(self): pass
    def test(self): pass
class B(TestCase):
    @unittest.expectedFailure
    def test_thread(self): in_thread(self.fail)
    @unittest.expectedFailure
    def test_unawaited(self): failing()
class C(TestCase, unittest.IsolatedAsyncioTestCase):
    async def test(self): return False
"""
    )
    assert list(outcomes.kinds.values()) == ["error", "xfail", "error", "fail"]
    assert "A.tearDown is async and was never awaited" in outcomes.texts["A.test"]


PLAIN = """
class T(unittest.TestCase):
    async def test_async(self): pass
    def test_generator(self): yield
    def test_false(self): return False
    def test_thread(self): in_thread(self.fail)
    def test_fine(self): pickle.dumps([os._exit, vars(self).get('_callTestMethod')])
class U(unittest.TestCase):
    async def tearDown(self): pass
    def test(self): pass
class V(unittest.IsolatedAsyncioTestCase):
    async def test_false(self): return False
    async def test_fine(self): pass
"""


def test_plain_unittest_classes_get_the_same_checks(tmp_path):
    write(tmp_path, PRELUDE + PLAIN)
    assert devtest(tmp_path, "run").events.outcomes == {
        **dict.fromkeys(["T.test_async", "T.test_generator", "U.test"], "error"),
        **dict.fromkeys(["T.test_false", "T.test_thread", "V.test_false"], "failed"),
        **dict.fromkeys(["T.test_fine", "V.test_fine"], "passed"),
    }
    done = python(tmp_path, "-m", "pytest")
    assert "5 failed, 3 passed" in done.stdout and "1 error" in done.stdout, done.stdout


@pytest.mark.parametrize(
    "command", ["test_it.py", slow("-m unittest"), slow("-m pytest"), "-m devtest run"]
)
def test_a_thread_that_fails_after_the_last_test(tmp_path, command):
    source = (
        "class T(TestCase):\n def test(self): threading.Timer(0.3, self.fail, ['late']).start()"
    )
    write(tmp_path, PRELUDE + source)
    done = python(tmp_path, *command.split())
    assert done.returncode == 1 and "late" in done.stdout + done.stderr


def test_a_thread_in_the_first_fixture_of_a_file_that_a_worker_gives_to_pytest(tmp_path):
    source = "@pytest.fixture\ndef early(): in_thread(lambda: 1 / 0)\ndef test(early): pass"
    write(tmp_path, f"import pytest\n{PRELUDE}{source}")
    assert devtest(tmp_path, "run").events.outcomes == {"test": "error"}
