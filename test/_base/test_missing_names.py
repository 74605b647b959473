import inspect
import os
import pickle
from unittest import mock

import pytest
import torch
from harness import python

import devtest
from devtest._base import missing_names


@pytest.mark.parametrize("name", devtest.__all__)
def test_each_public_name_resolves(name):
    assert not inspect.ismodule(getattr(devtest, name))


def test_a_star_import_gives_every_name():
    names = {}
    exec("from devtest import *", names)
    assert set(devtest.__all__) <= set(names)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("python_ref_db", "Use op_db"),
        ("skipIfMps", "now spelt skipIfMPS"),
        ("parameterize", "Did you mean 'parametrize'?"),
        ("zzz", "If it exists in torch.testing._internal, you can keep importing it"),
    ],
)
def test_a_missing_name_comes_with_advice(name, advice):
    with pytest.raises(AttributeError, match=f"has no attribute '{name}'") as by_attribute:
        getattr(devtest, name)
    with pytest.raises(ImportError, match=f"cannot import name '{name}'") as by_import:
        exec(f"from devtest import IS_LINUX, {name} as other", {})
    assert advice in str(by_attribute.value)
    assert advice in str(by_import.value)
    assert advice in repr(pickle.loads(pickle.dumps(by_attribute.value)))


def test_the_advice_survives_the_specializing_of_a_hot_function():
    def attempt():
        try:
            from devtest import python_ref_db
        except ImportError as error:
            return str(error)
        return python_ref_db

    assert all("Use op_db" in attempt() for _ in range(100))


def test_no_advice_is_about_a_name_that_exists():
    assert not set(" ".join(missing_names._ADVICE).split()) & set(devtest.__all__)


def test_probing_and_patching_work_as_on_any_module():
    assert not hasattr(devtest, "python_ref_db")
    assert getattr(devtest, "python_ref_db", None) is None
    assert inspect.unwrap(devtest) is devtest
    before = devtest.FILE_SCHEMA
    with mock.patch("devtest.FILE_SCHEMA", "x"), mock.patch("devtest.extra", 1, create=True):
        assert (devtest.FILE_SCHEMA, devtest.extra) == ("x", 1)
    assert before == devtest.FILE_SCHEMA
    assert not hasattr(devtest, "extra")


def test_submodules_import_even_in_a_circle(tmp_path):
    (tmp_path / "circle.py").write_text("from devtest import circle\n")
    source = "import devtest; devtest.__path__.append('.'); from devtest import circle, settings"
    assert python(tmp_path, "-c", source).stderr == ""


def test_an_error_inside_a_module_is_not_mistaken_for_a_missing_name(monkeypatch):
    monkeypatch.setattr(devtest, "_load", mock.Mock(side_effect=AttributeError("the cause")))
    monkeypatch.delitem(vars(devtest), "TestCase", raising=False)
    with pytest.raises(ImportError, match=r"^devtest.TestCase could not be loaded: the cause"):
        exec("from devtest import TestCase", {})
    with pytest.raises(ImportError, match="the cause"):
        hasattr(devtest, "TestCase")


WITHOUT_EACH_NAME = """
import operator, os, sys, unittest
import torch, devtest

def outcome():
    from devtest import TestCase

    class T(TestCase):
        def test_a(self):
            torch.set_default_dtype(torch.float64)
            self.assertEqual(torch.ones(9), torch.ones(9) + 1e-9)
        def test_b(self):
            assert torch.get_default_dtype() is torch.float32
            self.assertNotEqual(torch.ones(9), torch.zeros(9))

    result = unittest.defaultTestLoader.loadTestsFromTestCase(T).run(unittest.TestResult())
    return "works" if result.wasSuccessful() else result.errors + result.failures

for paths in sys.argv[1:]:
    if not os.fork():
        for path in paths.split():
            owner, name = path.rsplit(".", 1)
            vars(operator.attrgetter(owner)(sys.modules[__name__])).pop(name, None)
        try:
            print(outcome(), flush=True)
        except ImportError as error:
            print(repr(error), flush=True)
        os._exit(0)
    os.wait()
"""
DISPENSABLE = """
torch._C._get_nnpack_enabled torch._C._set_qengine torch._C._get_fp32_precision_getter
torch._C._set_cublas_allow_fp16_reduced_precision_reduction torch._C._set_sdp_use_cudnn
torch._C._is_multithreading_enabled torch._C._get_deterministic_algorithms_warn_only
torch._C._len_torch_function_stack torch._C._disabled_torch_dispatch_impl
torch._C._dynamo.eval_frame._FrameAction torch._GLOBAL_DEVICE_CONTEXT torch._tensor_str.PRINT_OPTS
torch._subclasses.FakeTensor torch.overrides._get_current_function_mode_stack
torch.utils._python_dispatch._disable_current_modes torch.utils._python_dispatch._pop_mode
torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack
torch._C._are_functorch_transforms_active
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks to import devtest anew")
def test_a_name_that_torch_lacks_is_either_not_needed_or_reported(tmp_path):
    needed = "torch.set_flush_denormal"
    done = python(tmp_path, "-c", WITHOUT_EACH_NAME, DISPENSABLE, needed)
    without_many, without_needed = done.stdout.splitlines()
    assert without_many == "works"
    assert "devtest.TestCase could not be loaded" in without_needed
    assert "'set_flush_denormal'" in without_needed
    assert f"torch {torch.__version__}" in without_needed
