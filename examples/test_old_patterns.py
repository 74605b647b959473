"""Five outdated ways to test on several devices, each beside what replaces it.

``python test_old_patterns.py --device sim -v`` shows the difference: every new test moves to the
device and names it, while the old ones quietly stay where they were.
"""

import unittest

import torch

from devtest import (
    TestCase,
    dtypes,
    get_all_device_types,
    instantiate_device_type_tests,
    run_tests,
)

needs_cuda = unittest.skipUnless(torch.cuda.is_available(), "needs CUDA")


class TestOldFlag(TestCase):
    """1. A ``use_cuda`` flag: three functions for one test, and a loop that hides the dtype."""

    def check_abs(self, use_cuda):
        for dtype in (torch.float32, torch.int16):
            x = torch.tensor([-3, 4], dtype=dtype)
            x = x.cuda() if use_cuda else x
            self.assertEqual(x.abs().tolist(), [3, 4])

    def test_abs(self):
        self.check_abs(use_cuda=False)

    @needs_cuda
    def test_abs_cuda(self):
        self.check_abs(use_cuda=True)


class TestNewFlag(TestCase):
    @dtypes(torch.float32, torch.int16)
    def test_abs(self, device, dtype):
        self.assertEqual(torch.tensor([-3, 4], device=device, dtype=dtype).abs().tolist(), [3, 4])


class TestOldLoop(TestCase):
    """2. A loop over devices: a failure does not name one, and none can be run alone."""

    def test_flip(self):
        for device in get_all_device_types():
            self.assertEqual(torch.arange(3, device=device).flip(0).tolist(), [2, 1, 0])


class TestNewLoop(TestCase):
    def test_flip(self, device):
        self.assertEqual(torch.arange(3, device=device).flip(0).tolist(), [2, 1, 0])


class TestOldTwins(TestCase):
    """3. A copy for each device: the copies drift apart."""

    def test_empty_product(self):
        self.assertEqual(torch.empty(0).prod().item(), 1)

    @needs_cuda
    def test_empty_product_cuda(self):
        self.assertEqual(torch.empty(0).cuda().prod().item(), 1)


class TestNewTwins(TestCase):
    def test_empty_product(self, device):
        self.assertEqual(torch.empty(0, device=device).prod().item(), 1)


class TestOldCast(TestCase):
    """4. A casting function: each tensor is made twice, and one that is missed stays behind."""

    def check_trace(self, cast):
        self.assertEqual(cast(torch.eye(4)).trace().item(), 4)

    def test_trace(self):
        self.check_trace(lambda x: x)

    @needs_cuda
    def test_trace_cuda(self):
        self.check_trace(lambda x: x.cuda())


class TestNewCast(TestCase):
    def test_trace(self, device):
        self.assertEqual(torch.eye(4, device=device).trace().item(), 4)


def on_cpu_and_cuda(check):
    def test(self):
        for device in get_all_device_types():
            with self.subTest(device):
                check(self, device)

    return test


class TestOldDecorator(TestCase):
    """5. A decorator with its own list of devices: no other back end ever gets the test."""

    @on_cpu_and_cuda
    def test_cumsum(self, device):
        self.assertEqual(torch.ones(3, device=device).cumsum(0).tolist(), [1, 2, 3])


class TestNewDecorator(TestCase):
    def test_cumsum(self, device):
        self.assertEqual(torch.ones(3, device=device).cumsum(0).tolist(), [1, 2, 3])


instantiate_device_type_tests(TestNewFlag, globals())
instantiate_device_type_tests(TestNewLoop, globals())
instantiate_device_type_tests(TestNewTwins, globals())
instantiate_device_type_tests(TestNewCast, globals())
instantiate_device_type_tests(TestNewDecorator, globals())

if __name__ == "__main__":
    run_tests()
