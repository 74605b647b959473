import dataclasses
import itertools
import time
import unittest

import numpy as np
import pytest
import torch
from harness import python, run, write
from opcheck.suites import (
    CHECKS,
    FLOATS,
    cube,
    cube_info,
    outcome,
    outcomes,
    samples,
    samples_of,
    wrong_if,
)

import devtest
from devtest import DecorateInfo, ErrorInput, OpInfo, SampleInput, make_tensor
from devtest._base import settings


def with_backward(gradient):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return cube(x)

        @staticmethod
        def backward(ctx, grad):
            return gradient(*ctx.saved_tensors, grad)

    return lambda x, scale=2: Cube.apply(x) * (scale / 2)


def with_out(write):
    return lambda x, scale, out=None: cube(x, scale) if out is None else write(out, cube(x, scale))


def errors(*args, **expected):
    return lambda op, device: [ErrorInput(SampleInput(*args), **expected)]


def in_floats_only(x, scale):
    if not x.is_floating_point():
        raise TypeError("x must be floating")
    return cube(x, scale)


def ignoring_strides(out, result):
    out.as_strided(out.shape, result.stride()).copy_(result)
    return out


def filling_gaps(out, result):
    out.as_strided((out.numel(),), (1,)).zero_()
    return out.copy_(result)


def without_weight_gradient(op, device, dtype, requires_grad, **kwargs):
    x, scale = (make_tensor((3,), device, dtype, requires_grad=requires_grad) for _ in range(2))
    yield SampleInput(x, scale)


def with_a_size(op, device, dtype, requires_grad, **kwargs):
    for sample in without_weight_gradient(op, device, dtype, requires_grad):
        yield SampleInput(sample.input, torch.Size([1, 3]), *sample.args)


@torch.library.custom_op("suite::wrong_fake", mutates_args=())
def wrong_fake(x: torch.Tensor, scale: int) -> torch.Tensor:
    return cube(x, scale)


wrong_fake.register_fake(lambda x, scale: x.new_empty(x.numel() + 1))


@torch.library.custom_op("suite::no_fake", mutates_args=())
def no_fake(x: torch.Tensor, scale: int) -> torch.Tensor:
    return cube(x, scale)


CORRECT = cube_info(
    supports_forward_ad=True,
    supports_fwgrad_bwgrad=True,
    method_variant=cube,
    inplace_variant=lambda x, scale: x.copy_(cube(x.clone(), scale)),
    reference_inputs_func=samples,
    error_inputs_func=errors(torch.ones(2), torch.ones(3), error_regex="must match"),
)
ONES = samples_of(torch.ones(3))
WHEN_TRACED = cube_info(wrong_if(lambda x, _: torch.compiler.is_compiling()))
ONCE = torch.autograd.function.once_differentiable(lambda _, x, g: 6 * x * x * g)
BUGS = [
    ("samples", cube_info(wrong_if(lambda *_: True)), "Output 0 is wrong"),
    (
        "reference_inputs",
        cube_info(
            wrong_if(lambda x, _: len(x) == 2), reference_inputs_func=samples_of(torch.ones(2))
        ),
        "Output 0 is wrong",
    ),
    ("sizes", cube_info(wrong_if(lambda x, _: x.numel() > 100)), "other sizes"),
    ("layouts", cube_info(wrong_if(lambda x, _: not x.is_contiguous())), "strides"),
    ("values", cube_info(lambda x, scale: cube(x.clamp(max=50), scale)), "Output 0 is wrong"),
    ("arguments", cube_info(lambda x, scale: cube(x, 2)), "scale="),
    (
        "combinations",
        cube_info(wrong_if(lambda x, _: not x.is_contiguous() and x.numel() > 20)),
        "strides",
    ),
    ("first_derivative", cube_info(with_backward(lambda x, g: 5 * x * x * g)), "First derivative"),
    (
        "first_derivative",
        cube_info(lambda x, scale: cube(x.detach(), scale)),
        "supports_autograd=False",
    ),
    (
        "first_derivative",
        cube_info(
            lambda x, scale: cube(x, scale.detach()), sample_inputs_func=without_weight_gradient
        ),
        "for scale there is none",
    ),
    (
        "first_derivative",
        cube_info(
            lambda x, size, scale: x * scale.detach(), ref=None, sample_inputs_func=with_a_size
        ),
        "for scale there is none",
    ),
    (
        "second_derivative",
        cube_info(with_backward(lambda x, g: 6 * x * x.detach() * g)),
        "Second derivative",
    ),
    ("second_derivative", cube_info(with_backward(lambda *a: ONCE(None, *a))), "gradgrad=False"),
    (
        "dtypes",
        cube_info(in_floats_only),
        "Write dtypes=floating_types_and(torch.bfloat16, torch.float16)",
    ),
    (
        "dtypes",
        cube_info(in_floats_only, dtypes=devtest.all_types_and(torch.half, torch.bfloat16)),
        "int8 is declared, but sample 0 raises TypeError: x must be floating",
    ),
    (
        "dtypes",
        cube_info(
            in_floats_only,
            dtypes=devtest.floating_types_and(torch.half, torch.bfloat16),
            backward_dtypes=FLOATS,
        ),
        "Write backward_dtypes=floating_types_and(",
    ),
    ("errors", cube_info(error_inputs_func=errors(torch.ones(2), error_regex="")), "not raised"),
    (
        "errors",
        cube_info(
            error_inputs_func=errors(torch.ones(2), torch.ones(3), error_regex="other words")
        ),
        "does not match",
    ),
    ("variants", cube_info(method_variant=lambda x, scale: cube(x, 3)), "The method and the plain"),
    (
        "variants",
        cube_info(method_variant=with_backward(lambda x, g: g)),
        "differ in their gradients",
    ),
    ("variants", cube_info(operator_variant=torch.neg, sample_inputs_func=ONES), "The operator"),
    ("variants", cube_info(aliases=["square"], sample_inputs_func=ONES), "The alias square"),
    ("inplace", cube_info(inplace_variant=cube), "does not return its input"),
    (
        "inplace",
        cube_info(inplace_variant=lambda x, scale: x.mul_(scale)),
        "differ in their output",
    ),
    ("out", cube_info(lambda x, scale: cube(x, scale)), "write supports_out=False"),
    ("out", cube_info(with_out(lambda out, y: out.add_(y))), "out= (contiguous) and the plain"),
    ("out", cube_info(with_out(lambda out, y: out.copy_(y).clone())), "returns another tensor"),
    ("out", cube_info(with_out(lambda out, y: out.set_(y))), "differ in their output"),
    ("out", cube_info(with_out(ignoring_strides)), "out= (with gaps) and the plain"),
    ("out", cube_info(with_out(filling_gaps)), "writes outside its elements"),
    ("compile", WHEN_TRACED, "differ in their output"),
    ("compile", cube_info(no_fake, supports_autograd=False), "aot_eager raises"),
    ("compile", cube_info(torch.compiler.disable(cube)), "aot_eager raises"),
    (
        "compile",
        cube_info(lambda x, scale: x / wrong_fake(x, scale).numel(), supports_autograd=False),
        "differ in their output",
    ),
    ("export", WHEN_TRACED, "differ in their output"),
    ("export", cube_info(no_fake, supports_autograd=False), "torch.export raises"),
]
EMPTY = cube_info(method_variant=cube, sample_inputs_func=samples_of(torch.ones(0, 3)))
NOTHING_TO_COMPARE = [
    ("samples", cube_info(ref=None, dtypes=[torch.float64]), "neither a `ref` nor"),
    ("values", cube_info(ref=None, dtypes=[torch.float64]), "neither a `ref` nor"),
    ("samples", cube_info(sample_inputs_func=samples_of()), "has no samples"),
    (
        "arguments",
        cube_info(sample_inputs_func=ONES, ref=lambda x: 2 * x**3),
        "no input with other arguments",
    ),
    ("dtypes", cube_info(sample_inputs_func=samples_of()), "no samples"),
    ("inplace", cube_info(lambda x, scale: x.sum(), inplace_variant=cube), "can hold its result"),
    ("inductor", cube_info(), "test is slow"),
    *((check, EMPTY, "empty") for check in ("samples", "variants", "out", "compile", "export")),
    ("first_derivative", EMPTY, "no derivative could be compared"),
]
NOT_APPLICABLE = [
    ("samples", cube_info(has_nondeterministic_output=True)),
    ("reference_inputs", cube_info()),
    ("first_derivative", cube_info(supports_autograd=False)),
    ("first_derivative", cube_info(backward_dtypes=[torch.float64])),
    ("second_derivative", cube_info(supports_gradgrad=False)),
    ("forward_derivative", cube_info()),
    ("errors", cube_info()),
    ("variants", cube_info()),
    ("inplace", cube_info()),
    ("out", cube_info(supports_out=False)),
    ("samples", cube_info(ref=None, is_random=True)),
    ("layouts", cube_info(is_factory_function=True)),
    ("arguments", devtest.UnaryUfuncInfo("sin", dtypes=FLOATS)),
]


def label(value):
    return value if isinstance(value, str) else ""


def test_a_correct_operator_passes_every_check():
    done = outcomes(set(CHECKS) - {"dtypes", "inductor"}, CORRECT)
    assert set(done.kinds.values()) == {"pass"}, done.texts
    assert len(done.kinds) == len(CHECKS) - 2


@pytest.mark.parametrize(("check", "op", "words"), BUGS, ids=label)
def test_each_check_fails_on_its_bug(check, op, words):
    kind, text = outcome(check, op)
    assert kind == "fail" and words in text, text


@pytest.mark.parametrize(("check", "op", "words"), NOTHING_TO_COMPARE, ids=label)
def test_a_check_that_compares_nothing_is_a_skip(check, op, words):
    kind, text = outcome(check, op)
    assert kind == "skip" and words in text, text


@pytest.mark.parametrize(("check", "op"), NOT_APPLICABLE, ids=label)
def test_a_check_that_does_not_apply_is_not_generated(check, op):
    assert outcome(check, op) == ("skip", "This check applies to none of the operators on cpu")
    assert (
        len(outcomes([check], op, dataclasses.replace(CORRECT, variant_test_name="b")).kinds) == 1
    )


@pytest.mark.parametrize(
    ("bad_seeds", "is_copy", "depth", "kind"),
    [(2, False, 1, "xfail"), (3, False, 1, "fail"), (1, False, 2, "fail"), (1, True, 1, "fail")],
)
def test_only_a_database_entry_may_be_wrong_at_a_rare_seed(
    monkeypatch, bad_seeds, is_copy, depth, kind
):
    def neg(x):
        return -x + (settings.run_config().seed < settings.SEED + bad_seeds)

    (op,) = (each for each in devtest.op_db if each.full_name == "neg")
    monkeypatch.setattr(op, "op", neg)
    monkeypatch.setattr(op, "dtypes", {torch.float32})
    found, text = outcome("samples", dataclasses.replace(op) if is_copy else op, depth=depth)
    assert found == kind and "Output 0 is wrong" in text


def test_the_search_does_not_depend_on_the_clock(monkeypatch):
    def shapes_seen():
        seen = []
        recording = cube_info(lambda x, scale: (seen.append(x.shape), cube(x, scale))[1])
        assert outcome("sizes", recording)[0] == "pass"
        return seen

    usual, ticks = shapes_seen(), itertools.count(step=100)
    for clock in ("thread_time", "perf_counter"):
        monkeypatch.setattr(time, clock, lambda: next(ticks))
    assert shapes_seen() == usual and max(max(shape, default=0) for shape in usual) > 4096


def test_a_gradient_of_zero_counts_as_differentiable():
    floor = OpInfo(
        "floor", np.floor, dtypes=FLOATS, sample_inputs_func=samples_of(torch.arange(4) + 0.5)
    )
    assert outcome("first_derivative", floor)[0] == "pass"
    assert outcome("second_derivative", floor)[0] in ("pass", "skip")


def test_a_compiler_that_is_off_gives_a_skip():
    with torch.compiler.set_stance("force_eager"):
        kind, text = outcome("compile", CORRECT)
    assert kind == "skip" and "no compiled graph ran" in text


def test_samples_past_the_limit_on_recompilation_are_compiled():
    op = cube_info(
        wrong_if(lambda x, _: len(x) == 3 and torch.compiler.is_compiling()),
        sample_inputs_func=samples_of(*map(torch.ones, (1, 2, 3))),
    )
    with torch._dynamo.config.patch(recompile_limit=1):
        kind, text = outcome("compile", op)
    assert kind == "fail" and "differ in their output" in text and "Sample 2" in text


def test_slack_and_overrides_allow_an_approximation():
    def rough(x, scale):
        return cube(x, scale) * 1.0005

    override = devtest.toleranceOverride({torch.float32: devtest.tol(1e-3, 1e-3)})
    assert outcome("samples", cube_info(rough))[0] == "fail"
    assert outcome("samples", cube_info(rough), slack=100)[0] == "pass"
    assert outcome("samples", cube_info(rough, decorators=[override]))[0] == "pass"
    assert outcome("variants", cube_info(method_variant=rough, decorators=[override]))[0] == "pass"
    assert outcome("samples", cube_info(wrong_if(lambda *_: 1), decorators=[override]))[0] == "fail"


def test_depth_0_skips_the_derived_inputs():
    assert outcome("sizes", CORRECT, depth=0) == ("skip", "depth is 0, so no input is derived")
    assert outcome("sizes", CORRECT, depth=-1)[0] == "error"


def test_an_operators_own_rules_apply():
    rule = DecorateInfo(unittest.expectedFailure, "TestIt", "test_samples")
    assert outcome("samples", cube_info(wrong_if(lambda *_: 1), skips=[rule]))[0] == "xfail"


def test_the_base_class_holds_no_tests():
    assert not run("from devtest import OpSuite").kinds


@pytest.mark.parametrize("body", ["pass", "op_list = []", "op_list = iter(())", "op_list = [len]"])
@pytest.mark.parametrize("ending", ["", "devtest.instantiate_device_type_tests(TestIt, globals())"])
def test_a_suite_without_operators_is_an_error(body, ending):
    done = run(f"class TestIt(devtest.OpSuite): {body}\n{ending}")
    assert "error" in done.kinds.values() and "pass" not in done.kinds.values()


def test_a_subclass_changes_the_tests_and_the_operators():
    done = run(
        """
        class TestBase(devtest.OpSuite):
            op_list = iter([first])
            vars().update({f"test_{name}": None for name in removed})

            def test_samples(self, device, dtype, op):
                super().test_samples(device, dtype, op)

            def test_mine(self, op):
                pass

            @devtest.ops([first])
            def test_pinned(self, dtype, op):
                pass

        class TestOther(TestBase):
            op_list = [second]

        devtest.instantiate_device_type_tests(TestOther, globals())
        devtest.instantiate_device_type_tests(TestBase, globals())
        """,
        first=CORRECT,
        second=cube_info(wrong_if(lambda *_: 1), variant_test_name="bad"),
        removed=CHECKS,
    )
    assert done.kinds == {
        "TestBaseCPU.test_samples_cube_cpu_float32": "pass",
        "TestBaseCPU.test_mine_cube_cpu": "pass",
        "TestBaseCPU.test_pinned_cube_cpu_float32": "pass",
        "TestOtherCPU.test_samples_cube_bad_cpu_float32": "fail",
        "TestOtherCPU.test_mine_cube_bad_cpu": "pass",
        "TestOtherCPU.test_pinned_cube_cpu_float32": "pass",
    }


@pytest.mark.slow
def test_the_command_line_picks_a_sample_and_the_compiler_stays_unloaded(tmp_path):
    path = write(
        tmp_path,
        """
        import sys
        import numpy as np
        from devtest import OpSuite

        def wrong_on_scalars(x):
            return x.asinh() + (x.ndim == 0)

        class TestIt(OpSuite):
            op_list = [
                devtest.UnaryUfuncInfo("bad", op=wrong_on_scalars, ref=np.arcsinh),
                *devtest.unary_ufuncs,
            ]

        devtest.instantiate_device_type_tests(TestIt, globals())
        assert "torch._dynamo" not in sys.modules
        """,
    )
    options = ("-k", "test_samples", "--op", "bad", "--dtype", "float32", "--sample")
    good, bad = (python(tmp_path, path, *options, number) for number in (0, 2))
    assert good.returncode == 0 and "Ran 1 test" in good.stderr, good.stderr
    assert bad.returncode == 1 and "Only sample 2 was run" in bad.stderr, bad.stderr
