import torch

from devtest import (
    TestCase,
    dtypes,
    instantiate_device_type_tests,
    make_tensor,
    parametrize,
    run_tests,
)


def center(x):
    """Subtract the mean of each row."""
    sums = x @ torch.ones(x.shape[1], 1, dtype=x.dtype)
    return x - sums / 4


class TestCenter(TestCase):
    @parametrize("size", [4, 5])
    @dtypes(torch.float32, torch.float64)
    def test_rows_sum_to_zero(self, device, dtype, size):
        x = make_tensor(3, size, device=device, dtype=dtype)
        self.assertEqual(center(x).sum(1), [0, 0, 0])


instantiate_device_type_tests(TestCenter, globals())

if __name__ == "__main__":
    run_tests()
