"""Operators without one right result: random ones, decompositions and factories."""

import numpy as np
import pytest
import torch
from opcheck.suites import cube_info, outcome, outcomes

from devtest import OpInfo, SampleInput, assert_near, make_tensor

SEARCH = ["samples", "layouts", "values", "first_derivative"]


def is_dropped_or_doubled(result, x, scale):
    assert_near(result, np.where(result == 0, 0, scale * x))


def dropping(factor=1.0):
    return cube_info(
        lambda x, scale: x * scale * factor * (torch.rand(x.shape) < 0.7),
        ref=None,
        verify=is_dropped_or_doubled,
        is_random=True,
        dtypes=[torch.float32, torch.float64],
    )


def matrices(op, device, dtype, requires_grad, **kwargs):
    x = make_tensor((4, 3), device, dtype, requires_grad=requires_grad)
    yield SampleInput(x).with_metadata(output_process_fn_grad=lambda usv: usv[1])


def decomposing(svd):
    def rebuilds(result, x):
        u, s, vh = result
        assert_near(u * s[..., None, :] @ vh, x)

    return OpInfo(
        "svd",
        lambda x: (None, np.linalg.svdvals(x), None),
        op=lambda x: svd(*torch.linalg.svd(x, full_matrices=False)),
        verify=rebuilds,
        valid=lambda x: x.isfinite().all(),
        dtypes=[torch.float32],
        sample_inputs_func=matrices,
    )


def with_signs_by_dtype(u, s, vh):
    sign = -1 if u.dtype is torch.float32 else 1
    return sign * u, s, sign * vh


@pytest.mark.parametrize("op", [dropping(), decomposing(with_signs_by_dtype)], ids=repr)
def test_any_result_with_the_property_passes(op):
    done = outcomes(SEARCH, op)
    assert set(done.kinds.values()) == {"pass"}, done.texts


@pytest.mark.parametrize(
    ("check", "op", "words"),
    [
        ("layouts", dropping(1.001), "lacks its defining property"),
        ("samples", decomposing(lambda u, s, vh: (-u, s, vh)), "in rebuilds"),
        ("samples", decomposing(lambda u, s, vh: (u / 2, 2 * s, vh)), "Output 1 is wrong"),
        (
            "first_derivative",
            decomposing(lambda u, s, vh: (u, 2 * s - s.detach(), vh)),
            "The gradient of x is wrong",
        ),
        ("samples", cube_info(verify=lambda result, x, scale: (result < 0).all()), "verify() says"),
    ],
)
def test_a_result_without_it_fails(check, op, words):
    done = outcomes([check], op)
    assert "fail" in done.kinds.values() and words in "".join(done.texts.values()), done.texts


def test_valid_keeps_derived_inputs_out():
    def wrong_if_negative(x, scale):
        return x.abs() ** 3 * scale

    assert outcome("values", cube_info(wrong_if_negative))[0] == "fail"
    only_positive = cube_info(wrong_if_negative, valid=lambda x, scale: (x >= 0).all())
    assert outcome("values", only_positive)[0] == "pass"


@pytest.mark.parametrize(
    ("factory", "expected"),
    [
        (torch.ones, "pass"),
        (lambda n, device, dtype: torch.ones(n, device=device), "fail"),
        (lambda n, **placement: torch.ones(n, **placement) * 1.01, "fail"),
    ],
)
def test_a_factory_has_its_values_and_dtype_checked(factory, expected):
    op = OpInfo(
        "ones",
        lambda n, device, dtype: np.ones(n, dtype),
        op=factory,
        dtypes=[torch.float16],
        is_factory_function=True,
        sample_inputs_func=lambda op, device, dtype, _: [
            SampleInput(3, device=device, dtype=dtype)
        ],
    )
    assert outcome("samples", op)[0] == outcome("arguments", op)[0] == expected
