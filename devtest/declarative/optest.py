"""``OpTest``: a test that declares one call of an operator, and the outputs to expect."""

import dataclasses
import functools
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch.autograd.gradcheck import GradcheckError

from devtest._base import introspection
from devtest._base.introspection import own_members
from devtest._base.simulation_errors import NeedsRealGpu
from devtest.core.generation import Template
from devtest.core.generation.variants import (
    GeneratedClass,
    Variant,
    claim_names,
    variant_of,
    variants_of,
)
from devtest.core.instantiate import DeviceTypeTestBase, note_instantiated, tests_of
from devtest.core.marks import MARKS, Function, class_marks
from devtest.core.testcase import TestCase
from devtest.declarative.declared import DeclaredCall, NamedValues, OutputChecker, is_floating
from devtest.devices import registry
from devtest.devices.device_type import DeviceType
from devtest.devices.registry import device_types, devices_of, prepare
from devtest.errors import UsageError, suggestion, with_note
from devtest.numerics.gradient_checks import (
    Tensors,
    check_weighted_gradient,
    gradient_tolerance,
    gradients_of,
    random_cotangents,
    widen,
)
from devtest.opinfo.calls import summarize_error
from devtest.tensors.dtype_sets import dtype_name, numpy_to_torch_dtype_dict
from devtest.tensors.tree import tensor_leaves
from devtest.torch_names.decorators import wrapper_set_seed

__unittest = __tracebackhide__ = True

_GENERATION_ATTRS = (MARKS, "__name__", "only_for", "except_for", "allow_mps", "allow_xpu")
"""The class attributes on which the generated tests depend."""
_MODES = ("eager", "compile", "export", "inductor")
_EMPTY: Mapping[str, Any] = types.MappingProxyType({})


class OpTestMeta(GeneratedClass):
    """Generates ``test_it_cpu`` and so on from ``test_it``, in the same class, when it is defined.

    The class stays usable as a base. Runners find tests through ``dir``, so ``__dir__`` leaves out
    the templates and the tests generated for the bases. A template can still be called, for example
    through ``super()``.
    """

    only_for: registry.Names
    except_for: registry.Names
    allow_mps: bool
    allow_xpu: bool

    _templates: frozenset[str] = frozenset()
    _generated: frozenset[str] = frozenset()

    def __init__(cls, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        note_instantiated(cls)
        cls._expand()

    def __setattr__(cls, name: str, value: Any) -> None:
        """Generate the tests again if the class is decorated, renamed or given another test."""
        super().__setattr__(name, value)
        is_template = name.startswith("test") and name not in cls._generated
        if (is_template or name in _GENERATION_ATTRS) and "_generated" in own_members(cls):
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
        opted_in = [name for name in ("mps", "xpu") if getattr(cls, f"allow_{name}")]
        return registry.select(cls.only_for, cls.except_for, opted_in)

    def _expand(cls) -> None:
        if DeviceTypeTestBase in cls.__mro__:  # instantiate_device_type_tests made this class.
            return
        for name in own_members(cls).get("_generated", ()):
            delattr(cls, name)
        templates = {name: test for name, _, test in tests_of(cls)}
        devices = cls.selected_devices() if templates else []
        variants = [
            variant
            for device_type in devices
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
    """Wrap a test that has no ``dtype`` argument. It can read ``self.dtype`` instead."""

    @functools.wraps(template)
    def test(*args: Any, dtype: object, **kwargs: Any) -> Any:
        return template(*args, **kwargs)

    return test


class OpTest(TestCase, metaclass=OpTestMeta):
    """A test of one call of an operator, which ``setUp`` declares by setting attributes.

    The test methods then call ``check_output``, ``check_grad`` or ``check_error``. Each runs once
    for each selected device, as ``test_it_cpu`` and so on. The class need not be instantiated.
    A subclass inherits the tests, so it only needs to declare another call.

    Attributes:
        op_type: A function, or its name in ``torch.nn.functional``, ``torch`` or ``torch.ops``.
        inputs: Arrays, tensors or lists of them, by name. Each is passed as the parameter of that
            name, or else in the next free position.
        attrs: The other arguments, which are passed by keyword.
        outputs: What the call must return, by name and in order.
        dtype: If this is a ``torch.dtype``, floating NumPy inputs and outputs are cast to it.
            ``@dtypes`` sets it.
        modes: How ``check_output`` runs the call: any of ``"eager"``, ``"compile"``, ``"export"``
            and ``"inductor"``. The default is the first three.
        only_for: The device types to run on. This and the next three are class attributes.
        except_for: The device types not to run on.
        allow_mps: Whether to run on MPS.
        allow_xpu: Whether to run on XPU.

    Example:
        >>> import numpy as np
        >>> from devtest import OpTest
        >>> class TestTriu(OpTest):
        ...     def setUp(self):
        ...         x = np.arange(12.0).reshape(3, 4)
        ...         self.op_type = "triu"
        ...         self.inputs = {"X": x}
        ...         self.attrs = {"diagonal": 1}
        ...         self.outputs = {"Out": np.triu(x, 1)}
        ...
        ...     def test_output(self):
        ...         self.check_output(modes=["eager"])
        ...
        ...     def test_grad(self):
        ...         self.check_grad(["X"], "Out")
        >>> [TestTriu(name).run().wasSuccessful() for name in ("test_output_cpu", "test_grad_cpu")]
        [True, True]
    """

    op_type: Any = None
    inputs: Mapping[str, Any] = _EMPTY
    attrs: Mapping[str, Any] | None = None
    outputs: Mapping[str, Any] = _EMPTY
    dtype: Any = None
    modes: Iterable[str] = ("eager", "compile", "export")

    only_for: ClassVar[registry.Names] = None
    except_for: ClassVar[registry.Names] = None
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
        """Prepare the device here, not in ``setUpClass``: one class has tests for several."""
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

        An error of the eager call is raised as it is. In another mode it is an ``AssertionError``.

        Args:
            atol: The absolute tolerance for floating outputs. Default: that of the dtype.
            rtol: The relative tolerance for floating outputs. Default: that of the dtype.
            no_check_set: The names of outputs that must exist, but may hold anything.
            equal_nan: Whether NaN equals NaN.
            exact_dtype: Whether the dtypes must match.
            check_device: Whether the outputs must be on the test's device.
            modes: The modes to run, in place of the ``modes`` attribute.
        """
        call = DeclaredCall(self)
        unchecked = call.outputs.select(no_check_set, "no_check_set")
        expected = {k: v for k, v in call.outputs.values.items() if k not in unchecked}
        if unchecked and not expected:
            raise UsageError("`no_check_set` has every output, so nothing would be checked.")
        # An expected array cannot have a dtype that NumPy lacks, so a wider one is accepted.
        used = [x.dtype for x in tensor_leaves(call.inputs.values)] + [call.attrs.get("dtype")]
        torch_only = [dtype for dtype in used if dtype not in numpy_to_torch_dtype_dict.values()]
        for device in self._devices():
            place = device if check_device and "device" not in call.attrs else None
            for mode in _checked_modes(self.modes if modes is None else modes):
                where = f"of {call.name} on {device} in {mode} mode"
                outputs = call.named_outputs(_run_call(call, mode, device, where), where)
                for name, value in expected.items():
                    same_dtype = exact_dtype and not _is_wider(value, outputs[name], torch_only)
                    checker = OutputChecker(self, place, atol, rtol, equal_nan, same_dtype)
                    checker.assert_equal(f"The output {name!r} {where}", outputs[name], value)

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
        """Assert that the eager gradients of some inputs match finite differences.

        The gradients are taken for a random cotangent, with the inputs widened to float64. The
        gradients in the inputs' own dtypes must then match those in float64.

        Args:
            inputs_to_check: The names of the inputs whose gradients are checked.
            output_names: The names of the outputs through which the gradient flows.
            no_grad_set: The names of inputs that do not require grad. Other floating inputs do.
            numeric_grad_delta: The step of the finite differences. Default: 1e-6, or 0.005 for an
                operator that computes in float32.
            max_relative_error: The relative tolerance.
            atol: An absolute tolerance, if the one derived from rounding error is too small.
            user_defined_grads: The gradients to expect, in place of finite differences.
            user_defined_grad_outputs: The cotangents. Without them, ``user_defined_grads`` are the
                gradients of the mean of the outputs.
        """
        call = DeclaredCall(self)
        inputs = call.inputs.select(inputs_to_check, "inputs_to_check")
        outputs = call.outputs.select(output_names, "output_names")
        no_grad = call.inputs.select(no_grad_set, "no_grad_set")
        for device in self._devices():
            check = _GradientCheck(
                self, call, device, inputs, outputs, no_grad, max_relative_error, atol
            )
            if user_defined_grads is None:
                check.against_differences(numeric_grad_delta, user_defined_grad_outputs)
            else:
                check.against_given(user_defined_grads, user_defined_grad_outputs)

    def check_error(self, error_type: type[Exception], regex: str = "") -> None:
        """Assert that the eager call raises.

        Args:
            error_type: The class of the error.
            regex: A pattern that must be found in its message.
        """
        call = DeclaredCall(self)
        for device in self._devices():
            inputs = call.inputs_on(device)
            with (
                with_note(f"In the call of {call.name} on {device} in eager mode."),
                self.assertRaisesRegex(error_type, regex) as caught,
            ):
                call.run(device, inputs)
            if isinstance(caught.exception, UsageError):
                raise caught.exception

    def _devices(self) -> list[str]:
        """Return the test's device, or every selected one if a template is run by its own name."""
        name = getattr(self, "device_type", None)
        selected = [device_types()[name]] if name else type(self).selected_devices()
        if not selected:
            self.skipTest("None of its devices is selected")
        return [devices_of(device_type)[0] for device_type in selected]


def _checked_modes(modes: str | Iterable[str]) -> list[str]:
    """Return the modes without repeats. Raise if there is none, or if one is unknown."""
    listed = [modes] if isinstance(modes, str) else list(modes)
    for name in listed or [""]:
        if name not in _MODES:
            raise UsageError(
                f"`modes` is {modes!r}. Choose one or more of {', '.join(_MODES)}."
                + suggestion(str(name), _MODES)
            )
    return list(dict.fromkeys(listed))


def _run_call(call: DeclaredCall, mode: str, device: str, where: str) -> Any:
    try:
        return call.run(device, call.inputs_on(device), mode)
    except Exception as error:
        if mode == "eager" or isinstance(error, UsageError | NeedsRealGpu):
            error.add_note(f"In the call {where}.")
            raise
        raise AssertionError(
            f"The call {where} raises {summarize_error(error)}\n"
            "If it cannot be captured, leave that mode out of `modes`."
        ) from error


def _is_wider(expected: Any, actual: Any, torch_only: list[Any]) -> bool:
    """Return whether ``expected`` is float32 or float64 because NumPy lacks the actual dtype."""
    return (
        isinstance(actual, torch.Tensor)
        and actual.dtype in torch_only
        and getattr(expected, "dtype", None) in (torch.float32, torch.float64)
    )


@dataclasses.dataclass
class _GradientCheck:
    """Implements ``check_grad`` on one device.

    The finite differences and the tolerances are in ``numerics/gradient_checks.py``.
    """

    test: OpTest
    call: DeclaredCall
    device: str
    input_names: Sequence[str]
    """The inputs whose gradients are checked."""
    output_names: Sequence[str]
    """The outputs that get a cotangent."""
    no_grad_names: Sequence[str]
    rtol: float
    atol: float

    def __post_init__(self) -> None:
        self._where = f"of {self.call.name} on {self.device}"
        if not (self.input_names and self.output_names):
            raise UsageError("check_grad needs at least one input and one output. Name them.")
        for name in self.input_names:
            if name in self.no_grad_names:
                raise UsageError(f"{name!r} is both to be checked and in `no_grad_set`. Keep one.")
            if not is_floating(self.call.inputs.values[name]):
                raise UsageError(
                    f"The input {name!r} is not a floating tensor, so has no gradient."
                )
        outputs = self._forward(self._inputs())
        self.output_names = [name for name in self.output_names if is_floating(outputs[name])]
        if not self.output_names:
            raise UsageError("No output in `output_names` is floating, so none has a gradient.")
        self._outputs = [outputs[name].detach().cpu() for name in self.output_names]

    def against_given(self, grads: Any, grad_outputs: Any) -> None:
        """Compare the gradients with ``grads``.

        Without ``grad_outputs``, the loss is the mean of the outputs' means, as in Paddle.
        """
        expected = self._read_arrays("user_defined_grads", grads, self.input_names)
        if grad_outputs is None:
            count = len(self._outputs)
            cotangents = [torch.ones(y.shape).double() / (y.numel() * count) for y in self._outputs]
            note = (
                "`user_defined_grads` is taken as the gradient of the mean of the outputs. For "
                "another loss, pass `user_defined_grad_outputs`."
            )
        else:
            cotangents, note = self._given_cotangents(grad_outputs), "For the given cotangent."
        actual = self._gradients(cotangents)
        with with_note(note):
            self._compare(actual, expected, cotangents)

    def against_differences(self, step: float | None, grad_outputs: Any) -> None:
        """Check the float64 gradients by finite differences, and the test's own against those."""
        if grad_outputs is None:
            generator = torch.Generator().manual_seed(torch.initial_seed())
            cotangents = random_cotangents(self._outputs, generator)
        else:
            cotangents = self._given_cotangents(grad_outputs)
        is_finite = [widen(y).isfinite() for y in self._outputs]
        if any(map(torch.numel, is_finite)) and not any(map(torch.any, is_finite)):
            raise UsageError(f"No output {self._where} is finite. Keep the inputs in its domain.")
        cotangents = [widen(v) * mask for v, mask in zip(cotangents, is_finite, strict=True)]
        actual = self._gradients(cotangents)
        dtype = self._widest_dtype()
        wide = self._gradients(cotangents, dtype)
        for name, gradient in zip(self.input_names, wide, strict=True):
            if not gradient.numel():
                continue
            fn, x = functools.partial(self._outputs_at, name, dtype), self.call.inputs.values[name]
            try:
                check_weighted_gradient(fn, x, cotangents, gradient, step, self.rtol, self.atol)
            except GradcheckError as error:
                raise AssertionError(
                    f"The gradient for {name!r} {self._where} differs from finite differences.\n"
                    f"Through {', '.join(self.output_names)}, "
                    f"with max_relative_error={self.rtol:g}.\n{error}"
                ) from None
        self._compare(actual, wide, cotangents, f", compared with that in {dtype_name(dtype)},")

    def _outputs_at(self, name: str, dtype: torch.dtype, x: torch.Tensor) -> Tensors:
        """Return the outputs with every input cast to ``dtype``, and ``x`` as the one named."""
        outputs = self._forward(self._inputs(dtype) | {name: widen(x, dtype).to(self.device)})
        return [outputs[each] for each in self.output_names]

    def _widest_dtype(self) -> torch.dtype:
        for dtype in (torch.float64, torch.float32):
            try:
                self._forward(self._inputs(dtype))
            except Exception as error:
                last_error = error
            else:
                return dtype
        raise UsageError(
            f"Finite differences {self._where} need float32 or float64, and it takes neither.\n"
            "Pass `user_defined_grads`."
        ) from last_error

    def _inputs(self, dtype: torch.dtype | None = None) -> dict[str, Any]:
        """Return new inputs that require grad, with floating ones cast to ``dtype`` if given."""
        inputs = self.call.inputs_on(self.device)
        for name, x in inputs.items():
            if is_floating(x):
                x = x if dtype is None else widen(x, dtype)
                inputs[name] = x.requires_grad_(name not in self.no_grad_names)
        return inputs

    def _forward(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Run the call on copies, which it may write to, and under the same seed every time."""
        with torch.enable_grad(), with_note(f"In the call {self._where}, for check_grad."):
            copies = {name: x.clone() if is_floating(x) else x for name, x in inputs.items()}
            result = wrapper_set_seed(self.call.run, self.device, copies)
        return self.call.named_outputs(result, self._where)

    def _gradients(self, cotangents: Tensors, dtype: torch.dtype | None = None) -> Tensors:
        inputs = self._inputs(dtype)
        outputs = self._forward(inputs)
        chosen = [outputs[name] for name in self.output_names]
        with with_note(f"In the backward pass {self._where}."):
            return gradients_of(chosen, [inputs[name] for name in self.input_names], cotangents)

    def _given_cotangents(self, grad_outputs: Any) -> list[torch.Tensor]:
        cotangents = self._read_arrays("user_defined_grad_outputs", grad_outputs, self.output_names)
        for name, v, y in zip(self.output_names, cotangents, self._outputs, strict=True):
            if v.shape != y.shape:
                raise UsageError(
                    f"The output {name!r} has the shape {list(y.shape)}, but its entry in "
                    f"`user_defined_grad_outputs` has {list(v.shape)}."
                )
        return [v.to(y.dtype) for v, y in zip(cotangents, self._outputs, strict=True)]

    def _read_arrays(self, option: str, given: Any, names: Sequence[str]) -> list[torch.Tensor]:
        """Read one array for each name: from a list in their order, from a dict, or alone."""
        if isinstance(given, Mapping):
            given = [given[name] for name in names] if given.keys() == set(names) else []
        values = given if isinstance(given, list | tuple) else [given]
        if len(values) != len(names):
            raise UsageError(f"`{option}` must have one array for each of {', '.join(names)}.")
        # uint16 arrays hold the bits of bfloat16 values. Other arrays keep their own precision.
        are_bits = all(getattr(value, "dtype", None) == "uint16" for value in values)
        dtype = self.call.dtype if are_bits else None
        arrays = NamedValues(option, dict(zip(names, values, strict=True)), dtype)
        return [torch.as_tensor(value) for value in arrays.grouped(arrays.values).values()]

    def _compare(
        self, actual: Tensors, expected: Tensors, cotangents: Tensors, detail: str = ""
    ) -> None:
        for name, x, y in zip(self.input_names, actual, expected, strict=True):
            atol, rtol = gradient_tolerance(x.dtype, y, self._outputs, cotangents)
            atol, rtol = max(atol, self.atol), max(rtol, self.rtol)
            checker = OutputChecker(self.test, self.device, atol, rtol, exact_dtype=False)
            checker.assert_equal(f"The gradient for {name!r} {self._where}{detail}", x, y)
