"""Tests from case files: each record runs on every device and dtype.

Try ``python test_scatter.py -v``, then change a number in ``cases/scatter.toml``.
"""

from functools import partial

import torch

from devtest import TestCase, cases, dtypes, instantiate_device_type_tests, run_tests


def scatter_(out, source, index, dim, reduce):
    """The code under test. For an extreme it also says where each came from, or -1."""
    result = out.clone().scatter_reduce(dim, index, source, reduce, include_self=False)
    out.copy_(result)
    if reduce not in ("amax", "amin"):
        return out
    places = torch.ones_like(index).cumsum(dim) - 1
    winners = places.where(source == result.gather(dim, index), -1)
    nobody = torch.full_like(out, -1, dtype=torch.int64)
    return out, nobody.scatter_reduce(dim, index, winners, "amax")


def scatter(source, index, dim, reduce, fill):
    shape = list(source.shape)
    shape[dim] = int(index.max()) + 1
    return scatter_(source.new_full(shape, fill), source, index, dim, reduce)


@dtypes(torch.float32, torch.bfloat16, torch.int8, torch.int64)
class TestScatter(TestCase):
    @cases("cases/scatter.toml")
    def test_values(self, device, dtype, case):
        fill = case.get("fill", 0)
        keys = "source", "index", "dim", "reduce"
        case.check(partial(scatter, fill=fill), *keys, inplace=scatter_, fill=fill)

    @cases("cases/scatter_gradients.yaml")
    def test_gradients(self, device, dtype, case):
        keys = "source", "index", "dim", "reduce"
        case.check(partial(scatter, fill=0), *keys, inplace=scatter_, fill=0)

    @cases("cases/scatter_errors.json")
    def test_errors(self, device, dtype, case):
        with self.assertRaisesRegex((IndexError, RuntimeError), case["message"]):
            scatter(case.tensor("source"), case.tensor("index"), case["dim"], case["reduce"], 0)


instantiate_device_type_tests(TestScatter, globals())

if __name__ == "__main__":
    run_tests()
