"""``OpTest``."""

import functools
import types
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import torch

from devtest._base import introspection
from devtest._base.introspection import own_members
from devtest.core.generation.axes import Template
from devtest.core.generation.variants import (
    GeneratedClass,
    Variant,
    claim_names,
    variant_of,
    variants_of,
)
from devtest.core.global_state import with_note
from devtest.core.instantiate import DeviceTypeTestBase, note_instantiated, tests_of
from devtest.core.marks import MARKS, Function, class_marks
from devtest.core.testcase import TestCase
from devtest.declarative.assertions import Judge
from devtest.declarative.check_grad import GradientCheck
from devtest.declarative.declared_call import Declared, Mode, eager, modes_named
from devtest.devices import selection
from devtest.devices.device_type import DeviceType
from devtest.devices.registry import device_types, devices_of, prepare
from devtest.devices.selection import Names
from devtest.errors import UsageError
from devtest.opinfo.calls import summarize
from devtest.tensors.conversion import numpy_to_torch_dtype_dict
from devtest.tensors.tree import tensor_leaves

__unittest = __tracebackhide__ = True


_SETTINGS = (MARKS, "__name__", "only_for", "except_for", "allow_mps", "allow_xpu")


class SelfInstantiating(GeneratedClass):
    """``test_it`` gives ``test_it_cpu`` and so on in the same class, which stays a usable base.

    Runners go by ``dir``, which leaves out the templates and the variants of the bases. A template
    can still be called, also through ``super()``.
    """

    only_for: selection.Names
    except_for: selection.Names
    allow_mps: bool
    allow_xpu: bool

    _templates: frozenset[str] = frozenset()
    _generated: frozenset[str] = frozenset()

    def __init__(cls, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        note_instantiated(cls)
        cls._expand()

    def __setattr__(cls, name: str, value: Any) -> None:
        """A class may yet be decorated or renamed, or be given another test."""
        super().__setattr__(name, value)
        is_template = name.startswith("test") and name not in cls._generated
        if (is_template or name in _SETTINGS) and "_generated" in own_members(cls):
            cls._expand()

    def __dir__(cls) -> Iterable[str]:
        own = own_members(cls)
        inherited = (own_members(base).get("_generated", ()) for base in cls.__mro__[1:])
        hidden = set(own.get("_templates", ())).union(*inherited)
        return [
            name
            for name in super().__dir__()
            if name not in hidden or (name in own and variant_of(cls, name))
        ]

    def selected_devices(cls) -> list[DeviceType]:
        opted_in = ["mps"] * cls.allow_mps + ["xpu"] * cls.allow_xpu
        return selection.select(cls.only_for, cls.except_for, opted_in)

    def _expand(cls) -> None:
        if DeviceTypeTestBase in cls.__mro__:  # It was instantiated after all.
            return
        for name in own_members(cls).get("_generated", ()):
            delattr(cls, name)
        templates = {name: test for name, _, test in tests_of(cls)}
        variants = [
            variant
            for device_type in (cls.selected_devices() if templates else ())
            for name, test in templates.items()
            for variant in variants_of(
                Template(cls.__name__, name, device_type.name, test), class_marks(cls)
            )
        ]
        for variant in variants:
            template = variant.template.function
            if "dtype" in variant.arguments and not _takes_dtype(template):
                variant.template = variant.template._replace(function=_without_dtype(template))
        cls._templates = frozenset(templates)
        cls._generated = frozenset(variant.name for variant in variants)
        for variant in claim_names(cls, variants, templates):
            setattr(cls, variant.name, _decorated_in_a_base(cls, variant) or variant)


def _decorated_in_a_base(cls: type, variant: Variant) -> Function | None:
    """Return the inherited test of this name, if a decorator on its class has wrapped it."""
    for base in cls.__mro__:
        members = own_members(base)
        method: Any = members.get(variant.name)
        if hasattr(method, "variant") and method is not method.variant.method:
            return method  # type: ignore[no-any-return]
        if variant.template.test_name in members:  # A base further up has another template.
            break
    return None


def _takes_dtype(template: Function) -> bool:
    parameters = introspection.signature(template).parameters.values()
    return any(each.name == "dtype" or each.kind is each.VAR_KEYWORD for each in parameters)


def _without_dtype(template: Function) -> Function:
    """A test need not take the argument, since it has ``self.dtype``."""

    @functools.wraps(template)
    def test(*args: Any, dtype: object, **kwargs: Any) -> Any:
        return template(*args, **kwargs)

    return test


_NOTHING: Mapping[str, Any] = types.MappingProxyType({})


class OpTest(TestCase, metaclass=SelfInstantiating):
    """A test of one call of an operator, which ``setUp`` declares.

    Each test runs once for each selected device, as ``test_it_cpu`` and so on, with no call to
    instantiate it. A subclass inherits the tests, so it need only declare another call.

    Attributes:
        op_type: A function, or its name in ``torch``, ``torch.nn.functional`` or ``torch.ops``.
        inputs: Arrays, tensors or lists of them, by name. Each goes to the parameter of its name,
            or else to the next free position.
        attrs: The other arguments, by keyword.
        outputs: What the call must return, by name and in order.
        dtype: If it is a ``torch.dtype``, the floating NumPy inputs and outputs take it.
        modes: How ``check_output`` runs it: ``eager``, ``compile``, ``export`` or ``inductor``.
        only_for: With the next three, as in ``instantiate_device_type_tests``.
    """

    op_type: Any = None
    inputs: Mapping[str, Any] = _NOTHING
    attrs: Mapping[str, Any] | None = None
    outputs: Mapping[str, Any] = _NOTHING
    dtype: Any = None
    modes: Iterable[str] = ("eager", "compile", "export")

    only_for: ClassVar[Names] = None
    except_for: ClassVar[Names] = None
    allow_mps: ClassVar[bool] = False
    allow_xpu: ClassVar[bool] = False

    def __init__(self, methodName: str = "runTest") -> None:
        super().__init__(methodName)
        if variant := variant_of(type(self), methodName):
            self.device_type = variant.template.device_type
            if len(variant.dtypes) == 1:
                self.dtype = variant.dtypes[0]

    @functools.cached_property
    def device(self) -> str:
        """The device of this test."""
        return self._devices()[0]

    def _callSetUp(self) -> None:
        """Not in ``setUpClass``, since one class has the tests of several devices."""
        if device_type := getattr(self, "device_type", None):
            prepare(device_types()[device_type])
        super()._callSetUp()  # type: ignore[misc]

    def check_output(
        self,
        atol: float | None = None,
        rtol: float | None = None,
        *,
        no_check_set: Iterable[str] | None = None,
        equal_nan: bool = True,
        exact_dtype: bool = True,
        check_device: bool = True,
        modes: Iterable[str] | None = None,
    ) -> None:
        """Assert that the call returns ``outputs``, no more and no fewer, in each mode.

        A tolerance that is left out is the dtype's default. An error of the eager call is raised
        as it is. The outputs in ``no_check_set`` must exist, but may hold anything.
        """
        declared = Declared(self)
        unchecked = declared.outputs.select(no_check_set, "no_check_set")
        expected = {k: v for k, v in declared.outputs.values.items() if k not in unchecked}
        if unchecked and not expected:
            raise UsageError("`no_check_set` has every output, so nothing would be checked.")
        # NumPy cannot write an expectation in these, so a wider one stands for it.
        given = [
            declared.attrs.get("dtype"),
            *(x.dtype for x in tensor_leaves(declared.inputs.values)),
        ]
        unwritable = [dtype for dtype in given if dtype not in numpy_to_torch_dtype_dict.values()]
        for device in self._devices():
            place = device if check_device and "device" not in declared.attrs else None
            for label, mode in modes_named(self.modes if modes is None else modes).items():
                where = f"of {declared.name} on {device} in {label} mode"
                outputs = declared.named_outputs(_result(declared, mode, device, where), where)
                for name, value in expected.items():
                    is_wider = _is_wider(value, outputs[name], unwritable)
                    judge = Judge(self, place, atol, rtol, equal_nan, exact_dtype and not is_wider)
                    judge.hold(f"The output {name!r} {where}", outputs[name], value)

    def check_grad(
        self,
        inputs_to_check: str | Iterable[str],
        output_names: str | Iterable[str],
        no_grad_set: Iterable[str] | None = None,
        numeric_grad_delta: float | None = None,
        *,
        max_relative_error: float = 0.005,
        atol: float = 0,
        user_defined_grads: Any = None,
        user_defined_grad_outputs: Any = None,
    ) -> None:
        """Assert that the gradients of some inputs, for a random cotangent, are right.

        Args:
            output_names: The outputs through which the gradient flows.
            no_grad_set: Inputs that do not require grad. Every other floating one does.
            numeric_grad_delta: The step of the finite differences.
            atol: An absolute error to allow, if that for rounding is too small.
            user_defined_grads: The gradients to expect, in place of finite differences.
            user_defined_grad_outputs: The cotangents. Without them, ``user_defined_grads`` are
                those of the mean of the outputs.
        """
        declared = Declared(self)
        checked = declared.inputs.select(inputs_to_check, "inputs_to_check")
        through = declared.outputs.select(output_names, "output_names")
        frozen = declared.inputs.select(no_grad_set, "no_grad_set")
        for device in self._devices():
            judge = Judge(self, device)
            check = GradientCheck(
                judge, declared, device, checked, through, frozen, max_relative_error, atol
            )
            if user_defined_grads is None:
                check.against_differences(numeric_grad_delta, user_defined_grad_outputs)
            else:
                check.against_given(user_defined_grads, user_defined_grad_outputs)

    def check_error(self, error_type: type[Exception], regex: str = "") -> None:
        """Assert that the eager call raises ``error_type``, with a message that has ``regex``."""
        declared = Declared(self)
        for device in self._devices():
            inputs = declared.inputs_on(device)
            with (
                with_note(f"In the call of {declared.name} on {device} in eager mode."),
                self.assertRaisesRegex(error_type, regex) as caught,
            ):
                declared.call(eager, device, inputs)
            if isinstance(caught.exception, UsageError):
                raise caught.exception

    def _devices(self) -> list[str]:
        """A template that is run under its own name takes every selected device in turn."""
        name = getattr(self, "device_type", None)
        selected = [device_types()[name]] if name else type(self).selected_devices()
        if not selected:
            self.skipTest("None of its devices is selected")
        return [devices_of(device_type)[0] for device_type in selected]


def _result(declared: Declared, mode: Mode, device: str, where: str) -> Any:
    try:
        return declared.call(mode, device, declared.inputs_on(device))
    except Exception as error:
        if mode is eager or isinstance(error, UsageError):
            error.add_note(f"In the call {where}.")
            raise
        raise AssertionError(
            f"The call {where} raises {summarize(error)}\n"
            "If it cannot be captured, leave that mode out of `modes`."
        ) from error


def _is_wider(expected: Any, actual: Any, unwritable: list[Any]) -> bool:
    return (
        isinstance(actual, torch.Tensor)
        and actual.dtype in unwritable
        and getattr(expected, "dtype", None) in (torch.float32, torch.float64)
    )
