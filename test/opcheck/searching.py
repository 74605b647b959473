"""Samples and assertions that the tests of check_op share."""

import warnings

import pytest
import torch

import devtest
from devtest import OpCheckError, OpCheckWarning, check_op


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def rows(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(shape, generator=generator).to(dtype),) for shape in [(4, 16), (2, 3, 32)]]


def findings(op, samples=None, **options):
    """Return what a search finds, once each reproduction has failed again."""
    with pytest.raises(OpCheckError) as caught:
        check_op(op, rows() if samples is None else samples, **options)
    found = caught.value.report.findings
    assert found, caught.value
    for finding in found:
        names = {"op": op, "ref": options.get("ref"), "torch_ref": options.get("torch_ref")}
        print(finding)
        with pytest.raises(AssertionError):
            exec(finding.reproduction, names)
    return found


def passes(op, samples=None, **options):
    """Return the report of a search that has no finding and no warning."""
    with warnings.catch_warnings(action="error", category=OpCheckWarning):
        return devtest.check_op(op, rows() if samples is None else samples, **options)


def function(forward, backward):
    """Return an ``autograd.Function``. ``backward`` gets the cotangent and then the inputs."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, *others):
            ctx.save_for_backward(x, *others)
            return forward(x, *others)

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return Kernel
