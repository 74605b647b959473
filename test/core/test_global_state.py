"""What happens around each test: seeding, the state guard and tolerances."""

import os
import random

import numpy as np
import pytest
import torch
from harness import python, run


def test_each_test_is_seeded_even_without_super_set_up():
    draws = []
    run(
        """
        import random, numpy
        class T(TestCase):
            def setUp(self): pass
            def test_a(self):
                draws.append((torch.rand(1).item(), numpy.random.rand(), random.random()))
            test_b = test_a
        """,
        draws=draws,
    )
    first = torch.rand(1, generator=torch.Generator().manual_seed(1234)).item()
    assert draws == [(first, np.random.RandomState(1234).rand(), random.Random(1234).random())] * 2


@pytest.mark.parametrize(
    ("change", "read"),
    [
        ("torch.set_default_dtype(torch.float64)", "torch.get_default_dtype()"),
        ("torch.set_default_device('meta')", "torch.ones(1).device"),
        ("torch.set_grad_enabled(False)", "torch.is_grad_enabled()"),
        ("torch.set_anomaly_enabled(True)", "torch.is_anomaly_enabled()"),
        ("torch.set_num_threads(3)", "torch.get_num_threads()"),
        (
            "torch.use_deterministic_algorithms(True, warn_only=True)",
            "torch.get_deterministic_debug_mode()",
        ),
        ("torch.set_float32_matmul_precision('medium')", "torch.get_float32_matmul_precision()"),
        ("torch.backends.cuda.matmul.allow_tf32 = True", "torch.backends.cuda.matmul.allow_tf32"),
        ("torch.backends.cudnn.allow_tf32 = False", "torch.backends.cudnn.allow_tf32"),
        ("torch.backends.fp32_precision = 'tf32'", "torch.backends.mkldnn.matmul.fp32_precision"),
        (
            "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
            "torch.backends.cudnn.conv.fp32_precision",
        ),
        ("torch.backends.cudnn.benchmark = True", "torch.backends.cudnn.benchmark"),
        ("torch.backends.mkldnn.enabled = False", "torch.backends.mkldnn.enabled"),
        ("torch.backends.cuda.enable_math_sdp(False)", "torch.backends.cuda.math_sdp_enabled()"),
        (
            "torch._C._set_cublas_allow_fp16_reduced_precision_reduction(False, True)",
            "torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction",
        ),
        ("torch.set_autocast_enabled('cpu', True)", "(torch.eye(2) @ torch.eye(2)).dtype"),
        ("torch.set_autocast_enabled('mps', True)", "torch.is_autocast_enabled('mps')"),
        ("torch.set_autocast_dtype('xpu', torch.bfloat16)", "torch.get_autocast_dtype('xpu')"),
        (
            "torch.backends.cuda.matmul.allow_fp16_accumulation = True",
            "torch.backends.cuda.matmul.allow_fp16_accumulation",
        ),
        (
            "torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)",
            "torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()",
        ),
        ("torch._C._set_sdp_priority_order([0, 1, 2, 3, 4])", "torch._C._get_sdp_priority_order()"),
        ("torch._C._set_sdp_use_overrideable(False)", "torch._C._get_overrideable_sdp_enabled()"),
        ("torch.set_printoptions(precision=1)", "str(torch.tensor(0.123))"),
        ("torch.set_flush_denormal(True)", "torch.tensor(1e-40).mul(1).item() > 0"),
        ("torch.set_warn_always(True)", "torch.is_warn_always_enabled()"),
        (
            "torch.__future__.set_swap_module_params_on_conversion(True)",
            "torch.__future__.get_swap_module_params_on_conversion()",
        ),
        ("torch._subclasses.FakeTensorMode().__enter__()", "type(torch.ones(1))"),
        (
            "torch.utils._python_dispatch.BaseTorchDispatchMode().__enter__()",
            "torch.utils._python_dispatch.is_in_torch_dispatch_mode()",
        ),
        ("os.chdir(os.pardir)", "os.getcwd()"),
    ],
)
def test_a_global_setting_is_restored(change, read):
    seen = []
    outcomes = run(
        f"""
        class T(TestCase):
            def test_a(self):
                seen.append({read})
                {change}
                seen.append({read})
            def test_b(self):
                seen.append({read})
                torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()
        """,
        seen=seen,
        os=os,
    )
    assert set(outcomes.kinds.values()) == {"pass"}, outcomes.texts
    assert seen[0] == seen[2] != seen[1]


def test_inference_mode_is_restored_whenever_its_guard_is_destroyed():
    outcomes = run("""
        guards = []
        class T(TestCase):
            def test_a(self):
                torch.set_grad_enabled(False)
                guards.append(torch.inference_mode())
                guards[0].__enter__()
            def test_b(self):
                guards.clear()
                assert not torch.is_inference_mode_enabled()
                x = torch.ones(1, requires_grad=True)
                x.clone().view(1).mul_(2).backward()
                self.assertEqual(x.grad, [2])
    """)
    assert outcomes.kinds == {"T.test_a": "pass", "T.test_b": "pass"}, outcomes.texts


def test_a_class_may_work_in_inference_mode_and_in_a_folder_of_its_own(tmp_path):
    before = os.getcwd()
    outcomes = run(
        """
        import contextlib, os, tempfile
        class T(TestCase):
            @classmethod
            def setUpClass(cls):
                cls.enterClassContext(torch.inference_mode())
                cls.enterClassContext(contextlib.chdir(folder))
            def test_a(self):
                type(self).guard = torch.inference_mode(False)
                self.guard.__enter__()
                with tempfile.TemporaryDirectory() as deleted:
                    os.chdir(deleted)
            def test_b(self):
                assert torch.is_inference_mode_enabled() and folder.samefile(".")
        """,
        folder=tmp_path,
    )
    assert outcomes.kinds == {"T.test_a": "pass", "T.test_b": "pass"}, outcomes.texts
    assert os.getcwd() == before and not torch.is_inference_mode_enabled()


def test_a_test_may_delete_the_folder_that_it_started_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcomes = run(
        """
        class T(TestCase):
            def test_a(self): folder.rmdir()
            def test_b(self): pass
        """,
        folder=tmp_path,
    )
    assert outcomes.kinds == {"T.test_a": "pass", "T.test_b": "pass"}


def test_a_class_keeps_the_settings_of_its_own_set_up():
    outcomes = run("""
        class T(TestCase):
            @classmethod
            def setUpClass(cls): cls.enterClassContext(torch.no_grad())
            def test_a(self): assert not torch.is_grad_enabled()
            test_b = test_a
    """)
    assert outcomes.kinds == {"T.test_a": "pass", "T.test_b": "pass"}


def test_a_leaked_function_mode_fails_its_test_alone():
    outcomes = run("""
        class T(TestCase):
            def test_a(self): torch.overrides.BaseTorchFunctionMode().__enter__()
            def test_b(self): assert not torch._C._len_torch_function_stack()
    """)
    assert outcomes.kinds == {"T.test_a": "fail", "T.test_b": "pass"}


F32 = "{torch.float32: 2}"
ONE_AND_ZERO = "torch.ones(1), torch.zeros(1)"


@pytest.mark.parametrize(
    ("decorator", "dtype", "arguments", "outcome"),
    [
        (f"precisionOverride({F32})", "float32", ONE_AND_ZERO, "pass"),
        (f"precisionOverride({F32})", "float32", "1.0, torch.zeros(1).double()", "pass"),
        (f"precisionOverride({F32})", "float64", ONE_AND_ZERO, "fail"),
        (f"precisionOverride({F32})", "float32", ONE_AND_ZERO + ", atol=0, rtol=0", "fail"),
        (f"precisionOverride({F32})", "float32", ONE_AND_ZERO + ", atol=1e-4, rtol=0", "pass"),
        (f"precisionOverride({F32})", "float32", "1.0, 0.0, atol=0, rtol=1e-4", "pass"),
        (f"precisionOverride({F32})", "float32", "1.0, 0.0, atol=0.0, rtol=0.0", "fail"),
        (f"precisionOverride({F32})", "float32", "3.0, 0.0, atol=1e-4, rtol=0", "fail"),
        (f"precisionOverride({F32})", "float32", "3.0, 0.0, atol=3, rtol=0", "pass"),
        (f"precisionOverride({F32})", "float32", "4.0, 1.0, atol=0, rtol=1", "pass"),
        (f"precisionOverride({F32})", "float32", "3, 5, atol=1, rtol=0", "fail"),
        (f"precisionOverride({F32})", None, ONE_AND_ZERO + ", atol=1e-4, rtol=0", "pass"),
        (
            "precisionOverride({torch.int8: 2})",
            "int8",
            "torch.tensor([3], dtype=dtype), [5], atol=1, rtol=0",
            "pass",
        ),
        (f"precisionOverride({F32})", "float32", "3, 4", "fail"),
        (f"precisionOverride({F32})", "float32", "torch.tensor(3), torch.tensor(4)", "fail"),
        (f"precisionOverride({F32})", "float32", "torch.tensor(True), torch.tensor(False)", "fail"),
        (f"precisionOverride({F32})", "float32", "self.precision, 2", "pass"),
        (f"precisionOverride({F32})", None, ONE_AND_ZERO, "pass"),
        (f"precisionOverride({F32})", None, "torch.ones(1), 0", "pass"),
        (f"precisionOverride({F32})", None, "torch.ones(1).half(), torch.zeros(1).half()", "fail"),
        ("precisionOverride({torch.int64: 2})", "int64", "torch.tensor([3]), [4]", "pass"),
        ("precisionOverride({torch.int64: 2})", "int64", "torch.tensor(3), 4", "pass"),
        ("precisionOverride({torch.int64: 2})", "int64", "torch.ones(3).shape, (4,)", "fail"),
        ("precisionOverride({torch.bool: 2})", "bool", "torch.tensor([True]), [False]", "fail"),
        ("toleranceOverride({torch.half: devtest.tol(0, 0.5)})", "half", "1.0, 2.0", "pass"),
        ("toleranceOverride({torch.half: devtest.tol(0, 0.5)})", "half", "2.0, 1.0", "fail"),
        ("precisionOverride({torch.half: -1})", "half", "1, 1", "error"),
        ("precisionOverride({'half': 1})", "half", "1, 1", "error"),
        ("toleranceOverride({torch.half: 1})", "half", "1, 1", "error"),
    ],
)
def test_what_an_override_loosens(decorator, dtype, arguments, outcome):
    outcomes = run(f"""
        class T(TestCase):
            @devtest.{decorator}
            {f"@devtest.dtypes(torch.{dtype})" if dtype else ""}
            def test(self, device, dtype=None): self.assertEqual({arguments})
        devtest.instantiate_device_type_tests(T, globals())
    """)
    assert list(outcomes.kinds.values()) == [outcome], outcomes.texts


def test_precision_belongs_to_one_test_and_is_named_in_its_failure():
    outcomes = run("""
        import threading
        class A(TestCase):
            def test_a(self):
                self.precision = 10
                self.assertEqual(1.0, 9.0)
            def test_b(self): self.assertEqual(1.0, 9.0)
        class B(TestCase):
            precision = 2
            def test_a(self): self.assertEqual(1.0, 2.0)
            def test_b(self): self.assertEqual(1.0, 9.0)
            @devtest.dtypes(torch.half)
            @devtest.precisionOverride({torch.half: 9})
            @devtest.toleranceOverride({torch.half: devtest.tol(3, 0)})
            def test_c(self, dtype): self.assertEqual(1.0, 9.0)
        devtest.instantiate_device_type_tests(A, globals())
        devtest.instantiate_device_type_tests(B, globals())
    """)
    assert list(outcomes.kinds.values()) == ["pass", "fail", "pass", "fail", "fail"]
    assert "Tolerance: self.precision." in outcomes.texts["BCPU.test_b_cpu"]
    assert (
        "Tolerance: @toleranceOverride for torch.float16."
        in outcomes.texts["BCPU.test_c_cpu_float16"]
    )


def test_importing_every_name_changes_nothing(tmp_path):
    code = """
import os, random, sys, warnings
import numpy, torch
def state():
    return (
        dict(os.environ), list(warnings.filters), random.getstate(), torch.get_rng_state().tolist(),
        numpy.random.get_state()[1].tolist(), torch.cuda.is_initialized(), torch.get_num_threads(),
    )
before = state()
from devtest import *
assert state() == before
torch.backends.cudnn.benchmark = True
heavy = ("torch._dynamo", "torch._inductor", "torch.testing._internal.common_utils",
         "scipy", "sympy", "pytest")
assert not [name for name in heavy if name in sys.modules]
"""
    done = python(tmp_path, "-c", code)
    assert done.returncode == 0, done.stderr
