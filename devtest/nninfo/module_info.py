"""``ModuleInfo``, which describes a module, and ``@modules``, which generates tests from it."""

import copy
import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from devtest.core.generation import Axis
from devtest.core.marks import Function, decorator_factory
from devtest.errors import UsageError
from devtest.nninfo.arguments import describe_call
from devtest.nninfo.entry import DatabaseEntry, EntryAxis, checked_entries
from devtest.opinfo.skips import Defect
from devtest.tensors.creation import Device
from devtest.tensors.dtype_sets import checked_dtypes

_TORCH_NAMESPACES = ("nn", "ao.nn.qat", "ao.nn.quantizable", "ao.nn.quantized")


class FunctionInput:
    """The arguments of one call, kept as ``args`` and ``kwargs``.

    Args:
        *args: The positional arguments.
        **kwargs: The keyword arguments.
    """

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs

    def __repr__(self) -> str:
        return describe_call("FunctionInput", self.args, self.kwargs)


class ModuleInput:
    """The arguments with which a module is constructed, and those with which it is called.

    Args:
        constructor_input: The arguments of the constructor.
        forward_input: The arguments of the call, or None if the module is only constructed.
        desc: What is special about this input.
        reference_fn: Computes the expected result from the module, the list of its parameters and
            the call's arguments. The attribute of this name is called without that list.
    """

    def __init__(
        self,
        constructor_input: FunctionInput,
        forward_input: FunctionInput | None = None,
        desc: str = "",
        reference_fn: Function | None = None,
    ) -> None:
        self.constructor_input, self.forward_input = constructor_input, forward_input
        self.desc = desc
        self.reference_fn = reference_fn and functools.partial(_call_reference, reference_fn)

    def summary(self) -> str:
        """Return the arguments in one line, as a failure shows them."""
        calls = {"constructor": self.constructor_input, "forward": self.forward_input}
        parts = [describe_call(name, x.args, x.kwargs) for name, x in calls.items() if x]
        return "; ".join(filter(None, [self.desc, *parts]))


def _call_reference(function: Function, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = copy.deepcopy((args, kwargs))  # A reference may write to its arguments.
    return function(module, [*module.parameters()], *args, **kwargs)


class ModuleErrorEnum(enum.Enum):
    """When a module raises on an ``ErrorModuleInput``.

    Attributes:
        CONSTRUCTION_ERROR: In its constructor.
        FORWARD_ERROR: When it is called.
    """

    CONSTRUCTION_ERROR = 0
    FORWARD_ERROR = 1


@dataclasses.dataclass(eq=False)
class ErrorModuleInput:
    """An input on which a module must raise.

    Args:
        module_error_input: The ``ModuleInput``.
        error_on: Whether the constructor or the call raises.
        error_type: The type of the error.
        error_regex: A pattern that must be found in its message.
    """

    module_error_input: ModuleInput
    _: dataclasses.KW_ONLY
    error_on: ModuleErrorEnum = ModuleErrorEnum.CONSTRUCTION_ERROR
    error_type: type[BaseException] = RuntimeError
    error_regex: str


class ModuleInfo(DatabaseEntry):
    """Describes a module for ``@modules`` and ``devtest check``.

    Args:
        module_cls: The module's class.
        module_inputs_func: Takes this object, ``device``, ``dtype``, ``requires_grad`` and
            ``training``, and returns ``ModuleInput`` objects.
        skips: ``DecorateInfo`` rules, or decorators for all of its tests.
        decorators: The same.
        dtypes: The dtypes for which ``@modules`` generates tests.
        dtypesIfMPS: Those on MPS.
        dtypesIfHpu: Those on HPU.
        supports_gradgrad: Whether it has a second derivative.
        gradcheck_nondet_tol: The ``nondet_tol`` that a test should pass to ``gradcheck``.
        module_memformat_affects_out: Whether channels-last parameters make the output so too.
        train_and_eval_differ: Whether ``@modules`` generates a test for each of the two modes.
        module_error_inputs_func: Like ``module_inputs_func``, for ``ErrorModuleInput`` objects.
        gradcheck_fast_mode: The ``fast_mode`` that a test should pass to ``gradcheck``.
        ref: For ``devtest check``, the module's formula in plain torch. It takes a copy of the
            module and the call's arguments, and updates the buffers as the module does.
        check_dtypes: The dtypes in which ``devtest check`` runs it. The default is ``dtypes``.
        defects: Its known bugs, for ``devtest check``. The ``when`` of each gets the module, and
            then the arguments of the call.
    """

    def __init__(
        self,
        module_cls: type[torch.nn.Module],
        *,
        module_inputs_func: Callable[..., Iterable[ModuleInput]],
        skips: Iterable[Any] | None = (),
        decorators: Iterable[Any] | None = None,
        dtypes: Iterable[torch.dtype] = (torch.float32, torch.float64),
        dtypesIfMPS: Iterable[torch.dtype] = (torch.float16, torch.float32),
        dtypesIfHpu: Iterable[torch.dtype] = (torch.bfloat16, torch.float32),
        supports_gradgrad: bool = True,
        gradcheck_nondet_tol: float = 0.0,
        module_memformat_affects_out: bool = False,
        train_and_eval_differ: bool = False,
        module_error_inputs_func: Callable[..., Iterable[ErrorModuleInput]] | None = None,
        gradcheck_fast_mode: bool | None = None,
        ref: Function | None = None,
        check_dtypes: Iterable[torch.dtype] | None = None,
        defects: Iterable[Defect] = (),
    ) -> None:
        if not (isinstance(module_cls, type) and issubclass(module_cls, torch.nn.Module)):
            raise UsageError(f"ModuleInfo was given {module_cls!r}. Pass a subclass of nn.Module.")
        name = _common_name(module_cls)
        self.dtypes = tuple(checked_dtypes(dtypes, f"The dtypes of {name}"))
        checked = self.dtypes if check_dtypes is None else check_dtypes
        super().__init__(name, decorators, skips, checked, defects)
        self.module_cls, self.ref = module_cls, ref
        self.module_inputs_func = module_inputs_func
        self.module_error_inputs_func = module_error_inputs_func
        self.dtypesIfMPS, self.dtypesIfHpu = tuple(dtypesIfMPS), tuple(dtypesIfHpu)
        self.supports_gradgrad = supports_gradgrad
        self.gradcheck_nondet_tol = gradcheck_nondet_tol
        self.gradcheck_fast_mode = gradcheck_fast_mode
        self.module_memformat_affects_out = module_memformat_affects_out
        self.train_and_eval_differ = train_and_eval_differ
        self.is_lazy = issubclass(module_cls, torch.nn.modules.lazy.LazyModuleMixin)

    def supported_dtypes(self, device_type: str) -> tuple[torch.dtype, ...]:
        """Return the dtypes for which ``@modules`` generates tests.

        Args:
            device_type: A device type, such as ``"cuda"``.
        """
        return {"mps": self.dtypesIfMPS, "hpu": self.dtypesIfHpu}.get(device_type, self.dtypes)

    def sample_inputs(
        self, device: Device, dtype: torch.dtype, requires_grad: bool = False, training: bool = True
    ) -> Iterator[ModuleInput]:
        """Yield the inputs. A failure names the current one, and ``--sample N`` reruns only that.

        Args:
            device: The device of the tensors.
            dtype: The dtype of the floating tensors.
            requires_grad: Whether the tensors that have a gradient require it.
            training: Whether the module will be in training mode.
        """
        options = {"requires_grad": requires_grad, "training": training}
        return self._track(
            lambda: self.module_inputs_func(self, device=device, dtype=dtype, **options)
        )


def _common_name(module_cls: type) -> str:
    """Return a name such as ``nn.Linear`` for one of torch's modules, or else the class's own."""
    for path in _TORCH_NAMESPACES:
        namespace = functools.reduce(getattr, path.split("."), torch)
        if getattr(namespace, module_cls.__name__, None) is module_cls:
            return f"{path}.{module_cls.__name__}"
    return module_cls.__name__


class TrainEvalMode(enum.Enum):
    """The modes for which ``@modules`` generates tests.

    Attributes:
        train_only: Training mode.
        eval_only: Eval mode.
        train_and_eval: Both for a module with ``train_and_eval_differ``, and otherwise training.
    """

    train_only = 1
    eval_only = 2
    train_and_eval = 3


@decorator_factory
def modules(
    module_info_iterable: Iterable[Any],
    allowed_dtypes: Iterable[torch.dtype] | None = None,
    train_eval_mode: TrainEvalMode = TrainEvalMode.train_and_eval,
    skip_if_dynamo: bool = True,
) -> Axis:
    """Generate a test for each module, dtype and mode.

    The test takes ``module_info``, ``dtype`` and ``training``, and gets the ``decorators`` and
    ``skips`` of its module. Its class must be instantiated with ``instantiate_device_type_tests``.

    Args:
        module_info_iterable: The modules, as devtest's ``ModuleInfo`` objects or torch's.
        allowed_dtypes: If given, any dtype that is not among them is left out.
        train_eval_mode: A member of ``TrainEvalMode``.
        skip_if_dynamo: Ignored. It is accepted for compatibility with torch.
    """
    entries = checked_entries(module_info_iterable, "module_cls", "ModuleInfo")
    mode = getattr(train_eval_mode, "name", None)  # It may be a member of torch's own enum.
    if mode not in TrainEvalMode.__members__:
        raise UsageError(f"`train_eval_mode` is {train_eval_mode!r}.\nPass a TrainEvalMode.")
    if allowed_dtypes is not None:
        allowed_dtypes = frozenset(checked_dtypes(allowed_dtypes, "`allowed_dtypes`"))

    def variants(info: Any, device_type: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
        suffixes = {mode != "eval_only": ""}
        if mode == "train_and_eval" and info.train_and_eval_differ:
            suffixes = {True: "_train_mode", False: "_eval_mode"}
        for training, suffix in suffixes.items():
            for dtype in dict.fromkeys(info.supported_dtypes(device_type)):
                if allowed_dtypes is None or dtype in allowed_dtypes:
                    yield info.formatted_name + suffix, {"dtype": dtype, "training": training}

    return EntryAxis("@modules", "module_info", entries, variants)
