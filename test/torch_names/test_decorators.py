import gc
import os
import warnings
from unittest import mock

import pytest
import torch
from harness import on_torch_2_13, python, run, write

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


def test_a_frozen_generator_repeats_itself():
    with devtest.freeze_rng_state():
        first = torch.rand(4)
    seeded = devtest.wrapper_set_seed(torch.rand, 4)
    assert torch.equal(torch.rand(4), first)
    assert torch.equal(devtest.wrapper_set_seed(torch.rand, size=(4,)), seeded)


# cuDNN's precisions cannot be set back to their first state, so this needs a new process.
PRECISIONS = """
backends, cudnn = torch.backends, torch.backends.cudnn

def precisions():
    return {each.fp32_precision for each in (backends.cuda.matmul, cudnn.conv, cudnn.rnn)}

class T(TestCase):
    def test_a_tf32_is_off_and_then_inherited_again(self):
        backends.fp32_precision = "tf32"
        with devtest.tf32_off():
            assert precisions() == {"ieee"} and not cudnn.allow_tf32
            with devtest.tf32_enabled():
                assert precisions() == {"tf32"} and cudnn.allow_tf32
            assert precisions() == {"ieee"}
        assert precisions() == {"tf32"}
        backends.fp32_precision = "ieee"
        assert precisions() == {"ieee"}

    def test_b_the_defaults_are_kept(self):
        with devtest.tf32_off():
            assert precisions() == {"ieee"}
        assert precisions() == {"none", "tf32"} and cudnn.allow_tf32
        backends.fp32_precision = "ieee"
        assert precisions() == {"ieee"}

    def test_c_a_precision_that_was_set_is_kept(self):
        backends.cuda.matmul.fp32_precision = cudnn.conv.fp32_precision = "tf32"
        backends.fp32_precision = "ieee"
        with devtest.tf32_off():
            assert precisions() == {"ieee"}
        assert backends.cuda.matmul.fp32_precision == cudnn.conv.fp32_precision == "tf32"
        assert cudnn.rnn.fp32_precision == "ieee"

    def test_d_the_older_switches_work_in_the_block(self):
        torch.set_float32_matmul_precision("medium")
        with devtest.tf32_off():
            with cudnn.flags(enabled=False):
                pass
            assert not cudnn.allow_tf32 and not backends.cuda.matmul.allow_tf32
        assert cudnn.allow_tf32 and torch.get_float32_matmul_precision() == "medium"
"""


@on_torch_2_13
def test_tf32_is_switched_whichever_interface_has_set_it(tmp_path):
    done = python(tmp_path, write(tmp_path, PRECISIONS))
    assert done.returncode == 0 and "Ran 4 tests" in done.stderr, done.stderr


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


SWAPPED = """
@devtest.instantiate_parametrized_tests
class T(TestCase):
    @devtest.swap([True, False])
    def test_to(self):
        on = torch.__future__.get_swap_module_params_on_conversion()
        assert self.id().endswith(str(on))
"""


def test_swap_generates_a_test_for_each_setting():
    assert run(SWAPPED).kinds == {"T.test_to_swap_False": "pass", "T.test_to_swap_True": "pass"}


@pytest.mark.parametrize(
    ("formats", "arguments", "expected"),
    [
        (["bf16", "tf32"], (), [("ieee", 0), ("bf16", 0.5), ("tf32", 0.25)]),
        (["bf16"], ("cpu", torch.float32), [("ieee", 0), ("bf16", 0.5)]),
        (["bf16"], ("cpu", torch.float64), [("none", 0)]),
        (["bf16"], ("cuda",), [("none", 0)]),
        ([], (), [("none", 0)]),
    ],
)
def test_reduced_float32_runs_in_each_format_of_the_processor(formats, arguments, expected):
    case, seen, onednn = devtest.TestCase(), [], torch.backends.mkldnn

    @devtest.reduced_f32_on_and_off(0.5, 0.25)
    def test(self, device=None, dtype=None):
        assert onednn.conv.fp32_precision == onednn.matmul.fp32_precision
        seen.append((onednn.matmul.fp32_precision, self.precision))

    with mock.patch("devtest._compat.torch_backends.onednn_reduced_formats", lambda: formats):
        test(case, *arguments)
    assert (seen, onednn.matmul.fp32_precision, case.precision) == (expected, "none", 0)


@pytest.mark.parametrize("library", ["Linalg", "Blas"])
def test_the_preferred_library_is_restored_after_a_failure(library):
    choices = ["default"]

    def preferred(choice=None):
        choices.extend([choice] if choice else [])
        return choices[-1]

    @getattr(devtest, f"set{library}BackendsToDefaultFinally")
    def test():
        preferred("other")
        raise KeyError

    name = f"torch.backends.cuda.preferred_{library.lower()}_library"
    with mock.patch(name, preferred), pytest.raises(KeyError):
        test()
    assert choices[-2:] == ["other", "default"]
