"""Converting an ``OpInfo`` of torch's test framework to devtest's, so that ``OpSuite`` can run it.

torch's objects are recognized by their attributes. Nothing of its framework is imported.
"""

import dataclasses
import functools
import unittest
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from devtest.core.generation.torch_decorators import translate_decorator
from devtest.core.marks import Decorator, Mark, MarkContext
from devtest.opinfo.info import DTYPES_IF, Function, OpInfo, SampleGenerator
from devtest.opinfo.sample_input import ErrorInput, SampleInput
from devtest.opinfo.skips import rule_arguments

_NUMERICS = (
    "TestCommon.test_numpy_ref",
    "TestCommon.test_compare_cpu",
    "TestReductions.test_ref_small_input",
    "TestUnaryUfuncs.test_reference_numerics_normal",
    "TestBinaryUfuncs.test_reference_numerics",
)
_MAGNITUDES = ("small", "large", "extremal")
_EXTREMES = (
    *_NUMERICS,
    *(f"TestUnaryUfuncs.test_reference_numerics_{x}" for x in _MAGNITUDES),
    *(f"TestBinaryUfuncs.test_reference_numerics_{x}_values" for x in _MAGNITUDES),
    "TestReductions.test_ref_extremal_values",
)
_LAYOUTS = (*_NUMERICS, "TestCommon.test_noncontiguous_samples")
_GRADIENT = ("TestBwdGradients.test_fn_grad",)
_CAPTURE = ("TestEagerFusionOpInfo.test_aot_autograd_exhaustive", "TestFakeTensor.test_fake")
TORCH_TESTS = {
    "test_samples": _NUMERICS,
    "test_reference_inputs": _EXTREMES,
    "test_sizes": _NUMERICS,
    "test_layouts": _LAYOUTS,
    "test_values": _EXTREMES,
    "test_arguments": _NUMERICS,
    "test_combinations": (*_EXTREMES, *_LAYOUTS),
    "test_first_derivative": _GRADIENT,
    "test_second_derivative": (*_GRADIENT, "TestBwdGradients.test_fn_gradgrad"),
    "test_forward_derivative": (
        *_GRADIENT,
        "TestFwdGradients.test_forward_mode_AD",
        "TestFwdGradients.test_fn_fwgrad_bwgrad",
    ),
    "test_dtypes": ("TestCommon.test_dtypes",),
    "test_errors": ("TestCommon.test_errors",),
    "test_variants": ("TestCommon.test_variant_consistency_eager",),
    "test_inplace": ("TestCommon.test_variant_consistency_eager",),
    "test_out": ("TestCommon.test_out",),
    "test_compile": _CAPTURE,
    "test_inductor": (*_CAPTURE, "TestInductorOpInfo.test_comprehensive"),
    "test_export": _CAPTURE,
}
"""For each test of ``OpSuite``, the tests in torch whose skips and tolerances it inherits."""

_NOT_COPIED = ("aliases", "decorators", "skips", "_implied")
_CACHE = "_devtest_opinfo"


class AdaptedOpInfo(OpInfo):
    """A converted ``OpInfo``. It has no ``mutates``, and its ``ref`` may reject some samples."""


def as_opinfo(op: Any) -> OpInfo:
    """Return devtest's ``OpInfo`` as it is, or convert torch's and cache the result on it."""
    if isinstance(op, OpInfo):
        return op
    # A copy of an OpInfo inherits the original's cache entry, so the entry names its owner.
    if _CACHE not in vars(op) or vars(op)[_CACHE][0] is not op:
        vars(op)[_CACHE] = op, _convert(op)
    converted: OpInfo = vars(op)[_CACHE][1]
    return converted


def _convert(op: Any) -> AdaptedOpInfo:
    names = [field.name for field in dataclasses.fields(OpInfo) if field.name not in _NOT_COPIED]
    names = [name for name in names if hasattr(op, name) and not name.startswith(DTYPES_IF)]
    fields = {name: getattr(op, name) for name in names}
    for name in ("sample_inputs_func", "reference_inputs_func", "error_inputs_func"):
        fields[name] = fields[name] and functools.partial(_converted_inputs, op, fields[name])
    code = getattr(op.op, "__code__", None)
    fields |= {
        "aliases": [alias.name for alias in op.aliases],
        "dtypesIf": dict(op.dtypesIf),
        "ref": op.ref and functools.partial(_as_reference, op),
        "is_random": "wrapper_set_seed" in getattr(code, "co_names", ()),
    }
    if getattr(fields["gradcheck_wrapper"], "__qualname__", "") == "OpInfo.<lambda>":
        del fields["gradcheck_wrapper"]  # The default, which only calls the operator.
    return AdaptedOpInfo(**fields)


class InheritedTorchDecorators(Mark):
    """Applies the skips and tolerances that torch's ``OpInfo`` has for the matching torch tests."""

    def decorators(self, context: MarkContext) -> Iterable[Decorator]:
        op = context.arguments.get("op")
        if op is None or isinstance(op, OpInfo):
            return
        class_name, test_name, *test = rule_arguments(context)
        applied = set(map(id, op.get_decorators(class_name, test_name, *test)))
        for name in TORCH_TESTS.get(test_name, ()):
            for decorator in op.get_decorators(*name.split("."), *test):
                if decorator is unittest.expectedFailure:  # OpSuite may not hit that failure.
                    yield unittest.skip(f"torch expects {name} to fail for {op.full_name}")
                elif id(decorator) not in applied:
                    yield translate_decorator(decorator)


def _converted_inputs(
    op: Any, generator: SampleGenerator, _: OpInfo, /, *args: Any, **kwargs: Any
) -> Iterator[Any]:
    for item in generator(op, *args, **kwargs):
        if hasattr(item, "error_type"):
            sample = _as_sample(item.sample_input)
            yield ErrorInput(sample, error_type=item.error_type, error_regex=item.error_regex)
        else:
            yield _as_sample(item)


def _as_sample(sample: Any) -> SampleInput:
    pick: Function = sample.output_process_fn_grad
    is_default = getattr(pick, "__qualname__", "").startswith("SampleInput.")
    return SampleInput(sample.input, args=tuple(sample.args), kwargs=sample.kwargs).with_metadata(
        output_process_fn_grad=None if is_default else pick,
        broadcasts_input=sample.broadcasts_input,
        name=sample.name,
    )


def _as_reference(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call ``op.ref`` with its own keywords, and with integers promoted as torch promotes them.

    NumPy would otherwise compute the sine of an int8 in float16.
    """
    if hasattr(op, "sample_kwargs") and isinstance(args[0], np.ndarray):
        first = torch.from_numpy(args[0])
        torch_kwargs, numpy_kwargs = op.sample_kwargs("cpu", first.dtype, first)
        kwargs = numpy_kwargs if kwargs == torch_kwargs else kwargs
    if op.promotes_int_to_float:
        args = tuple(x + 0.0 if isinstance(x, np.ndarray) else x for x in args)
    return op.ref(*args, **kwargs)
