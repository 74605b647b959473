"""check_op on whole collections of kernels. It takes minutes, so it runs under ``tox -e zoo``."""

import pytest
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
    "conv1d": "values",
    "median": "values",
    "cummax": "values",
    "scaled_dot_product_attention": "values",
}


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
    assert bool(failed_checks(case.op, case.samples, **options)) == case.is_bug


@pytest.mark.parametrize("name", FUNCTIONS)
def test_torchs_own_functions(name):
    op, samples, options = FUNCTIONS[name]
    known = {TORCH_DEFECTS[name]} if name in TORCH_DEFECTS else set()
    assert failed_checks(op, samples, **options) == known
