"""check_op on whole collections of kernels. It takes minutes, so it runs under ``tox -e zoo``."""

import importlib

import pytest
import torch
from opcheck.torch_functions import FUNCTIONS
from zoo import CASES

from devtest import OpCheckError, check_op

pytestmark = pytest.mark.zoo

# docs/reference/torch-defects.rst shows that these are real.
TORCH_DEFECTS = {
    "layer_norm": "first derivative",
    "embedding": "first derivative",
    "cross_entropy": "values",
    "nll_loss": "values",
    "conv1d": "values, first derivative",
    "median": "values",
    "scaled_dot_product_attention": "values",
}
# docs/performance.rst lists these as known misses.
MISSED = {
    "deltas_early_cast",
    "deltas_view",
    "distances_expanded_square",
    "gae_narrow_decay",
    "gae_ratio_of_powers",
    "group_norm_backward_eps",
    "joint_sums_in_half",
    "max_pool_ceil_overhang",
    "modulate_half_accumulator",
    "nms_dead_boxes_suppress",
    "overlap_add_narrow_sum",
    "paged_decode_reads_unused_slots",
    "ray_weights_subtracts_own_depth",
    "timesteps_narrow_angles",
    "top_k_k_wraps",
}
# These were written as right kernels, but plain autograd shows their backward to be wrong.
WRONG_BACKWARD = {"gae_doubling", "guidance_two_steps", "rowwise_adagrad_staged"}


def failed_checks(op, samples, **options):
    try:
        check_op(op, samples, **options)
    except OpCheckError as error:
        print(error)
        assert error.report.findings
        return {finding.check for finding in error.report.findings}
    return set()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_zoo(case):
    options = {"ref": case.ref, "dtypes": case.dtypes, "valid": case.valid}
    is_found = bool(failed_checks(case.op, case.samples, **options))
    assert is_found == (case.is_bug and case.name not in MISSED)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_torchs_own_functions(name):
    op, samples, options = FUNCTIONS[name]
    known = set(TORCH_DEFECTS[name].split(", ")) if name in TORCH_DEFECTS else set()
    assert failed_checks(op, samples, **options) == known


def cases_of(zoo):
    """The cases of a zoo that has Triton kernels, and so needs CUDA, real or simulated."""
    parts = ("torch_kernels", "triton_kernels") if torch.cuda.is_available() else ()
    modules = [importlib.import_module(f"zoo.{zoo}.{part}") for part in parts]
    return [pytest.param(x, id=f"{zoo}-{x.name}") for each in modules for x in each.CASES]


ZOOS = ("fused", "library", "training", "serving", "signals", "applied")


@pytest.mark.filterwarnings("ignore::devtest.OpCheckWarning")
@pytest.mark.parametrize("case", [case for zoo in ZOOS for case in cases_of(zoo)])
def test_kernels_with_a_torch_reference(case):
    is_found = bool(failed_checks(case.op, case.samples, **case.options))
    if case.name in WRONG_BACKWARD:
        assert is_found
        is_found = bool(failed_checks(case.op, case.samples, **case.options, derivatives=0))
    assert is_found == (case.is_bug and case.name not in MISSED)
