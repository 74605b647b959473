"""Running the search of ``check_op`` on each input of a module, against the module's formula."""

import copy
import dataclasses
import functools
import inspect
import itertools
import types
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Self
from unittest import SkipTest

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from devtest.devices.registry import type_of
from devtest.nninfo.arguments import map_tensors, moved
from devtest.nninfo.module_info import FunctionInput, ModuleErrorEnum, ModuleInfo, ModuleInput
from devtest.numerics.error_models import relative_tolerance
from devtest.opcheck.adapters import adapt
from devtest.opcheck.findings import VALUE_CHECKS
from devtest.opcheck.inputs.derived import Variation
from devtest.opcheck.search import Search, SearchConfig
from devtest.opcheck.suite.context import OpTestContext
from devtest.opinfo.calls import error_from
from devtest.opinfo.sample_input import SampleInput
from devtest.tensors.tree import tensor_leaves

__unittest = __tracebackhide__ = True

_SWEEP_FRACTION = 0.015
_TRAINING_CALLS = 3
_RANDOM = "distribution"
"""The check that takes the place of that of the values, if those are random."""


@dataclasses.dataclass(frozen=True)
class BuiltInput:
    """A module on the device under test, and the arguments of its call."""

    module: torch.nn.Module
    given: ModuleInput
    call: FunctionInput

    @classmethod
    def of(cls, module: torch.nn.Module, given: ModuleInput, call: FunctionInput) -> Self:
        """Pass the first argument by position, as the search needs."""
        if not call.args:
            bound = inspect.signature(module.forward).bind(**call.kwargs)
            call = FunctionInput(*bound.args, **bound.kwargs)
        return cls(module, given, call)

    def run(self, module: torch.nn.Module) -> Any:
        """Call a module on copies of the arguments, which it may write to."""
        args, kwargs = map_tensors(torch.clone, (self.call.args, self.call.kwargs))
        return module(*args, **kwargs)


class ModuleChecker:
    """The checks of one module in one dtype. A check that compares nothing is skipped."""

    def __init__(self, context: OpTestContext, info: ModuleInfo) -> None:
        self._context, self._info = context, info
        self._device, self._dtype = context.device, context.dtype
        self._checked: Counter[str] = Counter()

    def check_results(self) -> None:
        """Check the result of each input, in each mode in which the results differ."""
        for training in self._modes():
            for built in self._inputs(training, order=0):
                self._search(built, [0])
                self._check_reference_fn(built)
                self._check_buffers(built)
        self._require(0, "no result could be compared")

    def check_first_derivative(self) -> None:
        """Check the gradients of each input. The first is tried with several forms of cotangent."""
        # cuDNN has no backward pass for a recurrent layer in eval mode.
        is_recurrent = issubclass(self._info.module_cls, torch.nn.RNNBase)
        for training in (True,) if is_recurrent else self._modes():
            for number, built in enumerate(self._inputs(training, order=1)):
                self._search(built, [1], varies_cotangents=training and number == 0)
        self._require(1, "no gradient could be compared")

    def check_second_derivative(self) -> None:
        """Check the first input that has one. The fused kernels of attention have none."""
        with sdpa_kernel(SDPBackend.MATH):
            for built in itertools.islice(self._inputs(training=True, order=2), 1):
                self._search(built, [2])
        self._require(2, "no second derivative could be compared")

    def check_derived(self, variation: Variation) -> None:
        """Check the results and the gradients on inputs that are derived from the first one."""
        for built in itertools.islice(self._inputs(training=True, order=0), 1):
            self._search(built, [0, 1], depth=1, variations=[variation], includes_samples=False)
        self._require(0, f"no input with other {variation} could be derived and compared")

    def check_errors(self) -> None:
        """Check that each error input raises, and that it does so at the declared point."""
        info, case = self._info, self._context.case
        assert info.module_error_inputs_func
        options = {"device": self._device, "dtype": self._dtype, "requires_grad": False}
        errors = list(info.module_error_inputs_func(info, **options, training=True))
        for error in errors:
            given = error.module_error_input
            action = functools.partial(self._construct, given)
            if error.error_on is ModuleErrorEnum.FORWARD_ERROR:
                module = action().to(self._device, self._dtype)
                call = given.forward_input or FunctionInput()
                action = functools.partial(module, *call.args, **call.kwargs)
            with case.assertRaisesRegex(error.error_type, error.error_regex, msg=given.summary()):
                action()
        if not errors:
            raise SkipTest(f"{info.name} has no error inputs")

    def _modes(self) -> tuple[bool, ...]:
        return (True, False) if self._info.train_and_eval_differ else (True,)

    def _require(self, order: int, reason: str) -> None:
        if not (self._checked[VALUE_CHECKS[order]] or (not order and self._checked[_RANDOM])):
            raise SkipTest(f"{self._info.name}: {reason}")

    # Building modules

    def _inputs(self, training: bool, order: int) -> Iterator[BuiltInput]:
        """Yield the inputs on which the module runs. The context records why any other does not."""
        for given in self._info.sample_inputs(self._device, self._dtype, True, training):
            if given.forward_input is None:
                continue
            built = BuiltInput.of(self._construct(given), given, given.forward_input)
            arguments = SampleInput(built.module, args=built.call.args, kwargs=built.call.kwargs)
            has_run = False
            with self._context.allowing_known_failures(arguments):
                built.module.to(self._device, self._dtype).train(training)
                if self._info.is_lazy:
                    built.run(built.module)
                _run_passes(built, order)
                has_run = True
            if has_run:
                yield built

    def _construct(self, given: ModuleInput) -> torch.nn.Module:
        arguments = given.constructor_input
        return self._info.module_cls(*arguments.args, **arguments.kwargs)

    def _reference(self, built: BuiltInput) -> torch.nn.Module | None:
        """Return a copy of the module on the CPU, which computes its formula if it has one."""
        formula = self._info.ref
        if formula is None and type_of(self._device) == "cpu":
            return None  # The search then uses float64, and finite differences for the gradients.
        reference = copy.deepcopy(built.module).cpu()
        if formula:
            # The formula reads the module's settings, which must be those that were asked for.
            for name, value in built.given.constructor_input.kwargs.items():
                if type(value) is type(getattr(reference, name, None)) is float:
                    setattr(reference, name, value)
            forward = types.MethodType(lambda *args, **kwargs: formula(*args, **kwargs), reference)
            vars(reference)["forward"] = forward
        return reference

    # The checks

    def _search(self, built: BuiltInput, orders: list[int], depth: int = 0, **options: Any) -> None:
        context, module = self._context, built.module
        slack = max(1, context.minimum_tolerance / relative_tolerance(self._dtype, 1))
        config = SearchConfig(
            depth,
            slack,
            derivative_orders=orders,
            requires_second_derivative=True,
            max_samples=1,
            is_thorough=False,
            sweep_fraction=_SWEEP_FRACTION,
            is_expected=lambda derived, failure: context.is_known_defect(derived, failure, module),
            reference_names=["torch_ref"] if self._info.ref else [],
            is_opinfo=False,
            **options,
        )
        tested = adapt(module, torch_ref=self._reference(built))
        tested = tested.replace(
            name=self._info.name,
            valid=_domain_of(module) if depth else None,
            dtypes=[self._dtype],
        )
        first, *rest = built.call.args
        sample = SampleInput(first, args=tuple(rest), kwargs=built.call.kwargs)
        report = Search(tested, config).run(lambda *_: [sample], [self._dtype], self._device)
        self._checked += report.checked

    def _check_reference_fn(self, built: BuiltInput) -> None:
        """Use an input's own reference, if the module has no formula."""
        if self._info.ref is None and (reference_fn := built.given.reference_fn):
            module = copy.deepcopy(built.module)
            actual = built.run(module)
            expected = reference_fn(module, *built.call.args, **built.call.kwargs)
            self._context.case.assertEqual(actual, expected)
            self._checked[VALUE_CHECKS[0]] += 1

    def _check_buffers(self, built: BuiltInput) -> None:
        """Compare the buffers after several calls. The search resets them before each call."""
        reference = self._reference(built) if any(True for _ in built.module.buffers()) else None
        if reference is None:
            return
        module, reference = copy.deepcopy(built.module), reference.double()
        for number in range(_TRAINING_CALLS):
            # Other values in each call show how the calls are weighted.
            first, *rest = built.call.args
            is_scaled = torch.is_tensor(first) and first.is_floating_point()
            arguments = (first / 2**number if is_scaled else first, *rest), built.call.kwargs
            targets = (module, self._device, self._dtype), (reference, "cpu", torch.float64)
            for each, device, dtype in targets:
                args, kwargs = moved(arguments, device, dtype)
                each(*args, **kwargs)
        for name, expected in reference.named_buffers():
            actual, message = module.get_buffer(name).cpu(), f"{name} after {_TRAINING_CALLS} calls"
            rtol = relative_tolerance(actual.dtype, 1)
            atol = rtol * float(tensor_leaves(arguments)[0].abs().max() + expected.abs().max())
            self._context.case.assertEqual(
                actual, expected, message, rtol=rtol, atol=atol, exact_dtype=False
            )


def _run_passes(built: BuiltInput, order: int) -> None:
    """Run the module and its backward passes up to ``order``, so that a missing one raises."""
    module = copy.deepcopy(built.module)
    inputs = tensor_leaves((built.call.args, built.call.kwargs, [*module.parameters()]))
    inputs = [x for x in inputs if x.requires_grad]
    outputs: Any = [y for y in tensor_leaves(built.run(module)) if y.is_floating_point()]
    if order and inputs and outputs and not any(y.requires_grad for y in outputs):
        raise AssertionError("No output requires grad, though an input or a parameter does.")
    for remaining in reversed(range(order)):
        if outputs := [y for y in tensor_leaves(outputs) if y.requires_grad]:
            cotangents = [torch.ones_like(y, requires_grad=True) for y in outputs]
            outputs = torch.autograd.grad(
                outputs, inputs, cotangents, create_graph=remaining > 0, allow_unused=True
            )
            inputs += cotangents


def _domain_of(module: torch.nn.Module) -> Callable[..., bool]:
    """Return a test of whether the module accepts some arguments. A formula checks none."""
    on_cpu = copy.deepcopy(module).to("cpu", torch.float64)

    def is_valid(*args: Any, **kwargs: Any) -> bool:
        args, kwargs = moved((args, kwargs), "cpu", torch.float64)
        with torch.no_grad():
            return error_from(lambda: on_cpu(*args, **kwargs)) is None

    return is_valid
