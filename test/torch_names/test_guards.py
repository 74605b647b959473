import gc
import os
import warnings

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


def test_hints_set_torchs_attributes_and_skip_nothing():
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


def test_a_strict_test_lets_dynamos_errors_out():
    from torch._dynamo import config

    with config.patch(suppress_errors=True):
        assert devtest.markDynamoStrictTest(lambda: config.suppress_errors)() is False
        assert config.suppress_errors
