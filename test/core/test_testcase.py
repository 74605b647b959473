import gc
import logging
import os
import sys
import warnings

import numpy as np
import pytest
import torch
from harness import run

import devtest
from devtest import TestCase

case = devtest.TestCase()


def warn_once():
    """torch warns of a read-only array once per process."""
    torch.from_numpy(np.frombuffer(b"a", dtype=np.uint8))


def test_not_warn_sees_and_names_a_warning_that_was_given_before():
    case.assertNotWarn(lambda: None)
    for _ in range(2):
        with pytest.raises(AssertionError, match=r"(?s)UserWarning: .*not writable.*my note"):
            case.assertNotWarn(warn_once, "my note")
    assert not torch.is_warn_always_enabled()


def test_warns_once_passes_every_time():
    for _ in range(2):
        with case.assertWarnsOnceRegex(UserWarning, ".*not writable"):
            warn_once()


@pytest.mark.parametrize(
    "given",
    [[], [UserWarning("other"), FutureWarning("wanted")], [UserWarning("not wanted")]],
)
def test_warns_once_needs_one_warning_to_match_in_both_ways(given):
    with (
        pytest.raises(AssertionError, match="Expected a UserWarning that starts with 'wanted'"),
        case.assertWarnsOnceRegex(UserWarning, "wanted"),
    ):
        for warning in given:
            warnings.warn(warning, stacklevel=1)


def test_logs_default_to_the_torch_logger():
    with case.assertLogs() as seen:
        logging.getLogger("torch.some").warning("hello")
    assert seen.output == ["WARNING:torch.some:hello"]
    with case.assertNoLogs():
        logging.getLogger("other").warning("hello")
    with pytest.raises(AssertionError, match="hello"), case.assertNoLogs():
        logging.getLogger("torch").warning("hello")


def test_no_unraisable():
    class Noisy:
        def __del__(self):
            raise ValueError("lost")

    hook = sys.unraisablehook
    case.assertNoUnraisable(int, "7", base=8)
    with pytest.raises(AssertionError, match="lost"):
        case.assertNoUnraisable(Noisy)
    assert sys.unraisablehook is hook and gc.isenabled()


def put():
    torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))


def test_nondeterministic_alert():
    case.check_nondeterministic_alert(put, "put_")
    case.check_nondeterministic_alert(lambda: None, "put_", should_alert=False)
    for arguments in [(put, "other"), (lambda: None, "put_"), (put, "put_", False)]:
        with pytest.raises(AssertionError, match="non-deterministic error"):
            case.check_nondeterministic_alert(*arguments)
    assert not torch.are_deterministic_algorithms_enabled()


def test_an_unwanted_alert_counts_when_it_is_only_a_warning():
    def put_if_harmless():
        if torch.is_deterministic_algorithms_warn_only_enabled():
            put()

    with pytest.raises(AssertionError, match="non-deterministic warning"):
        case.check_nondeterministic_alert(put_if_harmless, "put_", should_alert=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.complex64])
def test_compare_with_numpy(dtype):
    case.compare_with_numpy(lambda t: t.flip(0), np.flip, [1, 2, 3], "cpu", dtype)
    case.compare_with_numpy(torch.sum, np.sum, torch.ones(3, dtype=dtype), exact_dtype=False)
    with pytest.raises(AssertionError):
        case.compare_with_numpy(torch.neg, np.abs, [1, 2], dtype=dtype, exact_dtype=False)


def test_an_in_place_function_cannot_change_the_reference():
    with pytest.raises(AssertionError):
        case.compare_with_numpy(torch.Tensor.zero_, np.ravel, torch.ones(3))


def test_compare_with_numpy_takes_any_tensor_but_no_second_dtype():
    tensor = torch.tensor([1j], requires_grad=True).conj()
    case.compare_with_numpy(torch.neg, np.negative, tensor)
    with pytest.raises(devtest.UsageError, match="Leave out"):
        case.compare_with_numpy(torch.neg, np.negative, tensor, dtype=torch.float32)


def test_compare_with_reference():
    sample = devtest.SampleInput(torch.ones(2), args=(torch.ones(2),))
    case.compare_with_reference(torch.add, np.add, sample)
    case.compare_with_reference(torch.add, np.subtract, sample, atol=2, rtol=0)
    with pytest.raises(AssertionError):
        case.compare_with_reference(torch.add, np.subtract, sample)


ones = torch.ones(2, 2)


@pytest.mark.parametrize(
    ("method", "first", "right", "wrong"),
    [
        ("assertEqualIgnoreType", ones, ones.long(), ones.long() * 2),
        ("assertEqualBroadcasting", ones, 1, 2),
        ("assertEqualBroadcasting", ones, [1, 1], [1, 2]),
        ("assertEqualBroadcasting", ones.long(), 1, 1.5),
        ("assertEqualTypeString", ones, torch.zeros(1), ones.double()),
        ("assertEqualTypeString", ones, ones, ones.to_sparse()),
        ("assertObjectIn", ones, [None, ones], [ones.clone()]),
        ("assertGreaterAlmostEqual", 1.0, 1 + 1e-9, 1 + 1e-6),
        ("assertGreaterAlmostEqual", torch.tensor(1.0), 0, 2),
        ("assertGreaterAlmostEqual", 1.0, -5, float("nan")),
    ],
)
def test_small_assertions(method, first, right, wrong):
    getattr(case, method)(first, right)
    with pytest.raises(AssertionError):
        getattr(case, method)(first, wrong)


def test_greater_almost_equal_margins():
    case.assertGreaterAlmostEqual(1, 1.04, places=1)
    case.assertGreaterAlmostEqual(1, 3, delta=2)
    with pytest.raises(AssertionError, match="within 0 delta : note"):
        case.assertGreaterAlmostEqual(1, 1 + 1e-9, delta=0, msg="note")
    with pytest.raises(TypeError):
        case.assertGreaterAlmostEqual(2, 1, places=1, delta=1)


def test_safe_to_dense_sums_repeated_entries():
    sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (2,), check_invariants=True)
    assert case.safeToDense(sparse).tolist() == [0, 5]


@pytest.mark.parametrize("uncoalesced", [False, True])
def test_a_random_sparse_tensor(uncoalesced):
    make = devtest.TestCase().genSparseTensor
    tensor, indices, values = make((50, 60, 3), 2, 8, uncoalesced, "cpu", torch.float64)
    assert (tensor.shape, tensor.is_coalesced()) == ((50, 60, 3), not uncoalesced)
    assert (indices.unique(dim=1).shape[1] <= 4) == uncoalesced
    assert values.sum().isclose(tensor.to_dense().sum())


def test_both_streams_come_back_however_the_process_ends():
    code = "import os; os.write(1, os.environ['WORD'].encode()); os.write(2, b'\\xff'); os._exit(3)"
    env = {**os.environ, "WORD": "out"}
    assert TestCase.run_process_no_exception(code, env=env) == (b"out", b"\xff")


def test_api_usage_is_switched_on_for_the_child_alone():
    code = "import os, sys; sys.exit(os.environ['PYTORCH_API_USAGE_STDERR'])"
    assert TestCase.runWithPytorchAPIUsageStderr(code).strip() == "1"
    assert "PYTORCH_API_USAGE_STDERR" not in os.environ


def test_stderr_may_hold_any_bytes():
    code = "import os, sys; os.write(2, b'\\xff '); sys.exit('\\u6f22')"
    assert TestCase.runWithPytorchAPIUsageStderr(code).strip() == "\\xff 漢"


def test_a_test_that_a_stubbed_decorator_replaced_does_not_end_the_run():
    outcomes = run("""
        from unittest import mock
        class T(TestCase):
            test_stubbed = mock.MagicMock()
            def test_then_this(self): pass
    """)
    assert outcomes.kinds["T.test_then_this"] == "pass"
