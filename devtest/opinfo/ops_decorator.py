"""``@ops``: one test for each operator and dtype."""

import dataclasses
import enum
import functools
import unittest
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

from devtest._compat.torch_generator import derives_from_torch, is_torch_class
from devtest.core import generation, marks
from devtest.core.generation import Axis, NothingToRun, ParamSet, Template
from devtest.core.generation.operators import OperatorOverrides, operators_for
from devtest.core.marks import Decorate, Decorator, Function, Mark, MarkContext
from devtest.errors import UsageError, join_first
from devtest.opinfo.dtype_support import KernelProbe
from devtest.opinfo.skips import SkipOpsMark, rule_arguments, warn_of_misspelled_rules
from devtest.tensors.dtype_sets import checked_dtypes, get_all_dtypes

_SAMPLE_RULES = "sample_skips_and_xfails"


class OpDTypes(enum.Enum):
    """Which of an operator's dtypes ``@ops`` generates tests for.

    Attributes:
        supported: Every dtype that the operator supports on the device.
        unsupported: Every other dtype.
        supported_backward: Every dtype in which it has a gradient.
        unsupported_backward: Every other dtype.
        any_one: One supported dtype, with a gradient if possible.
        none: No dtype. The test has no ``dtype`` argument.
        any_common_cpu_cuda_one: One dtype that is supported on both the CPU and CUDA.
    """

    supported = 0
    unsupported = 1
    supported_backward = 2
    unsupported_backward = 3
    any_one = 4
    none = 5
    any_common_cpu_cuda_one = 6

    def __eq__(self, other: Any) -> bool:
        """Equal torch's member of the same name too, so that torch's ``@ops`` accepts this one."""
        is_torchs = is_torch_class(type(other), "OpDTypes")
        return other is self or (is_torchs and other.name == self.name)

    __hash__ = enum.Enum.__hash__


# The order in which torch picks "any one". It must match, since the dtype is in the test's name.
_PREFERRED = (
    *(torch.float32, torch.float64, torch.complex64, torch.complex128, torch.half, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
)


@marks.decorator_factory
def ops(
    op_list: Iterable[Any],
    *,
    dtypes: OpDTypes | Iterable[torch.dtype] = OpDTypes.supported,
    allowed_dtypes: Iterable[torch.dtype] | None = None,
    skip_if_dynamo: bool = True,
) -> Axis:
    """Generate a test for each operator and dtype, which the test takes as ``op`` and ``dtype``.

    The class must be instantiated with ``instantiate_device_type_tests``. Each test also gets the
    ``decorators`` and ``skips`` of its operator. Operators that are left with no dtype are listed
    in one skipped test, except for torch's, whose tests are exactly those of torch's ``@ops``.

    Args:
        op_list: The operators, as devtest's ``OpInfo`` objects or torch's.
        dtypes: A member of ``OpDTypes``, or the dtypes to use whatever the operator supports.
        allowed_dtypes: If given, any dtype that is not among them is left out.
        skip_if_dynamo: Ignored. It is accepted for compatibility with torch.

    Example:
        >>> import numpy as np
        >>> from devtest import TestCase, UnaryUfuncInfo, instantiate_device_type_tests, ops
        >>> class TestOps(TestCase):
        ...     @ops([UnaryUfuncInfo("sin", np.sin)])
        ...     def test_ref(self, device, dtype, op):
        ...         for sample in op.sample_inputs(device, dtype):
        ...             self.assertEqual(op(sample.input), op.ref(sample.numpy().input))
        >>> scope = {"TestOps": TestOps}
        >>> instantiate_device_type_tests(TestOps, scope, only_for="cpu")
        >>> [name for name in dir(scope["TestOpsCPU"]) if name.startswith("test_")]
        ['test_ref_sin_cpu_float32', 'test_ref_sin_cpu_float64']
    """
    operators = tuple(op_list) if isinstance(op_list, Iterable) else (None,)
    if not all(hasattr(op, "supported_dtypes") for op in operators):
        raise UsageError("it was given something other than OpInfos.\nPass a list of them.")
    if not operators:
        raise UsageError(
            "the list is empty, so nothing would run.\n"
            "Give at least one operator. A generator is empty once it has been used."
        )
    if isinstance(dtypes, enum.Enum) and is_torch_class(type(dtypes), "OpDTypes"):
        dtypes = OpDTypes[dtypes.name]
    if not isinstance(dtypes, OpDTypes):
        dtypes = frozenset(checked_dtypes(dtypes, "`dtypes`"))
    if allowed_dtypes is not None:
        allowed_dtypes = frozenset(checked_dtypes(allowed_dtypes, "`allowed_dtypes`"))
    return OpsAxis(operators, dtypes, allowed_dtypes)


def preferred_dtype(op: Any, device: str) -> torch.dtype | None:
    """Return the dtype that ``OpDTypes.any_one`` picks."""
    return next(iter(_dtypes_of(op, OpDTypes.any_one, device)), None)


@dataclasses.dataclass(frozen=True, eq=False)
class OpsAxis(Axis):
    """The mark that ``@ops`` attaches."""

    operators: tuple[Any, ...]
    wanted: OpDTypes | frozenset[torch.dtype]
    allowed: frozenset[torch.dtype] | None
    applies: Callable[[Any, str, torch.dtype | None], bool] | None = None
    """Set by ``OpSuite``: whether a check applies to an operator, device type and dtype."""

    def param_sets(self, template: Template) -> Sequence[ParamSet]:
        device_type = generation.require_device(template, "@ops")
        param_sets: list[ParamSet] = []
        left_out = []
        own_marks = (_OperatorDecorators(template.function), OperatorOverrides(template))
        for op in operators_for(template, self.operators):
            label, dtypes = op.formatted_name, self._dtypes(op, device_type)
            if not dtypes and self._reports_no_dtype(op, device_type):
                left_out.append(op.full_name)
            for dtype in dtypes:
                if self.applies is None or self.applies(op, device_type, dtype):
                    arguments = {"op": op} if dtype is None else {"op": op, "dtype": dtype}
                    param_sets.append(ParamSet(label, arguments, own_marks))
        if not param_sets and self.applies:
            raise NothingToRun(f"This check applies to none of the operators on {device_type}")
        if left_out and not param_sets:
            raise NothingToRun(f"No operator has a dtype that this test asks for on {device_type}")
        if left_out:
            skip = unittest.skip(_no_dtype_reason(left_out, device_type))
            param_sets.append(ParamSet("", {}, [Decorate(skip)], stands_alone=True))
        return param_sets

    def warn_if_unused(
        self, class_name: str, test_name: str, tests: Mapping[str, Any], scope: Mapping[str, Any]
    ) -> None:
        classes = {getattr(v, "template_name", k) for k, v in scope.items() if isinstance(v, type)}
        for op in self.operators:
            if not derives_from_torch(type(op)):  # Its rules are for PyTorch's own test files.
                warn_of_misspelled_rules(op, class_name, tests, classes)
        for mark in marks.marks_of(tests[test_name]):
            if isinstance(mark, SkipOpsMark):
                names = {op.full_name for op in self.operators}
                mark.warn_of_typos(f"{class_name}.{test_name}", names)

    def _reports_no_dtype(self, op: Any, device_type: str) -> bool:
        if self.applies:  # OpSuite leaves operators out on purpose, unless they support no dtype.
            return not op.supported_dtypes(device_type)
        return not derives_from_torch(type(op))

    def _dtypes(self, op: Any, device_type: str) -> Collection[torch.dtype | None]:
        is_torchs = derives_from_torch(type(op)) and not self.applies
        if self.wanted is OpDTypes.none:
            return [] if is_torchs and self.allowed is not None else [None]
        dtypes = _dtypes_of(op, self.wanted, device_type)
        if is_torchs and self.wanted is OpDTypes.any_one:  # torch picks no other dtype.
            dtypes = [dtype for dtype in dtypes if dtype in _PREFERRED]
        return dtypes if self.allowed is None else self.allowed.intersection(dtypes)


def _no_dtype_reason(names: list[str], device_type: str) -> str:
    subject = "1 operator has" if len(names) == 1 else f"{len(names)} operators have"
    return f"{subject} no dtype that this test asks for on {device_type}: {join_first(names)}"


@dataclasses.dataclass(eq=False)
class _OperatorDecorators(Mark):
    """Applies the decorators of a test's operator, and probes dtypes that are not verified."""

    template: Function

    def decorators(self, context: MarkContext) -> Iterable[Decorator]:
        op, dtype = context.arguments["op"], context.arguments.get("dtype")
        device = context.device_type or "cpu"
        # torch's own OpInfo has no such method.
        is_unverified = hasattr(op, "has_verified_dtypes") and not op.has_verified_dtypes(device)
        if is_unverified and dtype in op.supported_dtypes(device):
            yield functools.partial(_skip_if_no_kernel, op, device, dtype)
        if derives_from_torch(type(op)):  # Its rules go by the function's name, as in torch.
            context = context._replace(test_name=self.template.__name__)
        if hasattr(self.template, _SAMPLE_RULES):
            yield functools.partial(_with_own_sample_rules, op, device)
        yield from op.get_decorators(*rule_arguments(context))


def _with_own_sample_rules(op: Any, device: str, function: Function) -> Function:
    """Keep only those rules of torch's ``@sample_skips_and_xfails`` that are for this operator."""
    rules = [rule for rule in getattr(function, _SAMPLE_RULES) if rule.op_match_fn(device, op)]
    setattr(function, _SAMPLE_RULES, rules)
    return function


def _skip_if_no_kernel(op: Any, device: str, dtype: Any, function: Function) -> Function:
    """Skip a test that fails for lack of a kernel, if the operator's own samples fail that way."""

    @functools.wraps(function)
    def test(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            probe = KernelProbe(op, device)
            if probe.note_if_missing_kernel(error) and not probe.supports_all_samples(dtype):
                probe.skip_if_missing()
            raise

    return test


def _dtypes_of(
    op: Any, wanted: OpDTypes | frozenset[torch.dtype], device_type: str
) -> Collection[torch.dtype]:
    if not isinstance(wanted, OpDTypes):
        return wanted
    forward = set(op.supported_dtypes(device_type))
    if wanted is OpDTypes.supported:
        return forward
    backward = set(op.supported_backward_dtypes(device_type))
    match wanted:
        case OpDTypes.supported_backward:
            return backward
        case OpDTypes.unsupported:
            return set(get_all_dtypes()) - forward
        case OpDTypes.unsupported_backward:
            return set(get_all_dtypes()) - backward
        case OpDTypes.any_one:
            candidates = forward & backward or forward
        case _:
            candidates = set(op.supported_dtypes("cpu")).intersection(op.supported_dtypes("cuda"))
    return [*(d for d in _PREFERRED if d in candidates), *sorted(candidates, key=str)][:1]
