"""Describe an operator once, and templates test it for each dtype and sample.

Try ``python test_operators.py -v --op swish``, or ``--sample 1 --dtype float64``.
"""

import numpy as np
import torch

from devtest import (
    OpInfo,
    SampleInput,
    TestCase,
    floating_types,
    gradcheck,
    instantiate_device_type_tests,
    make_tensor,
    op_db,
    ops,
    run_tests,
)


def swish(x, beta=1.0):
    """The code under test."""
    return x * torch.sigmoid(beta * x)


def swish_samples(op, device, dtype, requires_grad, **options):
    for shape, beta in [((), 1.0), ((0, 3), 1.0), ((5, 7), 0.5)]:
        x = make_tensor(shape, device=device, dtype=dtype, requires_grad=requires_grad)
        yield SampleInput(x, beta=beta)


SWISH = OpInfo(
    "swish",
    op=swish,
    ref=lambda x, beta: x / (1 + np.exp(-beta * x)),
    dtypes=floating_types(),
    sample_inputs_func=swish_samples,
)
ASINH = next(op for op in op_db if op.name == "asinh")


class TestOperators(TestCase):
    @ops([SWISH, ASINH], allowed_dtypes=floating_types())
    def test_reference(self, device, dtype, op):
        for sample in op.sample_inputs(device, dtype):
            self.compare_with_reference(op, op.ref, sample)

    @ops([SWISH], allowed_dtypes=[torch.float64])
    def test_gradient(self, device, dtype, op):
        for sample in op.sample_inputs(device, dtype, requires_grad=True):
            self.assertTrue(gradcheck(lambda x, s=sample: op(x, **s.kwargs), sample.input))


instantiate_device_type_tests(TestOperators, globals())

if __name__ == "__main__":
    run_tests()
