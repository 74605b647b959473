"""devtest's own machinery on any device. Other tests run it on sim and on simulated CUDA."""

import numpy as np
import torch

import devtest
from devtest import TestCase, dtypes, make_tensor, parametrize

ALL = (*devtest.all_types_and_complex_and(torch.bool, torch.float16, torch.bfloat16),)


class WrongSlope(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 3)


def rows(device, dtype):
    return [(make_tensor(shape, device, dtype),) for shape in [(4, 16), (2, 3, 8)]]


class TestMachinery(TestCase):
    @dtypes(*ALL)
    @parametrize("noncontiguous", [False, True])
    def test_make_tensor(self, device, dtype, noncontiguous):
        x = make_tensor((9, 7), device, dtype, low=0, high=5, noncontiguous=noncontiguous)
        self.assertEqual((x.device, x.dtype), (torch.device(device), dtype))
        self.assertEqual(x.is_contiguous(), not noncontiguous)
        values = x.cpu().to(torch.complex128).real
        self.assertTrue(0 <= values.min() < values.max() <= 5)

    @dtypes(*ALL)
    def test_assert_equal_finds_one_element(self, device, dtype):
        x = torch.zeros(5, 3, device=device, dtype=dtype).t()
        y = x.clone()
        self.assertEqual({"key": [x]}, {"key": [y]})
        y[2, 1] = 1
        for expected in (y, y.cpu()):
            with self.assertRaisesRegex(AssertionError, r"1 / 15(?s:.*)\(2, 1\)"):
                self.assertEqual(x, expected)

    @dtypes(torch.float32, torch.float16, torch.int64)
    def test_assert_equal_on_large_tensors(self, device, dtype):
        x = make_tensor((1100, 1000), device, dtype, low=1, high=9)
        y = x.clone()
        self.assertEqual(x, y)
        y[1099, 3] += 1
        with self.assertRaisesRegex(AssertionError, r"1 / 1100000(?s:.*)\(1099, 3\)"):
            self.assertEqual(x, y)
        self.assertEqual(x, y, atol=1.5, rtol=0)

    def test_assert_equal_reads_views_and_other_kinds(self, device):
        z = torch.tensor([1 + 2j, complex("nan")], device=device)
        self.assertEqual(z.conj()[:1], np.array([1 - 2j], np.complex64))
        self.assertEqual(z.conj().imag[0], -2)
        self.assertEqual(z, z.clone())
        self.assertNotEqual(z, z.conj())

    @devtest.deviceCountAtLeast(2)
    def test_devices_are_told_apart(self, devices):
        x, y = (torch.ones(2, device=device) for device in devices[:2])
        self.assertEqual(x, y)
        with self.assertRaisesRegex(AssertionError, "device"):
            self.assertEqual(x, y, exact_device=True)
        with self.assertRaisesRegex(AssertionError, "device"):
            devtest.assert_close(x, y)

    @parametrize("repeat", range(2))
    def test_each_test_starts_from_the_seed_with_autocast_off(self, device, repeat):
        fresh = torch.Generator(device).manual_seed(1234)
        self.assertEqual(
            torch.rand(3, device=device), torch.rand(3, device=device, generator=fresh)
        )
        self.assertFalse(torch.is_autocast_enabled(self.device_type))
        torch.set_autocast_enabled(self.device_type, True)

    @dtypes(torch.float64, torch.complex128)
    def test_gradcheck(self, device, dtype):
        x = make_tensor((3, 3), device, dtype, requires_grad=True)
        self.assertTrue(devtest.gradcheck(lambda x: (x @ x.mH).sin() / 100, x / 9))
        self.assertTrue(devtest.gradgradcheck(lambda x: x * x, x))
        self.assertFalse(devtest.gradcheck(WrongSlope.apply, x, raise_exception=False))

    def test_check_op(self, device):
        options = {"ref": lambda x: x.sum(-1), "dtypes": [torch.float32], "device": device}
        devtest.check_op(lambda x: x.sum(-1), rows, **options)
        with self.assertRaises(devtest.OpCheckError) as caught:
            devtest.check_op(lambda x: x[..., : x.shape[-1] // 8 * 8].sum(-1), rows, **options)
        self.assertNotEqual(caught.exception.report.findings[0].args[0].shape[-1] % 8, 0)

    def test_check_op_survives_its_own_invalid_inputs(self, device):
        if self.device_type != "cpu" and not self._backend.exclusive:
            self.skipTest("on real hardware, an invalid index leaves the device unusable")
        sample = (
            make_tensor((4, 3), device, torch.float32),
            torch.tensor([0, 2, 1, 1], device=device),
        )
        devtest.check_op(torch.nn.functional.cross_entropy, [sample], dtypes=[torch.float32])


devtest.instantiate_device_type_tests(TestMachinery, globals())
