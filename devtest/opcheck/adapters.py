"""Turning each kind of operator and reference that ``check_op`` takes into an ``OpUnderTest``."""

import functools
import inspect
from collections.abc import Collection
from typing import Any

import torch

from devtest._base import introspection
from devtest._compat import torch_ops
from devtest.errors import UsageError
from devtest.opcheck.choices import USUAL_CHOICES, annotated_choices, compared_constants
from devtest.opcheck.modules import ModuleCaller, ModuleState
from devtest.opcheck.operator import OpUnderTest
from devtest.opcheck.reference import NumpyReference, TorchReference
from devtest.opinfo.calls import parameters_of
from devtest.opinfo.info import Function, OpInfo
from devtest.opinfo.torch_adapter import AdaptedOpInfo

_SIMPLE = (int, float, str, type(None))


def adapt(
    op: Any,
    ref: Function | None = None,
    valid: Function | None = None,
    torch_ref: Function | None = None,
) -> OpUnderTest:
    """Wrap a function, a module, an ``autograd.Function``, a custom operator or an OpInfo."""
    if isinstance(op, OpInfo):
        ref = None if torch_ref else ref or op.ref
        tested, op = _from_opinfo(op, ref, valid), op.op
    else:
        tested = _from_callable(op, ref or torch_ref, valid)
    if ref:
        tested = tested.replace(reference=NumpyReference(ref))
    reference = ModuleCaller(torch_ref, {}) if _is_module(torch_ref) else torch_ref  # type: ignore[arg-type]
    if _is_module(op):
        tested = tested.replace(function=ModuleCaller(op, {}))
        # Any other reference has its own copy of the parameters, which cannot be changed.
        if not ref and (torch_ref is None or _is_module(torch_ref)):
            state = ModuleState.of(op, torch_ref)  # type: ignore[arg-type]
            tested, reference = tested.replace(function=state.op, state=state), state.reference
    if reference:
        tested = tested.replace(reference=TorchReference(OpUnderTest("", reference).apply))
    modules = [each for each in (op, torch_ref) if isinstance(each, torch.nn.Module)]
    if tested.state is None and any(list(each.parameters()) for each in modules):
        tested = tested.replace(has_fixed_parameters=True)
    return tested if tested.is_torchs_own else _with_defaults(tested, op, ref or torch_ref)


def _with_defaults(tested: OpUnderTest, op: Any, reference: Any) -> OpUnderTest:
    """Add the keywords that the operator and its reference share, and the values to try."""
    own, other = _defaults(op), _defaults(reference)
    shared = {
        name: value
        for name, value in own.items()
        # `inplace` changes the contract and not the result.
        if name in other and name != "inplace" and _is_same_default(value, other[name])
    }
    # A value that only the operator knows might fall through to a reference's last branch.
    choices = compared_constants([reference, tested.valid]) if reference else {}
    for name in (name for name, value in shared.items() if value is None):
        # In `mask == 0`, the parameter is a tensor.
        if not any(isinstance(each, str) for each in choices.get(name, ())):
            choices.pop(name, None)
    for name, parameter in (*_parameters(reference).items(), *_parameters(op).items()):
        if found := annotated_choices(parameter):
            choices[name] = found
    varied = {
        name: value
        for name, value in shared.items()
        if type(value) in (bool, int, float)
        or name in choices
        or value in USUAL_CHOICES.get(name, ())
    }
    valid = (
        tested.valid and _ignoring_unknown_keywords(tested.valid, varied)
        if varied
        else tested.valid
    )
    fixed = shared.keys() - varied.keys()
    return tested.replace(defaults=varied, fixed_keywords=fixed, choices=choices, valid=valid)


def _from_opinfo(op: OpInfo, ref: Function | None, valid: Function | None) -> OpUnderTest:
    is_verified_on_cpu = "cpu" in (op.dtypes_verified_on or ())
    has_wrapper = op.gradcheck_wrapper is not OpInfo.gradcheck_wrapper
    return OpUnderTest(
        op.full_name,
        op.op,
        parameters_of(op.op) or parameters_of(ref),
        valid=valid or _validity_test(op),
        has_exact_domain=bool(valid or (op.valid and not is_verified_on_cpu)),
        mutates=frozenset(op.mutates),
        may_alias=is_verified_on_cpu or _is_torch_function(op.op),
        verify=op.verify,
        is_random=op.is_random,
        is_deterministic=not op.has_nondeterministic_output,
        is_factory=op.is_factory_function,
        is_verified_on_cpu=is_verified_on_cpu,
        is_from_torch_db=isinstance(op, AdaptedOpInfo),
        gradcheck_wrapper=op.gradcheck_wrapper if has_wrapper else None,
    )


def _from_callable(op: Any, reference: Function | None, valid: Function | None) -> OpUnderTest:
    if not callable(op):
        raise UsageError(f"check_op was given {op!r}. Pass a function or an OpInfo.")
    if function_class := _autograd_function(op):
        name, op = function_class.__name__, functools.partial(_apply, function_class)
        parameters = list(_parameters(function_class))
    else:
        name = torch_ops.custom_op_name(op) or getattr(op, "__name__", type(op).__name__)
        parameters = parameters_of(op) or parameters_of(reference) or parameters_of(valid)
    return OpUnderTest(
        str(name),
        op,
        parameters,
        valid=valid,
        has_exact_domain=valid is not None,
        may_alias=_is_torch_function(op),
    )


def _is_module(op: Any) -> bool:
    if not isinstance(op, torch.nn.Module) or isinstance(op, torch.jit.ScriptModule):
        return False
    return not any(map(torch.nn.parameter.is_lazy, op.parameters()))


def _is_torch_function(function: Any) -> bool:
    """Return whether torch defines it. Many such functions return their input unchanged."""
    is_from_torch = (getattr(function, "__module__", None) or "").split(".")[0] == "torch"
    return is_from_torch and inspect.isroutine(function) and not inspect.ismethod(function)


def _autograd_function(op: Any) -> Any:
    """Return the class, if ``op`` is an ``autograd.Function`` or the ``apply`` of one."""
    owner = getattr(op, "__self__", None) if getattr(op, "__name__", "") == "apply" else op
    return owner if isinstance(owner, type) and issubclass(owner, torch.autograd.Function) else None


def _apply(function_class: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call ``apply``, which takes no keywords, with defaults for the positions between them."""
    if kwargs:
        for parameter in list(_parameters(function_class).values())[len(args) :]:
            if kwargs and (parameter.name in kwargs or parameter.default is not parameter.empty):
                args += (kwargs.pop(parameter.name, parameter.default),)
    return function_class.apply(*args, **kwargs)


def _parameters(op: Any) -> dict[str, inspect.Parameter]:
    """Return the named parameters of Python code, without an ``autograd.Function``'s context."""
    function_class = _autograd_function(op)
    try:
        found = list(
            introspection.signature(
                getattr(function_class or op, "forward", op)
            ).parameters.values()
        )
    except (TypeError, ValueError):
        return {}
    if function_class and function_class.setup_context is torch.autograd.Function.setup_context:
        del found[:1]
    return {x.name: x for x in found if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}


def _defaults(function: Any) -> dict[str, Any]:
    if schemas := torch_ops.schemas_of(function):
        return {x.name: x.default_value for x in schemas[0].arguments if x.has_default_value()}
    return {
        name: x.default for name, x in _parameters(function).items() if x.default is not x.empty
    }


def _is_same_default(first: object, second: object) -> bool:
    return isinstance(first, _SIMPLE) and isinstance(second, _SIMPLE) and first == second


def _ignoring_unknown_keywords(valid: Function, keywords: Collection[str]) -> Function:
    """Wrap a ``valid`` that was written for the samples, which may lack the defaulted keywords."""
    parameters = introspection.signature(valid).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return valid
    unknown = set(keywords) - parameters.keys()

    def is_valid(*args: Any, **kwargs: Any) -> Any:
        return valid(*args, **{name: x for name, x in kwargs.items() if name not in unknown})

    return is_valid


def _validity_test(op: OpInfo) -> Function | None:
    """Combine an OpInfo's ``valid`` and ``domain`` in one function."""
    low, high = op.domain
    if low is None and high is None:
        return op.valid

    def is_valid(x: Any, /, *args: Any, **kwargs: Any) -> bool:
        if op.valid and not op.valid(x, *args, **kwargs):
            return False
        if not isinstance(x, torch.Tensor) or x.is_complex():
            return True
        is_above = low is None or (x.double() >= low).all()
        return bool(is_above and (high is None or (x.double() < high).all()))

    return is_valid
