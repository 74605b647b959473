import gc
import os
import types
import warnings
from unittest import mock

import pytest
import torch
from harness import run

import devtest

SCOPES = [
    ("set_default_dtype(torch.float64)", torch.get_default_dtype, torch.float64),
    ("disable_gc()", gc.isenabled, False),
    ("set_cwd(os.path.dirname(os.getcwd()))", lambda: os.getcwd() == PARENT, True),
    ("disablecuDNN", lambda: torch.backends.cudnn.enabled, False),
    ("disableMkldnn", lambda: torch.backends.mkldnn.enabled, False),
    ("with_tf32_off", lambda: torch.backends.cudnn.allow_tf32, False),
    ("tf32_enabled()", lambda: torch.backends.cuda.matmul.allow_tf32, True),
    ("wrapDeterministicFlagAPITest", lambda: os.getenv("CUBLAS_WORKSPACE_CONFIG"), ":4096:8"),
    (
        "AlwaysWarnTypedStorageRemoval(True)",
        torch.storage._get_always_warn_typed_storage_removal,
        True,
    ),
]
PARENT = os.path.dirname(os.getcwd())
each_scope = pytest.mark.parametrize(("text", "read", "inside"), SCOPES, ids=[s[0] for s in SCOPES])


@each_scope
def test_a_scope_holds_its_setting_and_puts_it_back(text, read, inside):
    scope, before = eval(f"devtest.{text}"), read()
    assert scope(read)() == inside
    with pytest.raises(KeyError), scope, scope:
        assert read() == inside
        raise KeyError
    assert read() == before


@each_scope
def test_a_scope_on_a_class_covers_each_test(text, read, inside):
    source = f"""
        @devtest.{text}
        class T(TestCase):
            def test_it(self): assert read() == inside
    """
    assert run(source, os=os, read=read, inside=inside).kinds == {"T.test_it": "pass"}


def test_suppress_warnings():
    with warnings.catch_warnings(action="error"):
        devtest.suppress_warnings(warnings.warn)("hidden")
        with pytest.raises(UserWarning):
            warnings.warn("shown", stacklevel=1)


def test_a_test_of_the_deterministic_flag_may_leave_it_on():
    devtest.wrapDeterministicFlagAPITest(torch.use_deterministic_algorithms)(True)
    assert not torch.are_deterministic_algorithms_enabled()


def test_cuda_sync_guard(monkeypatch):
    modes = [0]
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: modes[-1])
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)
    with devtest.CudaSyncGuard("error"):
        assert modes == [0, "error"]
    assert modes == [0, "error", 0]


def test_a_frozen_generator_repeats_itself():
    with devtest.freeze_rng_state():
        first = torch.rand(4)
    seeded = devtest.wrapper_set_seed(torch.rand, 4)
    assert torch.equal(torch.rand(4), first)
    assert torch.equal(devtest.wrapper_set_seed(torch.rand, size=(4,)), seeded)


@pytest.fixture
def ampere(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_tf32_supported", lambda: True)


def runs(*args, only_if=True, **kwargs):
    """Return whether TF32 was on, and the precision, in each run of a test given the arguments."""
    seen, case = [], types.SimpleNamespace(precision=0)

    @devtest.tf32_on_and_off(0.005, only_if=only_if)
    def test(self, device=None, dtype=None):
        seen.append((torch.backends.cuda.matmul.allow_tf32, self.precision))

    test(case, *args, **kwargs)
    assert case.precision == 0
    return seen


def test_a_test_that_could_use_tf32_runs_both_ways(ampere):
    both = [(False, 0), (True, 0.005)]
    assert runs() == runs("cuda:1") == runs(device="cuda", dtype=torch.complex64) == both


def test_any_other_test_runs_once(ampere):
    assert runs("cpu") == runs("cuda", torch.float64) == runs(only_if=False) == [(False, 0)]


def test_a_failure_says_which_run_it_was(ampere):
    @devtest.tf32_on_and_off()
    def test(self):
        assert not torch.backends.cuda.matmul.allow_tf32

    with pytest.raises(AssertionError, match="TF32 was on"):
        test(types.SimpleNamespace())


def test_tf32_on_loosens_comparisons_inside_its_block_only():
    outcomes = run("""
        class T(TestCase):
            def test_it(self):
                with devtest.tf32_on(self, 0.01):
                    self.assertEqual(torch.tensor(1.0), torch.tensor(1.005))
                self.assertNotEqual(torch.tensor(1.0), torch.tensor(1.005))
    """)
    assert outcomes.kinds == {"T.test_it": "pass"}


def test_settings_made_through_either_of_torchs_interfaces_come_back():
    matmul = torch.backends.cuda.matmul
    with devtest.tf32_off():
        torch.set_float32_matmul_precision("medium")
        with devtest.tf32_off():
            assert not matmul.allow_tf32
        assert torch.get_float32_matmul_precision() == "medium"
    with devtest.tf32_off():
        matmul.fp32_precision = "tf32"
        with devtest.tf32_off():
            assert matmul.fp32_precision == "ieee"
        assert matmul.fp32_precision == "tf32"
    assert (matmul.allow_tf32, torch.backends.cudnn.allow_tf32) == (False, True)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)


def test_a_taken_port_is_retried_ten_times():
    taken = RuntimeError("code: -98, message: address already in use")
    assert devtest.retry_on_connect_failures(mock.Mock(side_effect=[taken] * 9 + [7]))() == 7
    with pytest.raises(RuntimeError, match=r"Failing after 10 retries with error: code: -98"):
        devtest.retry_on_connect_failures(mock.Mock(side_effect=[taken] * 10 + [7]))()


def test_other_errors_are_retried_only_if_named():
    outcomes = [RuntimeError("a real bug"), 7]
    with pytest.raises(RuntimeError, match="a real bug"):
        devtest.retry_on_connect_failures(mock.Mock(side_effect=outcomes))()
    retry = devtest.retry_on_connect_failures(connect_errors=(devtest.CONNECT_TIMEOUT, "bug"))
    assert retry(mock.Mock(side_effect=outcomes))() == 7


def test_coalescedonoff_runs_both_ways_and_says_which_failed():
    seen = []
    source = """
        class T(TestCase):
            @devtest.coalescedonoff
            @devtest.dtypes(torch.int8)
            def test_it(self, device, dtype, coalesced):
                seen.append((device, dtype, coalesced))
                assert coalesced
        devtest.instantiate_device_type_tests(T, globals(), only_for="cpu")
    """
    outcomes = run(source, seen=seen)
    assert seen == [("cpu", torch.int8, True), ("cpu", torch.int8, False)]
    assert "With coalesced=False." in outcomes.texts["TCPU.test_it_cpu_int8"]


def test_markers_set_torchs_attributes_and_skip_nothing():
    @devtest.skipCUDAMemoryLeakCheckIf(False)
    @devtest.skipCUDAMemoryLeakCheckIf(True)
    @devtest.skipCUDANonDefaultStreamIf(True)
    def test():
        return "ran"

    assert vars(test) == {"_do_cuda_memory_leak_check": False, "_do_cuda_non_default_stream": False}
    assert test() == "ran"
    strict = devtest.markDynamoStrictTest(nopython=True)(type("T", (), {}))
    assert (strict.dynamo_strict, strict.dynamo_strict_nopython) == (True, True)
    assert devtest.unMarkDynamoStrictTest()(strict).dynamo_strict is False


def test_a_strict_test_raises_dynamos_errors():
    from torch._dynamo import config

    with config.patch(suppress_errors=True):
        assert devtest.markDynamoStrictTest(lambda: config.suppress_errors)() is False
        assert config.suppress_errors
