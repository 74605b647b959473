import re
import shlex
import sys

import pytest
from harness import load, python, write

import devtest

SUITE = """
from devtest import dtypes, op_db, ops

class TestFoo(TestCase):
    @dtypes(torch.float16, torch.bfloat16)
    def test_add(self, device, dtype): pass

    def test_add_(self, device): pass

    @ops([op for op in op_db if op.name in ("asinh", "topk")], allowed_dtypes=[torch.float32])
    def test_op(self, device, dtype, op):
        for sample in op.sample_inputs(device, dtype): pass

devtest.instantiate_device_type_tests(TestFoo, globals(), include_lazy=True)

class TestPlain(unittest.TestCase):
    def test_plain(self): pass
"""
ADD = ["test_add_cpu_bfloat16", "test_add_cpu_float16"]
OPS = ["test_op_asinh_cpu_float32", "test_op_topk_cpu_float32"]


@pytest.fixture
def main(monkeypatch, capsys):
    """Call ``run_tests`` on some source; return the exit status and what it printed."""

    def call(arguments, source=SUITE):
        monkeypatch.setitem(sys.modules, "__main__", load(source))
        with pytest.raises(SystemExit) as stop:
            devtest.run_tests(["test_it.py", *shlex.split(arguments)])
        return stop.value.code, capsys.readouterr().err

    return call


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        ("TestFooCPU.test_add_cpu_float16", ADD[1:]),
        ("TestFooCPU.test_add TestFooCPU.test_add_cpu_float16", ADD),
        ("TestFoo.test_add_", ["test_add__cpu", "test_add__lazy"]),
        ("TestFoo --device CPU", ["test_add__cpu", *ADD, *OPS]),
        ("TestPlain", ["test_plain"]),
        ("--device lazy -k 'add_ and not float' -k plain", ["test_add__lazy", "test_plain"]),
        ("-k 'cpu and (topk or not (op or float))'", ["test_add__cpu", OPS[1]]),
        ("-k '*CPU.*_b*16'", ADD[:1]),
        ("--dtype half --device cpu", ADD[1:]),
        ("--dtype torch.bfloat16,Float16 --device cpu", ADD),
        ("--op topk --device cpu", OPS[1:]),
        ("--sample 0 --device cpu", OPS),
    ],
)
def test_selection(main, arguments, names):
    status, text = main(f"-v {arguments}")
    assert re.findall(r"^(test\w+) .* ok$", text, re.MULTILINE) == names
    assert status == 0 and text.endswith("\nOK\n")


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ("-k nothing", 5, "NO TESTS RAN"),
        ("--sample 99", 5, "NO TESTS RAN (skipped=4)"),
        ("--op top", 5, "NO TESTS RAN"),
        ("--op topk,asin", 2, "Did you mean 'asinh'?"),
        ("--dtype flaot32", 2, "Did you mean 'float32'?"),
        ("--device cdua", 2, "Did you mean 'cuda'?"),
        ("--device xla", 2, "this machine does not have"),
        ("--device ,", 2, "list of names"),
        ("--seed -1", 2, "--seed must be an integer"),
        ("-k 'a and (b'", 2, "expected ')'"),
        ("-k 'a b or c'", 2, "expected 'and' or 'or'"),
        (f"-k '{'not ' * 999}a'", 2, "nested more than"),
        ("TestFo", 2, "Did you mean 'TestFoo'?"),
        ("TestFoo.test_ad", 2, "Did you mean 'test_add'?"),
        ("--nonsense", 2, "unrecognized"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_run_that_checks_nothing_does_not_pass(main, arguments, status, text):
    found, printed = main(arguments)
    assert found == status and text in printed and "OK" not in printed


MIXED = """
class T(TestCase):
    def test_a(self):
        secret = 42
        print("noise")
        self.fail()
    @unittest.skip("why")
    def test_b(self): pass
    @unittest.expectedFailure
    def test_c(self): pass
"""


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ("", "FAILED (failures=1, skipped=1, unexpected successes=1)"),
        ("-f", "Ran 1 test in"),
        ("-b", "Stdout:\nnoise"),
        ("--locals", "secret = 42"),
        ("--durations 3", "s  suite"),
    ],
)
def test_unittests_options(main, arguments, text):
    status, printed = main(arguments, MIXED)
    assert status == 1 and text in printed


def test_an_interrupted_run_keeps_its_results_and_fails(main):
    status, printed = main("", MIXED.replace("self.fail()", "raise KeyboardInterrupt"))
    assert status == 1 and "FAILED (interrupted)" in printed


def test_filters_reach_what_load_tests_adds(main):
    source = """
        def load_tests(loader, tests, pattern):
            class Late(TestCase):
                def test_yes(self): pass
                def test_no(self): self.fail()
            return unittest.TestSuite([Late("test_yes"), Late("test_no")])
    """
    assert main("-k yes", source)[0] == 0
    assert main("", source)[0] == 1


FAILING = """
class TestIt(TestCase):
    @classmethod
    def setUpClass(cls): cls.offset = torch.rand(())

    @devtest.slowTest
    @devtest.parametrize("word", ["it's $a b"])
    @devtest.ops([op for op in devtest.op_db if op.name == "asinh"], dtypes=[torch.float32])
    def test(self, device, dtype, op, word):
        for sample in op.sample_inputs(device, dtype):
            if sample.input.numel() == 1:
                self.assertEqual(sample.input.sum() + self.offset, 100)

devtest.instantiate_device_type_tests(TestIt, globals())

class TestEarlier(TestCase):
    def test(self): torch.rand(5)
"""


def test_the_rerun_command_repeats_the_failure(tmp_path):
    def failure(done):
        assert done.returncode == 1
        return re.search(r"Traceback.*?\n\n", done.stderr, re.DOTALL)[0]

    path = write(tmp_path, FAILING, "test it.py")
    first = failure(python(tmp_path, path, "--seed", 7, PYTORCH_TEST_WITH_SLOW="1"))
    variable, program, *words = shlex.split(re.search("Rerun: (.*)", first)[1])
    assert (program, words[0], words[2]) == ("python", "test it.py", "--sample")
    again = python(tmp_path, *words, **dict([variable.split("=")]))
    assert failure(again) == first and "Ran 1 test" in again.stderr
    assert first.count('  File "') == 1


def test_the_rerun_command_under_unittest(tmp_path):
    write(tmp_path, MIXED)
    done = python(tmp_path, "-m", "unittest", "test_it", DEVTEST_SEED="5")
    assert "Rerun: DEVTEST_SEED=5 python -m unittest test_it.T.test_a\n" in done.stderr


AWKWARD = """
import dataclasses, sys

@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    pass

class A(TestCase):
    def runTest(self): raise Frozen

class B(TestCase):
    @devtest.dtypes(torch.half, torch.half)
    def test_misused(self, device, dtype): pass

    @devtest.ops(devtest.op_db[:1], dtypes=[torch.float32])
    def test_first(self, device, dtype, op): next(op.sample_inputs(device, dtype))

    @devtest.ops(devtest.op_db[:1], dtypes=[torch.float32])
    def test_unsampled(self, device, dtype, op): pass

devtest.instantiate_device_type_tests(B, globals())

class C(TestCase):
    @classmethod
    def setUpClass(cls): sys.exit(0)
    def test(self): pass
"""


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ("A B.test_first", 1, "Ran 2 tests"),
        ("-k nothing", 5, "Ran 0 tests"),
        ("--dtype float32", 1, "generates test_misused_cpu_float16 twice"),
        ("--sample 99 -k 'not misused'", 5, "NO TESTS RAN (skipped=1)"),
        ("C", 1, "1 not run: C.setUpClass failed"),
        ("C.setUp", 2, "has no test"),
    ],
)
def test_no_failure_is_lost(main, arguments, status, text):
    found, printed = main(arguments, AWKWARD)
    assert found == status and text in printed
