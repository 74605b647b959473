import json
import math

import numpy as np
import pytest
import torch
from harness import on_torch_2_13, python

import devtest

PEER = """
import inspect, itertools, json, torch, devtest
from torch.testing._internal import common_dtype, common_utils

def calls(name, function):
    if name == "get_all_math_dtypes":
        return [("cpu",), ("cuda:0",)]
    parameters = inspect.signature(function).parameters
    if "dtypes" in parameters:
        return [(), (torch.bool, torch.float32)]
    return itertools.product((False, True), repeat=len(parameters))

def call(function, args):
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.KEYWORD_ONLY for parameter in parameters.values()):
        return function(**dict(zip(parameters, args)))
    return function(*args)

same = {}
for name in devtest.__all__:
    if inspect.isfunction(theirs := getattr(common_dtype, name, None)):
        ours = getattr(devtest, name)
        same[name] = all(ours(*args) == call(theirs, args) for args in calls(name, theirs))
for module, name in [
    (common_dtype, "float_to_corresponding_complex_type_map"),
    (common_utils, "numpy_to_torch_dtype_dict"),
    (common_utils, "torch_to_numpy_dtype_dict"),
]:
    same[name] = getattr(devtest, name) == getattr(module, name)
print(json.dumps(same))
"""


@on_torch_2_13
def test_dtype_sets_and_tables_are_torchs(tmp_path):
    child = python(tmp_path, "-c", PEER)
    assert child.returncode == 0, child.stderr
    same = json.loads(child.stdout)
    assert len(same) >= 28
    assert [name for name in same if not same[name]] == []


def test_dtype_sets_add_and_refuse_other_things():
    both = devtest.floating_types() + devtest.custom_types(torch.bool)
    assert both == (torch.float32, torch.float64, torch.bool)
    with pytest.raises(devtest.UsageError, match="not a dtype"):
        devtest.all_types_and([torch.bool])


def test_numpy_dtypes_convert_in_any_spelling():
    for spelling in (np.int64, np.dtype("int64"), np.longlong):
        assert devtest.numpy_to_torch_dtype(spelling) is torch.int64
    assert devtest.has_corresponding_torch_dtype(np.dtype(bool))
    assert not devtest.has_corresponding_torch_dtype(np.dtype("U3"))


@pytest.mark.parametrize("value", [np.int16(-2), np.float32(1.5), np.complex64(1 + math.inf * 1j)])
def test_bytes_to_scalar_keeps_every_bit(value):
    dtype = devtest.numpy_to_torch_dtype(value.dtype)
    scalar = devtest.bytes_to_scalar(list(value.tobytes()), dtype, "cpu")
    assert (scalar.shape, scalar.numpy().tobytes()) == ((), value.tobytes())


def test_bytes_to_scalar_checks_its_bytes():
    assert devtest.bytes_to_scalar([7], torch.bool, "cpu").view(torch.uint8) == 1
    for wrong in ([1], [1, 256]):
        with pytest.raises(ValueError, match="takes 2 bytes"):
            devtest.bytes_to_scalar(wrong, torch.int16, "cpu")


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.float8_e5m2, torch.cfloat])
def test_noncontiguous_like_keeps_the_values(dtype):
    x = devtest.make_tensor((2, 3), "cpu", dtype, requires_grad=True)
    y = devtest.noncontiguous_like(x)
    assert (y.tolist(), y.requires_grad, y.is_leaf) == (x.tolist(), x.requires_grad, True)
    assert not y.is_contiguous()
    assert devtest.noncontiguous_like(y) is y


def test_noncontiguous_like_poisons_the_gaps():
    y = devtest.noncontiguous_like(torch.ones(4))
    assert y.as_strided((4,), (1,)).sum().isnan()


def test_is_iterable_of_tensors():
    x = torch.ones(2)
    assert devtest.is_iterable_of_tensors([x, x])
    assert devtest.is_iterable_of_tensors((), include_empty=True)
    for other in (x, [], [x, 1], 3, "ab", iter([x]), np.array(1.0)):
        assert not devtest.is_iterable_of_tensors(other)


def test_clone_input_helper_clones_tensors_and_leaves_strings():
    x = torch.ones(2)
    (clone,), word = devtest.clone_input_helper([[x], "mean"])
    assert torch.equal(clone, x) and clone.data_ptr() != x.data_ptr()
    assert word == "mean"
