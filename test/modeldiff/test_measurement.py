import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from harness import python

import devtest
from devtest import UsageError, argmax_coord, calc_rel_diff, compute_smaller_dtype, try_unify_shape


@pytest.mark.parametrize("size", [1e-300, 1, 1e300])
@pytest.mark.parametrize("gap", [1e-9, 1])
def test_rel_diff_is_exact_at_any_size(size, gap):
    x = torch.randn(20, dtype=torch.float64) * size
    y = x + gap * size * torch.randn(20, dtype=torch.float64)
    pairs = [(Fraction(a), Fraction(b)) for a, b in zip(x.tolist(), y.tolist(), strict=True)]
    exact = 1 - 2 * sum(a * b for a, b in pairs) / sum(a * a + b * b for a, b in pairs)
    assert calc_rel_diff(x, y).item() == pytest.approx(float(exact), rel=1e-12, abs=0)


def test_rel_diff_of_special_values():
    mask = torch.tensor([1, -math.inf])
    for x in (torch.zeros(3), torch.zeros(0), torch.tensor(2), mask):
        assert calc_rel_diff(x, x) == 0
    assert calc_rel_diff(mask, mask.abs()).isnan()
    assert calc_rel_diff(torch.tensor([1j]), torch.tensor([-1j])) == 2
    with pytest.raises(UsageError, match="one shape"):
        calc_rel_diff(torch.ones(3, 1), torch.ones(3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, torch.float8_e5m2, torch.int64])
def test_argmax_coord_agrees_with_numpy(dtype):
    x = (torch.randn(3, 4, 5) * 3).relu().to(dtype).permute(2, 0, 1)
    assert argmax_coord(x) == np.unravel_index(x.float().numpy().argmax(), x.shape)
    assert argmax_coord(x[0, 0, 0]) == ()


def test_only_leading_ones_are_squeezed():
    x = torch.ones(1, 1, 3, 1)
    assert try_unify_shape(x, (1, 3, 1)).shape == (1, 3, 1)
    assert try_unify_shape(x, (3,)) is x and try_unify_shape(x, (1, 1, 1, 3, 1)) is x
    assert try_unify_shape(torch.ones(1, 1), ()).shape == ()


def test_every_pair_of_floating_dtypes():
    widths = [
        [torch.float4_e2m1fn_x2],
        [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz],
        [torch.float16, torch.bfloat16],
        [torch.float32],
        [torch.float64],
    ]
    ranked = [(rank, dtype) for rank, dtypes in enumerate(widths) for dtype in dtypes]
    for (i, a), (j, b) in itertools.product(ranked, repeat=2):
        assert compute_smaller_dtype(a, b) is (None if i == j else a if i < j else b)
    assert compute_smaller_dtype(torch.complex128, torch.complex64) is torch.complex64
    assert compute_smaller_dtype(torch.int8, torch.float32) is None


def test_help_and_registering_need_no_torch(tmp_path):
    script = """
import contextlib, sys, devtest, devtest.cli
from devtest.runner.plan import BACKENDS
for backend in BACKENDS:
    assert getattr(devtest, f"register_{backend}_ci")(10, suite="default", nightly=True) is None
with contextlib.suppress(SystemExit):
    devtest.cli.main(["diff", "--help"])
assert "torch" not in sys.modules
"""
    done = python(tmp_path, "-c", script)
    assert done.returncode == 0 and "--baseline" in done.stdout, done.stderr
    with pytest.raises(TypeError, match="register_cpu_ci"):
        devtest.register_cpu_ci(10)
