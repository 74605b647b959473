import itertools

import pytest
import torch

import devtest
from devtest import SampleInput, dtypes_dispatch_hint, get_supported_dtypes


def test_a_bare_function_is_probed_on_its_operators_samples():
    op = devtest.BinaryUfuncInfo("fmod", dtypes=[], rhs_make_tensor_kwargs={"exclude_zero": True})
    found = get_supported_dtypes(op.op, op.sample_inputs_func, "cpu")
    assert set(found) == set(devtest.all_types_and(torch.half, torch.bfloat16))


def test_probing_sees_every_sample_whichever_was_selected(monkeypatch):
    def refuses_empty_floats(x):
        if x.numel() == 0 and x.is_floating_point():
            raise RuntimeError("no")

    def borrowed(op, device, dtype, requires_grad):
        return devtest.UnaryUfuncInfo("neg").sample_inputs(device, dtype)

    monkeypatch.setenv("PYTORCH_OPINFO_SAMPLE_INPUT_INDEX", "0")
    found = get_supported_dtypes(refuses_empty_floats, borrowed, "cpu")
    assert torch.int8 in found and torch.float32 not in found


def test_a_dtype_without_samples_is_not_supported():
    def samples(op, device, dtype, requires_grad):
        if dtype is not torch.bool:
            yield SampleInput(torch.randn(2, dtype=dtype))

    with pytest.warns(UserWarning, match="was not tried") as caught:
        found = get_supported_dtypes(torch.clone, samples, "cpu")
    assert set(found) == set(devtest.floating_and_complex_types_and(torch.half, torch.bfloat16))
    assert "torch.bool was not tried on cpu: there are no samples" in str(caught[-1].message)


def test_absent_and_unknown_devices():
    with pytest.warns(UserWarning, match="ipu is not available"):
        assert get_supported_dtypes(torch.neg, None, "ipu") == ()
    with pytest.raises(devtest.UsageError, match="Did you mean 'cuda'"):
        get_supported_dtypes(torch.neg, None, "cdua")


def test_every_hint_gives_its_dtypes_back():
    groups = [
        devtest.floating_types(),
        devtest.integral_types(),
        devtest.complex_types(),
        [torch.half],
        [torch.bool],
    ]
    names = {name: getattr(devtest, name) for name in devtest.__all__ if "_types" in name}
    for picks in itertools.product((False, True), repeat=len(groups)):
        dtypes = set().union(*itertools.compress(groups, picks))
        function, text = dtypes_dispatch_hint(dtypes)
        assert set(function()) == set(eval(text, {"torch": torch, **names})) == dtypes


def test_a_hint_starts_from_the_largest_set():
    hint = dtypes_dispatch_hint(devtest.all_types_and(torch.half, torch.bool))
    assert hint.dispatch_fn_str == "all_types_and(torch.bool, torch.float16)"
