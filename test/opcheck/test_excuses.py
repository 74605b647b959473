"""Known defects and missing kernels excuse what they describe, and nothing else."""

import pytest
import torch
from harness import run
from opcheck.suites import cube, entry, only, outcomes, spoilt_if, verdict

from devtest import Defect, UsageError

STRIDED = Defect("it ignores strides", when=lambda x, scale: not x.is_contiguous())
WRONG_IF_STRIDED = spoilt_if(lambda x, _: not x.is_contiguous())
THREE = only(*map(torch.ones, (1, 2, 3)))


def test_a_defect_that_shows_is_an_expected_failure_with_its_reason():
    kind, text = verdict("layouts", entry(WRONG_IF_STRIDED, defects=[STRIDED]))
    assert kind == "xfail" and "it ignores strides" in text


def test_a_defect_that_does_not_show_is_a_pass():
    assert verdict("values", entry(WRONG_IF_STRIDED, defects=[STRIDED]))[0] == "pass"


def test_another_fault_of_the_same_kind_stays_red():
    gaps = Defect("gaps", match="with gaps")
    kind, text = verdict("layouts", entry(WRONG_IF_STRIDED, defects=[gaps]))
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
    assert verdict("layouts", entry(WRONG_IF_STRIDED, defects=[defect]))[0] == "fail"


@pytest.mark.parametrize(("lengths", "expected"), [((1,), "xfail"), ((1, 3), "fail")])
def test_the_samples_after_a_defect_are_still_compared(lengths, expected):
    op = entry(
        method_variant=spoilt_if(lambda x, _: len(x) in lengths),
        sample_inputs_func=THREE,
        defects=[Defect("one element", when=lambda x: len(x) == 1)],
    )
    assert verdict("variants", op)[0] == expected


def test_a_defect_must_be_narrowed():
    with pytest.raises(UsageError, match="would excuse every failure"):
        Defect("it is wrong")


def lacking(refused, wrong=()):
    def op(x, scale=2, out=None):
        if len(x) in refused:
            raise RuntimeError("\"cube\" not implemented for 'Float'")
        return cube(x + (len(x) in wrong), scale, out)

    return op


def unverified(op, **fields):
    return entry(op, sample_inputs_func=THREE, dtypes_verified_on=["cuda"], **fields)


@pytest.mark.parametrize("check", ["samples", "sizes", "first_derivative", "out", "export"])
def test_a_missing_kernel_is_a_skip_where_the_dtypes_are_unverified(check):
    kind, text = verdict(check, unverified(lacking({1, 2, 3})))
    assert (kind, text) == ("skip", "Unsupported: \"cube\" not implemented for 'Float'")


def test_a_missing_kernel_is_red_where_they_are_verified():
    assert verdict("samples", entry(lacking({3}), sample_inputs_func=THREE))[0] == "fail"


def test_a_kernel_that_lacks_some_cases_is_still_judged_on_the_others():
    assert verdict("samples", unverified(lacking({1})))[0] == "skip"
    assert verdict("samples", unverified(lacking({1}, wrong={3})))[0] == "fail"


def test_another_error_is_no_missing_kernel():
    assert verdict("samples", unverified(lambda x: x.view(7)))[0] == "fail"


def test_unverified_dtypes_are_not_held_to_the_list():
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
        lacks=unverified(lacking({1})),
        works=unverified(cube, variant_test_name="b"),
    )
    assert {name[15:-12]: kind for name, kind in done.kinds.items()} == {
        "calls_cube": "skip",
        "calls_cube_b": "pass",
        "lacks_something_else_cube": "skip",
        "lacks_something_else_cube_b": "error",
        "is_wrong_cube": "fail",
    }
