"""OpSuite over a part of the database: it passes as it is, and fails once an operator is broken.

``devtest check`` runs all of it.
"""

import dataclasses
import functools
import math

import pytest
import torch
from harness import on_torch_2_13, python
from opcheck.suites import CHECKS, outcomes
from torch.utils._pytree import tree_map_only

from devtest import SampleInput, op_db
from devtest.opinfo.ops_decorator import preferred_dtype

BY_NAME = {op.full_name: op for op in op_db}


def in_one_dtype(op, /, dtype=None, **changes):
    return dataclasses.replace(op, dtypes=[dtype or preferred_dtype(op, "cpu")], **changes)


def failures(done):
    return {
        name: done.texts[name] for name, kind in done.kinds.items() if kind in ("fail", "error")
    }


def test_every_entry_agrees_with_its_reference_on_its_samples():
    done = outcomes(["samples"], *map(in_one_dtype, op_db))
    assert not failures(done)
    unchecked = [name for name, kind in done.kinds.items() if kind not in ("pass", "xfail")]
    assert len(unchecked) == 1 and "without_cudnn" in unchecked[0]  # It is only for CUDA.
    assert len(done.kinds) == len(op_db)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("asinh", torch.complex64),
        ("xlogy", torch.bfloat16),
        ("topk", torch.int8),
        ("gather", torch.float16),
        ("linalg.eigh", torch.float64),
        ("nn.functional.dropout", torch.float64),
        ("triu_indices", torch.int32),
    ],
    ids=str,
)
def test_a_slice_passes_every_check(name, dtype):
    done = outcomes(set(CHECKS) - {"dtypes"}, in_one_dtype(BY_NAME[name], dtype))
    assert not failures(done)
    assert list(done.kinds.values()).count("pass") >= 4
    assert set(outcomes(["dtypes"], BY_NAME[name]).kinds.values()) == {"pass"}


@pytest.mark.parametrize(
    ("check", "name", "dtype", "hazard"),
    [
        ("first_derivative", "tanh", torch.bfloat16, "a saturated 0-d sample"),
        ("first_derivative", "sgn", torch.float64, "a gradient without storage"),
        ("first_derivative", "round.decimals_3", torch.bfloat16, "a fine staircase"),
        ("first_derivative", "__rmod__", torch.float32, "a fine sawtooth"),
        ("first_derivative", "rsqrt", torch.float16, "an intermediate that overflows"),
        ("first_derivative", "nn.functional.batch_norm", torch.float64, "running statistics"),
        ("second_derivative", "copysign", torch.float32, "an exact result of zero"),
        ("forward_derivative", "polar", torch.float32, "a second derivative that cancels"),
        ("forward_derivative", "as_strided", torch.float32, "a result that depends on the layout"),
        ("forward_derivative", "nn.functional.dropout", torch.float64, "random numbers"),
        ("forward_derivative", "view_as_real", torch.complex64, "an empty sample"),
        ("samples", "linalg.pinv", torch.complex64, "conjugate views inside a kernel"),
        ("values", "special.bessel_j0", torch.int32, "integers that become float32"),
        ("sizes", "nn.functional.embedding.max_norm", torch.bfloat16, "mostly copied values"),
        ("inplace", "nn.functional.elu", torch.bfloat16, "a gradient from a rounded result"),
        ("arguments", "nn.functional.hinge_embedding_loss", torch.float32, "labels as floats"),
        ("out", "unbind_copy", torch.float32, "out= that returns nothing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_correct_kernel_passes_despite(check, name, dtype, hazard):
    done = outcomes([check], in_one_dtype(BY_NAME[name], dtype))
    assert [*done.kinds.values()] == ["pass"], done.texts


@pytest.mark.slow
def test_correct_kernels_pass_with_another_seed(tmp_path):
    """Near overflow, beside a pole, on ties, and with a variance at the edge of its domain."""
    names = "i0,digamma,quantile,nanmedian,native_batch_norm"
    options = ("--op", names, "--dtype", "float32", "--seed", 7, "-k", "first or values", "-j", 1)
    done = python(tmp_path, "-m", "devtest", "check", "--device", "cpu", *options)
    assert done.returncode == 0, done.stderr + done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "seed", "check"),
    [
        ("addbmm", 2027, "test_out"),
        ("nn.functional.celu", 2027, "test_inplace"),
        ("nn.functional.interpolate.bilinear", 2027, "test_values"),
        ("nn.functional.multi_head_attention_forward", 2027, "test_values"),
        ("special.ndtr", 60221, "test_second"),
        ("grid_sampler_3d", 8086, "test_arguments"),
    ],
)
def test_an_unlucky_seed_is_quiet(tmp_path, name, seed, check):
    options = ("--op", name, "--dtype", "float32,bfloat16", "--seed", seed, "-k", check, "-vj1")
    done = python(tmp_path, "-m", "devtest", "check", "--device", "cpu", *options)
    assert done.returncode == 0 and "rare input" not in done.stderr, done.stderr


@pytest.mark.slow
def test_corrcoef_is_not_blamed_for_a_gradient_that_is_only_rounding_error(tmp_path):
    options = ("--op", "corrcoef", "--dtype", "bfloat16", "--seed", 7, "-k", "first", "-j", 1)
    done = python(tmp_path, "-m", "devtest", "check", "--device", "cpu", *options)
    assert done.returncode == 0, done.stderr + done.stdout


@on_torch_2_13
@pytest.mark.parametrize("name", ["cholesky_inverse", "triangular_solve", "logcumsumexp"])
def test_a_wrong_forward_derivative_of_torch_is_a_known_defect(name):
    done = outcomes(["forward_derivative"], in_one_dtype(BY_NAME[name], torch.float64))
    assert [*done.kinds.values()] == ["xfail"], done.texts


@on_torch_2_13
def test_the_gradient_of_cdist_at_a_tie_is_a_known_defect():
    def tied(op, device, dtype, requires_grad, **kwargs):
        x = torch.tensor([[3.0, 3, 1]], dtype=dtype, requires_grad=requires_grad)
        yield SampleInput(x, torch.ones(1, 3, dtype=dtype), math.inf)

    op = in_one_dtype(BY_NAME["cdist"], torch.float64, sample_inputs_func=tied)
    done = outcomes(["first_derivative"], op, depth=0)
    assert [*done.kinds.values()] == ["xfail"], done.texts


def slightly_scaled(function, *args, **kwargs):
    def scale(y):
        return y * 1.001 if y.is_floating_point() or y.is_complex() else y

    return tree_map_only(torch.Tensor, scale, function(*args, **kwargs))


def gives_floats(op):
    """Zeros and infinities stay as they are under any scale."""
    for sample in op.sample_inputs("cpu", preferred_dtype(op, "cpu")):
        output = op(sample.input, *sample.args, **sample.kwargs)
        for y in torch.utils._pytree.tree_leaves(output):
            if torch.is_tensor(y) and y.dtype is torch.float32 and y.nan_to_num(0, 0, 0).any():
                return True
    return False


@pytest.mark.filterwarnings("ignore")
def test_a_slight_scale_fails():
    chosen = [op for op in op_db[::7] if op.ref and not op.mutates and gives_floats(op)]
    broken = [in_one_dtype(op, op=functools.partial(slightly_scaled, op.op)) for op in chosen]
    done = outcomes(["samples"], *broken)
    assert len(chosen) > 50
    assert [name for name, kind in done.kinds.items() if kind not in ("fail", "skip")] == []
    assert len(failures(done)) == len(chosen)


@pytest.mark.parametrize("name", ["sparse.sampled_addmm", "sparse.mm.reduce"])
def test_the_zeros_of_a_sparse_operand_do_not_excuse_a_slight_scale(name):
    def scaled(*args, **kwargs):
        return BY_NAME[name](*args, **kwargs) * (1 if str(args[-1]) == "sum" else 1.001)

    assert failures(outcomes(["samples"], in_one_dtype(BY_NAME[name], op=scaled)))


def test_a_hash_with_one_wrong_bit_fails():
    def flipped(*args, **kwargs):
        return (torch.hash_tensor(*args, **kwargs).view(torch.int64) ^ 1).view(torch.uint64)

    assert failures(outcomes(["samples"], in_one_dtype(BY_NAME["hash_tensor"], op=flipped)))


@pytest.mark.parametrize(
    ("name", "dropped"),
    [
        ("add", "alpha"),
        ("isclose", "equal_nan"),
        ("sum", "keepdim"),
        ("var", "correction"),
        ("sort", "descending"),
        ("addmm", "beta"),
        ("masked.amax", "mask"),
        ("masked.logaddexp", "other_mask"),
        ("sparse.sampled_addmm", "alpha"),
        ("svd_lowrank", "M"),
        ("pca_lowrank", "center"),
        ("nn.functional.gelu", "approximate"),
        ("searchsorted", "right"),
        ("linalg.solve_triangular", "unitriangular"),
        ("nn.functional.conv2d", "padding"),
        ("nn.functional.cross_entropy", "label_smoothing"),
        ("nn.functional.scaled_dot_product_attention", "is_causal"),
    ],
)
def test_a_dropped_argument_fails(name, dropped):
    op = BY_NAME[name]

    def forgetful(*args, **kwargs):
        return op(*args, **{key: value for key, value in kwargs.items() if key != dropped})

    assert failures(outcomes(["samples", "values"], in_one_dtype(op, op=forgetful)))
