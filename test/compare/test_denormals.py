"""Denormal numbers keep their values in a comparison after ``torch.set_flush_denormal(True)``."""

import numpy as np
import pytest
import torch
from harness import python

import devtest

case = devtest.TestCase()

EXACT = {"atol": 0, "rtol": 0}
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES += [torch.complex64, torch.complex128, torch.float8_e5m2]


@pytest.fixture
def flushing():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # A thread that started now would flush for the rest of the run.
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush denormals")
    yield
    is_still_on = not torch.tensor(1, dtype=torch.int32).view(torch.float32).item()
    torch.set_flush_denormal(False)
    torch.set_num_threads(threads)
    assert is_still_on


def ending_in_a_denormal(size, dtype):
    tensor = torch.zeros(size, dtype=dtype)
    tensor.view(torch.uint8)[-dtype.itemsize] = 7
    return tensor


class Opaque(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs)


@pytest.mark.parametrize("size", [1, 5, 100, 5000, 300_000])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_denormal_differs_from_zero(flushing, dtype, size):
    tiny, zeros = ending_in_a_denormal(size, dtype), torch.zeros(size, dtype=dtype)
    case.assertEqual(tiny, tiny.clone(), **EXACT)
    for pair in ((tiny, zeros), (zeros, tiny), (tiny.as_subclass(Opaque), zeros)):
        with pytest.raises(AssertionError, match=f"Mismatched elements: 1 / {size} "):
            devtest.assert_close(*pair, **EXACT)
    case.assertNotEqual(tiny, zeros, atol=0, rtol=0.1)
    case.assertNotEqual(tiny[-100:], [0] * min(size, 100), **EXACT)
    case.assertNotEqual(tiny[-1], 0, **EXACT)
    assert not case._compareTensors(tiny, zeros, **EXACT)[0]


def test_numbers_and_arrays_are_compared_and_shown_as_they_are(flushing):
    array = ending_in_a_denormal(1, torch.float64).numpy()
    number = array.item()
    for pair in ((array, np.zeros(1)), (number, 0.0), ([number], [0.0]), (array[0], 0.0)):
        for check in (case.assertEqual, devtest.assert_close):
            with pytest.raises(AssertionError, match=r"3\.\d+e-323"):
                check(*pair, **EXACT)
    assert "3.5e-323" in case._compareScalars(number, 0.0, **EXACT)[1]


@pytest.mark.slow
def test_threads_that_started_while_flushing_was_on_hide_nothing(tmp_path):
    code = """
import torch, devtest
class Opaque(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *args, **kwargs):
        return super().__torch_function__(*args, **kwargs)

torch.set_flush_denormal(True)
torch.set_num_threads(2)
for dtype in (torch.float32, torch.bfloat16, torch.float64, torch.complex64):
    tiny, zeros = torch.zeros(2, 600, 600, dtype=dtype)
    tiny.view(torch.uint8)[-1, -dtype.itemsize] = 7
    for convert in (torch.clone, torch.t, lambda x: x.as_subclass(Opaque)):
        devtest.TestCase().assertNotEqual(convert(tiny), convert(zeros), atol=0, rtol=0)
        devtest.TestCase().assertNotEqual(convert(tiny), convert(zeros), atol=0, rtol=0.1)
        devtest.TestCase().assertEqual(convert(tiny), convert(tiny), atol=0, rtol=0)
    torch.set_flush_denormal(False)
"""
    done = python(tmp_path, "-c", code)
    assert done.returncode == 0, done.stderr
