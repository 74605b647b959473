"""A device-generic suite: each template runs on every device, for each dtype and parameter.

Try ``python test_softmax.py -v``, then ``TestSoftmax.test_sums_to_one`` or ``--dtype bfloat16``.
"""

import torch

from devtest import (
    TestCase,
    dtypes,
    dtypesIfCUDA,
    gradcheck,
    instantiate_device_type_tests,
    make_tensor,
    onlyCUDA,
    parametrize,
    precisionOverride,
    run_tests,
)


def softmax(x, dim):
    """The code under test."""
    exponentials = (x - x.amax(dim, keepdim=True)).exp()
    return exponentials / exponentials.sum(dim, keepdim=True)


class TestSoftmax(TestCase):
    @parametrize("dim", [0, -1])
    @parametrize("noncontiguous", [False, True])
    @dtypes(torch.float32, torch.bfloat16)
    @dtypesIfCUDA(torch.float32, torch.bfloat16, torch.float16)
    @precisionOverride({torch.bfloat16: 1e-2, torch.float16: 1e-3})
    def test_matches_torch(self, device, dtype, dim, noncontiguous):
        x = make_tensor(7, 33, device=device, dtype=dtype, noncontiguous=noncontiguous)
        self.assertEqual(softmax(x, dim), torch.softmax(x, dim))

    @dtypes(torch.float32, torch.float64)
    def test_sums_to_one(self, device, dtype):
        x = make_tensor(3, 1000, device=device, dtype=dtype, low=-1e4, high=1e4)
        self.assertEqual(softmax(x, 1).sum(1), [1, 1, 1])

    def test_gradient(self, device):
        x = make_tensor(4, 5, device=device, dtype=torch.float64, requires_grad=True)
        self.assertTrue(gradcheck(lambda x: softmax(x, 1), x))

    def test_refuses_a_missing_dim(self, device):
        self.assertExpectedRaisesInline(
            IndexError,
            lambda: softmax(torch.ones(2, device=device), 3),
            """Dimension out of range (expected to be in range of [-1, 0], but got 3)""",
        )

    @onlyCUDA
    def test_matches_the_cpu(self, device):
        x = make_tensor(64, 64, device=device, dtype=torch.float32)
        self.assertEqual(softmax(x, 1), softmax(x.cpu(), 1))


instantiate_device_type_tests(TestSoftmax, globals())

if __name__ == "__main__":
    run_tests()
