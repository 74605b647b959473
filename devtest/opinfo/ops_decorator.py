"""``@ops``: one test for each operator and dtype."""

import dataclasses
import enum
import functools
import unittest
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

from devtest.core.generation.axes import Axis, NothingToRun, ParamSet, Template, require_device
from devtest.core.generation.torch_decorators import translate_decorator
from devtest.core.marks import (
    Decorate,
    Decorator,
    Function,
    Mark,
    MarkContext,
    decorator_factory,
    marks_of,
)
from devtest.errors import UsageError
from devtest.opinfo.dtype_support import KernelProbe
from devtest.opinfo.skips import SkipOpsMark, rule_arguments, warn_of_misspelled_rules
from devtest.tensors.dtype_sets import get_all_dtypes

_MOST_NAMED = 10


class OpDTypes(enum.Enum):
    """Which of an operator's dtypes ``@ops`` generates tests for."""

    supported = 0
    unsupported = 1
    supported_backward = 2
    unsupported_backward = 3
    any_one = 4
    """One supported dtype, with a backward pass if possible."""
    none = 5
    """The test takes no ``dtype``."""
    any_common_cpu_cuda_one = 6


# The order in which torch picks "any one", which shows in the names of tests.
_PREFERRED = (
    *(torch.float32, torch.float64, torch.complex64, torch.complex128, torch.half, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
)


@decorator_factory
def ops(
    op_list: Iterable[Any],
    *,
    dtypes: OpDTypes | Iterable[torch.dtype] = OpDTypes.supported,
    allowed_dtypes: Iterable[torch.dtype] | None = None,
    skip_if_dynamo: bool = True,
) -> Axis:
    """Generate a test for each operator and dtype, passed as ``op`` and ``dtype``.

    ``dtypes`` is a rule, or a list to use whatever the operator supports. ``allowed_dtypes`` then
    narrows it. ``skip_if_dynamo`` is accepted for torch's sake: devtest does not compile tests.
    """
    operators = tuple(op_list) if isinstance(op_list, Iterable) else (None,)
    if not all(hasattr(op, "supported_dtypes") for op in operators):
        raise UsageError("it was given something other than OpInfos.\nPass a list of them.")
    if not operators:
        raise UsageError(
            "the list is empty, so nothing would run.\n"
            "Give at least one operator. A generator is empty once it has been used."
        )
    wanted = dtypes if isinstance(dtypes, OpDTypes) else _dtype_set(dtypes, "dtypes")
    allowed = None if allowed_dtypes is None else _dtype_set(allowed_dtypes, "allowed_dtypes")
    return OpsAxis(operators, wanted, allowed)


def preferred_dtype(op: Any, device: str) -> torch.dtype | None:
    """Return the dtype that ``OpDTypes.any_one`` picks."""
    return next(iter(_dtypes_of(op, OpDTypes.any_one, device)), None)


def _always(op: Any, device_type: str, dtype: torch.dtype | None) -> bool:
    return True


@dataclasses.dataclass(frozen=True, eq=False)
class OpsAxis(Axis):
    operators: tuple[Any, ...]
    wanted: OpDTypes | frozenset[torch.dtype]
    allowed: frozenset[torch.dtype] | None
    applies: Callable[[Any, str, torch.dtype | None], bool] = _always

    def param_sets(self, template: Template) -> Sequence[ParamSet]:
        device_type = require_device(template, "@ops")
        options: list[ParamSet] = []
        left_out = []
        for op in self.operators:
            label, marks = op.formatted_name, (_OWN_RULES,)
            if self.wanted is OpDTypes.none:
                options += [ParamSet(label, {"op": op}, marks)] * self.applies(
                    op, device_type, None
                )
                continue
            dtypes = _dtypes_of(op, self.wanted, device_type)
            dtypes = dtypes if self.allowed is None else self.allowed.intersection(dtypes)
            # OpSuite's checks each apply to some operators only, but to none that has no dtype.
            if not (dtypes or (self.applies is not _always and op.supported_dtypes(device_type))):
                left_out.append(op.full_name)
            options += [
                ParamSet(label, {"op": op, "dtype": dtype}, marks)
                for dtype in dtypes
                if self.applies(op, device_type, dtype)
            ]
        if not options and self.applies is not _always:
            raise NothingToRun(f"This check applies to none of the operators on {device_type}")
        if not options:
            raise NothingToRun(f"No operator has a dtype that this test asks for on {device_type}")
        if left_out:
            skip = unittest.skip(_reason_for_leaving_out(left_out, device_type))
            options.append(ParamSet("", {}, [Decorate(skip)], stands_alone=True))
        return options

    def warn_if_unused(
        self, class_name: str, test_name: str, tests: Mapping[str, Any], scope: Mapping[str, Any]
    ) -> None:
        classes = {getattr(v, "template_name", k) for k, v in scope.items() if isinstance(v, type)}
        for op in self.operators:
            warn_of_misspelled_rules(op, class_name, tests, classes)
        for mark in marks_of(tests[test_name]):
            if isinstance(mark, SkipOpsMark):
                names = {op.full_name for op in self.operators}
                mark.warn_of_slips(f"{class_name}.{test_name}", names)


def _reason_for_leaving_out(names: list[str], device_type: str) -> str:
    subject = "1 operator has" if len(names) == 1 else f"{len(names)} operators have"
    listed = ", ".join(names[:_MOST_NAMED])
    if len(names) > _MOST_NAMED:
        listed += f" and {len(names) - _MOST_NAMED} more"
    return f"{subject} no dtype that this test asks for on {device_type}: {listed}"


class _OwnRules(Mark):
    """The decorators that a test's operator carries."""

    def decorators(self, context: MarkContext) -> Iterable[Decorator]:
        op, dtype, device = context.arguments["op"], context.arguments.get("dtype"), context[2]
        is_guess = device and not getattr(op, "has_verified_dtypes", bool)(device)
        if device and is_guess and dtype in op.supported_dtypes(device):
            yield functools.partial(_skip_if_no_kernel, op, device, dtype)
        yield from map(translate_decorator, op.get_decorators(*rule_arguments(context)))


_OWN_RULES = _OwnRules()


def _skip_if_no_kernel(op: Any, device: str, dtype: Any, function: Function) -> Function:
    """Skip a test that fails for a missing kernel, if the operator fails so on its own samples."""

    @functools.wraps(function)
    def test(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            probe = KernelProbe(op, device)
            if probe.explains(error) and not probe.supports_all_samples(dtype):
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


def _dtype_set(dtypes: Any, name: str) -> frozenset[torch.dtype]:
    listed = frozenset(dtypes) if isinstance(dtypes, Iterable) else None
    if listed is None or not all(isinstance(dtype, torch.dtype) for dtype in listed):
        raise UsageError(f"{name}={dtypes!r} is not a list of dtypes.\nWrite [torch.float32].")
    return listed
