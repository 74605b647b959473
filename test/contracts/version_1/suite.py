"""The tests whose run wrote the events, timings and expectations in this folder."""

import unittest

import torch

import devtest

OPS = [op for op in devtest.op_db if op.name == "neg"]


class TestOutcomes(devtest.TestCase):
    @devtest.ops(OPS, allowed_dtypes=[torch.float32, torch.int8])
    def test_passes(self, device, dtype, op):
        for sample in op.sample_inputs(device, dtype):
            self.assertEqual(op(sample.input), -sample.input)

    def test_fails(self, device):
        with self.subTest(size=2):
            self.assertEqual(torch.ones(2), torch.zeros(2))

    def test_raises(self, device):
        print("some output")
        raise KeyError("absent")

    @devtest.onlyCUDA
    def test_is_skipped(self, device):
        pass

    @unittest.expectedFailure
    def test_fails_as_expected(self, device):
        self.fail()


devtest.instantiate_device_type_tests(TestOutcomes, globals())
