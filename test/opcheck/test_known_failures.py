"""Known defects and missing kernels account only for the failures that they describe."""

import pytest
import torch
from harness import run
from opcheck.suites import cube, cube_info, outcome, outcomes, samples_of, wrong_if

from devtest import Defect, UsageError

STRIDED = Defect("it ignores strides", when=lambda x, scale: not x.is_contiguous())
WRONG_IF_STRIDED = wrong_if(lambda x, _: not x.is_contiguous())
THREE = samples_of(*map(torch.ones, (1, 2, 3)))


def test_a_defect_that_shows_is_an_expected_failure_with_its_reason():
    kind, text = outcome("layouts", cube_info(WRONG_IF_STRIDED, defects=[STRIDED]))
    assert kind == "xfail" and "it ignores strides" in text


def test_a_defect_that_does_not_show_is_a_pass():
    assert outcome("values", cube_info(WRONG_IF_STRIDED, defects=[STRIDED]))[0] == "pass"


def test_another_bug_of_the_same_kind_still_fails():
    gaps = Defect("gaps", match="with gaps")
    kind, text = outcome("layouts", cube_info(WRONG_IF_STRIDED, defects=[gaps]))
    assert kind == "fail" and "with gaps" not in text


@pytest.mark.parametrize(
    "narrow",
    [
        {"tests": ["test_out"]},
        {"dtypes": [torch.half]},
        {"device_types": ["cuda"]},
        {"derivative": 1},
        {"match": "other words"},
    ],
    ids=str,
)
def test_every_condition_must_hold(narrow):
    defect = Defect("it ignores strides", when=STRIDED.when, **narrow)
    assert outcome("layouts", cube_info(WRONG_IF_STRIDED, defects=[defect]))[0] == "fail"


@pytest.mark.parametrize(("lengths", "expected"), [((1,), "xfail"), ((1, 3), "fail")])
def test_the_samples_after_a_defect_are_still_compared(lengths, expected):
    op = cube_info(
        method_variant=wrong_if(lambda x, _: len(x) in lengths),
        sample_inputs_func=THREE,
        defects=[Defect("one element", when=lambda x: len(x) == 1)],
    )
    assert outcome("variants", op)[0] == expected


def test_a_defect_must_be_narrowed():
    with pytest.raises(UsageError, match="would excuse every failure"):
        Defect("it is wrong")


def with_missing_kernel(refused, wrong=()):
    def op(x, scale=2, out=None):
        if len(x) in refused:
            raise RuntimeError("\"cube\" not implemented for 'Float'")
        return cube(x + (len(x) in wrong), scale, out)

    return op


def unverified(op, **fields):
    return cube_info(op, sample_inputs_func=THREE, dtypes_verified_on=["cuda"], **fields)


@pytest.mark.parametrize("check", ["samples", "sizes", "first_derivative", "out", "export"])
def test_a_missing_kernel_is_a_skip_where_the_dtypes_are_unverified(check):
    kind, text = outcome(check, unverified(with_missing_kernel({1, 2, 3})))
    assert (kind, text) == ("skip", "Unsupported: \"cube\" not implemented for 'Float'")


def test_a_missing_kernel_fails_where_they_are_verified():
    assert (
        outcome("samples", cube_info(with_missing_kernel({3}), sample_inputs_func=THREE))[0]
        == "fail"
    )


def test_a_kernel_that_lacks_some_cases_is_still_checked_on_the_others():
    assert outcome("samples", unverified(with_missing_kernel({1})))[0] == "skip"
    assert outcome("samples", unverified(with_missing_kernel({1}, wrong={3})))[0] == "fail"


def test_another_error_is_not_a_missing_kernel():
    assert outcome("samples", unverified(lambda x: x.view(7)))[0] == "fail"


def test_unverified_dtypes_are_not_compared_with_the_list():
    assert set(outcomes(["dtypes"], unverified(cube)).kinds) == {"TestItCPU.test_dtypes_cpu"}


def test_ops_probes_only_after_the_test_itself_met_a_missing_kernel():
    done = run(
        """
        class TestIt(TestCase):
            @devtest.ops([lacks, works])
            def test_calls(self, device, dtype, op):
                op(torch.ones(1))

            @devtest.ops([lacks, works])
            def test_lacks_something_else(self, device, dtype, op):
                raise NotImplementedError

            @devtest.ops([lacks])
            def test_is_wrong(self, device, dtype, op):
                self.fail("not supported")

        devtest.instantiate_device_type_tests(TestIt, globals(), only_for="cpu")
        """,
        lacks=unverified(with_missing_kernel({1})),
        works=unverified(cube, variant_test_name="b"),
    )
    assert {name[15:-12]: kind for name, kind in done.kinds.items()} == {
        "calls_cube": "skip",
        "calls_cube_b": "pass",
        "lacks_something_else_cube": "skip",
        "lacks_something_else_cube_b": "error",
        "is_wrong_cube": "fail",
    }
