"""Tests that a file defines and that would not run, and the idioms that only look like them."""

import importlib.util
import itertools
import sys
import unittest

import pytest
from harness import Outcomes, devtest, python, write

_numbers = itertools.count()
INSTANTIATE = "devtest.instantiate_device_type_tests(TestA, globals())\n"
CASE = "class TestA(TestCase):\n def test_a(self): pass\n"
OTHER = "class TestA(TestCase):\n def test_b(self): pass\n"
BY_HAND = "class TestACPU(TestCase):\n def test_b(self): pass\n"


@pytest.fixture
def run_file(tmp_path, monkeypatch):
    """Import a file, and run it with unittest's own loader."""
    monkeypatch.syspath_prepend(tmp_path)

    def run(source):
        name = f"accounted{next(_numbers)}"
        spec = importlib.util.spec_from_file_location(name, write(tmp_path, source, f"{name}.py"))
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, name, module)
        spec.loader.exec_module(module)
        outcomes = Outcomes()
        unittest.TestLoader().loadTestsFromModule(module).run(outcomes)
        return outcomes

    return run


LOST = {
    "a method twice": (CASE + " def test_a(self): 1", "TestA.test_a never runs, because line 7"),
    "a template twice": (CASE + " def test_a(self, device): 1\n" + INSTANTIATE, "line 7 uses"),
    "a method assigned over": (CASE + " def f(self): 1\n test_a = f", "line 8 uses the same name"),
    "a method twice in a mixin": (
        "class M:\n def test(self): 0\n def test(self): 1\nclass T(M, TestCase): pass",
        "M.test never runs",
    ),
    "a method twice in a factory": (
        "def f():\n class T(TestCase):\n  def test(s): 0\n  def test(s): 1\n return T\nT = f()",
        "T.test never runs",
    ),
    "a class twice": (CASE + OTHER, "TestA never runs, because line 7"),
    "a class twice, expanded in place": (
        CASE + "devtest.instantiate_parametrized_tests(TestA)\n" + OTHER,
        "TestA never runs",
    ),
    "a subclass twice": (
        CASE + "class TestB(TestA): n = 1\nclass TestB(TestA): n = 2",
        "TestB never runs",
    ),
    "a class twice in one branch": (
        "if True:\n class T(TestCase):\n  def test(s): 0\n class T(TestCase):\n  def test(s): 1",
        "T never runs",
    ),
    "an import over a class": (CASE + "from unittest import TestCase as TestA", "TestA never runs"),
    "by hand, then generated": (BY_HAND + CASE + INSTANTIATE, "TestACPU is replaced by the class"),
    "generated, then by hand": (CASE + INSTANTIATE + BY_HAND, "TestACPU replaces the class"),
    "two templates of one name": (CASE + INSTANTIATE + OTHER + INSTANTIATE, "TestACPU is replaced"),
    "no_grad on a class": ("@torch.no_grad()\n" + CASE, "turned it into a function"),
    "no_grad called on a class": (CASE + "TestA = torch.no_grad()(TestA)", "into a function"),
    "a class decorator without return": ("@(lambda cls: None)\n" + CASE, "turned it into None"),
    "a decorator without return": (
        "class TestA(TestCase):\n @(lambda f: None)\n def test_a(self): 1\n" + INSTANTIATE,
        "TestA.test_a never runs, because a decorator turned it into None",
    ),
    "a property": (
        "class T(TestCase):\n @property\n def test_a(self): self.fail()",
        "turned it into a property",
    ),
    "indented too far": (
        "class T(TestCase):\n def test_a(self):\n  pass\n  @devtest.onlyCPU\n  def test_b(self): 1",
        "defined inside test_a",
    ),
    "indented into a with block": (
        "class T(TestCase):\n def test_a(self):\n  with torch.no_grad():\n   def test_b(self): 1",
        "defined inside test_a",
    ),
    "a wrapped class, then another": (
        CASE + "TestA = (lambda c: c)(TestA)\n" + OTHER,
        "never runs",
    ),
    "a loop": ("class T(TestCase):\n for n in (1, 2):\n  def test(s, n=n): 1", "defined in a loop"),
    "a class in a class": (CASE + " class TestB(TestCase):\n  def test(s): 1", "inside a class"),
    "asyncTearDown without a loop": (CASE + " async def asyncTearDown(s): 1", "is never called"),
    "a generator for setUp": (CASE + " def setUp(self): yield", "TestA.setUp is a generator"),
    "a tolerance that nothing reads": (
        "class T(unittest.TestCase):\n @devtest.precisionOverride({torch.half: 1})\n"
        " def test(self): pass\n" + CASE,
        "do not read",
    ),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", LOST)
def test_a_lost_test_is_one_error(run_file, name):
    source, text = LOST[name]
    outcomes = run_file(source)
    [red] = [test for test, kind in outcomes.kinds.items() if kind != "pass"]
    assert outcomes.kinds[red] == "error" and text in outcomes.texts[red], outcomes.texts


RIGHT = {
    "either of two classes": "if torch:\n class T(TestCase):\n  def test(s): 0\nelse:\n"
    " class T(TestCase):\n  def test(s): 1",
    "either of two methods": CASE + " if torch:\n  def test(s): 0\n else:\n  def test(s): 1",
    "a fallback for an import": "try:\n from absent import TestA\nexcept ImportError:\n"
    " class TestA(TestCase):\n  def test(s): 0",
    "a class for another machine": CASE
    + "if not torch:\n class TestB(TestCase):\n  def test(s): 0",
    "an exact copy": CASE + " def test_a(self): pass",
    "a class extended under its own name": CASE + "class TestA(TestA):\n def test_b(self): pass",
    "a base's name used again": CASE + "class TestB(TestA): pass\n" + OTHER,
    "a class kept under another name": CASE + "TestB = TestA\n" + OTHER,
    "a deleted base": CASE + "class TestB(TestA): pass\ndel TestA",
    "a test set to None": CASE + " def test_b(self): 1 / 0\n test_b = None",
    "a test wrapped by assignment": CASE + " test_a = torch.no_grad()(test_a)",
    "one template for each device": CASE
    + INSTANTIATE.replace("())", "(), only_for='cuda')")
    + OTHER
    + INSTANTIATE,
    "one template twice": CASE + "kept = [TestA]\n" + INSTANTIATE.replace("TestA", "kept[0]") * 2,
    "a generated class extended": CASE + INSTANTIATE + "class TestACPU(TestACPU): n = 1",
    "a generated class deleted": CASE
    + INSTANTIATE
    + "del TestACPU\n"
    + BY_HAND.replace("CPU", "B"),
    "a property with a value": CASE + " @property\n def test_size(self): return 3",
    "a property with a setter": CASE
    + " @property\n def test_n(self): return 3\n @test_n.setter\n def test_n(self, n): pass",
    "cases put into the class body": "import sys\ndef expand(f):\n"
    " sys._getframe(1).f_locals[f.__name__ + '_0'] = lambda self: f(self, 0)\n"
    "class T(TestCase):\n @expand\n def test(self, n): pass",
    "a nested function that is called": "class T(TestCase):\n def test(self):\n"
    "  def test_inner(self): pass\n  test_inner(self)",
    "a helper named like a test": "def test_one(x): pass\nclass T(TestCase):\n"
    " def test(self): test_one(1)",
    "a function that holds a doctest": CASE + "def test_it(): '>>> 1'",
    "a loop that keeps each": CASE
    + " for n in 'bc':\n  def test(s): 1\n  locals()[f'test_{n}'] = test",
    "a model named like a test": CASE + "class TestNet(torch.nn.Module):\n def test_step(s): 0",
    "a compiled test with a skip": "class TestA(TestCase):\n"
    " @torch.compile(backend='eager', fullgraph=True)\n @devtest.onlyCPU\n"
    " def test(self, device): torch.ones(1) + 1\n" + INSTANTIATE,
    "a model with a test step": CASE + "class Net(torch.nn.Module):\n def test_step(self): 0\n" * 2,
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_correct_file_passes(run_file, name):
    outcomes = run_file(RIGHT[name])
    assert set(outcomes.kinds.values()) == {"pass"}, outcomes.texts


def test_what_may_be_meant_is_a_visible_skip(run_file):
    outcomes = run_file(CASE + " if torch:\n  def test_a(self): 1\ndef test_bare(tmp_path): pass")
    assert outcomes.kinds == {
        "TestA.test_a": "pass",
        "TestA_not_run.test_a": "skip",
        "Functions_not_run.test_bare": "skip",
    }


def test_a_base_in_another_file_and_a_star_import(run_file, tmp_path):
    (tmp_path / "mixins.py").write_text(
        "class M:\n def test(s): 0\n def test(s): 1\nclass TestA: 1"
    )
    outcomes = run_file(CASE + "from mixins import *\nclass T(M, TestCase): pass")
    errors = {name for name, kind in outcomes.kinds.items() if kind == "error"}
    assert errors == {"M_not_run.test", "TestA_not_run.test_class"}


def test_a_lost_test_is_selected_with_its_class_and_can_be_rerun(tmp_path):
    write(tmp_path, CASE + " def test_a(self): 1\n" + BY_HAND.replace("ACPU", "B"))
    done = devtest(tmp_path, "run", "test_it.py::TestA")
    assert done.events.outcomes == {"TestA.test_a": "passed", "TestA_not_run.test_a": "error"}
    assert "Rerun: devtest run test_it.py::TestA_not_run.test_a" in done.stderr
    done = python(tmp_path, "-m", "pytest", "test_it.py::TestA")
    assert "1 failed, 1 passed" in done.stdout


def test_a_script_names_what_it_does_not_run(tmp_path):
    path = write(tmp_path, CASE + "# test_save needs a folder.\ndef test_save(tmp_path): assert 0")
    assert devtest(tmp_path, "run").events.outcomes["test_save"] == "failed"
    path.write_text(path.read_text() + BY_HAND)
    done = python(tmp_path, path)
    assert done.returncode == 1 and "test_save was not run" in done.stderr
    assert "TestACPU is defined after line 10 has run the tests" in done.stderr
