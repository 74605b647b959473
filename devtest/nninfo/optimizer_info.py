"""``OptimizerInfo``, which describes an optimizer, and ``@optims``, which generates its tests."""

import copy
import dataclasses
import enum
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.optim import lr_scheduler

from devtest._compat.torch_optim import has_foreach_kernels
from devtest.core.generation import Axis
from devtest.core.marks import Function, decorator_factory
from devtest.devices.registry import type_of
from devtest.errors import UsageError
from devtest.nninfo.arguments import describe_call
from devtest.nninfo.entry import DatabaseEntry, EntryAxis, checked_entries
from devtest.opinfo.skips import Defect
from devtest.tensors.dtype_sets import checked_dtypes

IMPLEMENTATIONS = ("foreach", "fused", "differentiable")
"""The keywords that choose how a step is computed. At most one of them may be true."""

USUAL_SCHEDULERS: tuple[Sequence[Function], ...] = (
    [
        lambda optimizer: lr_scheduler.StepLR(optimizer, step_size=10, gamma=0.9),
        lr_scheduler.ReduceLROnPlateau,
    ],
)


@dataclasses.dataclass(eq=False)
class OptimizerInput:
    """The arguments with which an optimizer is constructed.

    Args:
        params: The parameters or their groups. None leaves them to the test.
        kwargs: The other arguments.
        desc: What is special about this input.
    """

    params: Any
    kwargs: dict[str, Any]
    desc: str = ""

    def summary(self) -> str:
        """Return the keywords in one line, as a failure shows them."""
        return describe_call("constructor", (), self.kwargs)


class OptimizerErrorEnum(enum.Enum):
    """When an optimizer raises on an ``ErrorOptimizerInput``.

    Attributes:
        CONSTRUCTION_ERROR: In its constructor.
        STEP_ERROR: In ``step``.
    """

    CONSTRUCTION_ERROR = 0
    STEP_ERROR = 1


@dataclasses.dataclass(eq=False)
class ErrorOptimizerInput:
    """An input on which an optimizer must raise, or warn.

    Args:
        optimizer_error_input: The ``OptimizerInput``.
        error_on: Whether the constructor or the step raises.
        error_type: The type of the error or of the warning.
        error_regex: A pattern that must be found in its message.
    """

    optimizer_error_input: OptimizerInput
    _: dataclasses.KW_ONLY
    error_on: OptimizerErrorEnum = OptimizerErrorEnum.CONSTRUCTION_ERROR
    error_type: type[BaseException] = RuntimeError
    error_regex: str = ""


class OptimizerInfo(DatabaseEntry):
    """Describes an optimizer for ``@optims`` and ``devtest check``.

    Args:
        optim_cls: The optimizer's class.
        optim_inputs_func: Takes ``device``, and optionally ``dtype``. It returns ``OptimizerInput``
            objects without parameters, and without ``foreach``, ``fused`` or ``differentiable``.
        scheduler_inputs: Lists of functions that each make a scheduler for an optimizer.
        supported_impls: Which of ``"foreach"``, ``"fused"`` and ``"differentiable"`` it has.
        not_og_supported_flags: The keywords that an old ``state_dict`` may lack.
        supports_sparse: Whether gradients may be sparse as well as dense.
        has_capturable_arg: Whether it takes ``capturable``.
        only_supports_sparse_grads: Whether gradients must be sparse.
        metadata_for_sparse: The keywords and the list of schedulers for a test of convergence
            with sparse gradients.
        supports_complex: Whether parameters may be complex.
        step_requires_closure: Whether ``step`` needs a closure.
        supports_param_groups: Whether it takes several groups of parameters.
        supports_multiple_devices: Whether its parameters may be on different devices.
        skips: ``DecorateInfo`` rules, or decorators for all of its tests.
        decorators: The same.
        optim_error_inputs_func: Takes ``device`` and ``dtype``, and returns
            ``ErrorOptimizerInput`` objects.
        supports_fused_on: The device types that have its fused kernel.
        ref: For ``devtest check``, one step in NumPy. It takes a parameter, its gradient, a dict
            for its state and the optimizer's keywords, and returns the new parameter.
        update_dtype: The least precise dtype in which a part of the update is computed, whatever
            the dtype of the parameters.
        slack: A factor on the allowed error, for an update that amplifies rounding errors.
        needs_matrices: Whether every parameter must have two dims.
        check_dtypes: The dtypes in which ``devtest check`` runs it.
        defects: Its known bugs, for ``devtest check``. The ``when`` of each gets None for the
            parameters, and then the optimizer's keywords.
    """

    def __init__(
        self,
        optim_cls: type[torch.optim.Optimizer],
        *,
        optim_inputs_func: Callable[..., Iterable[OptimizerInput]],
        scheduler_inputs: Sequence[Sequence[Function]] = USUAL_SCHEDULERS,
        supported_impls: tuple[str, ...] = ("foreach", "differentiable"),
        not_og_supported_flags: tuple[str, ...] = (
            *("foreach", "differentiable"),
            *("maximize", "capturable"),
        ),
        supports_sparse: bool = False,
        has_capturable_arg: bool = False,
        only_supports_sparse_grads: bool = False,
        metadata_for_sparse: tuple[dict[str, Any], list[Function]] | None = None,
        supports_complex: bool = True,
        step_requires_closure: bool = False,
        supports_param_groups: bool = True,
        supports_multiple_devices: bool = True,
        skips: Iterable[Any] | None = (),
        decorators: Iterable[Any] | None = None,
        optim_error_inputs_func: Callable[..., Iterable[ErrorOptimizerInput]] | None = None,
        supports_fused_on: tuple[str, ...] = (),
        ref: Function | None = None,
        update_dtype: torch.dtype = torch.float64,
        slack: float = 1.0,
        needs_matrices: bool = False,
        check_dtypes: Iterable[torch.dtype] = (torch.float32, torch.float64),
        defects: Iterable[Defect] = (),
    ) -> None:
        if not isinstance(optim_cls, type):
            raise UsageError(f"OptimizerInfo was given {optim_cls!r}. Pass the optimizer's class.")
        super().__init__(optim_cls.__name__, decorators, skips, check_dtypes, defects)
        self.optim_cls, self.ref = optim_cls, ref
        self.update_dtype, self.slack = update_dtype, slack
        self.optim_inputs_func = optim_inputs_func
        self.optim_error_inputs_func = optim_error_inputs_func
        self.scheduler_inputs = scheduler_inputs
        self.supported_impls, self.supports_fused_on = supported_impls, supports_fused_on
        self.not_og_supported_flags = not_og_supported_flags
        self.supports_sparse = supports_sparse
        self.only_supports_sparse_grads = only_supports_sparse_grads
        self.metadata_for_sparse = metadata_for_sparse or ({}, [])
        self.has_capturable_arg, self.supports_complex = has_capturable_arg, supports_complex
        self.step_requires_closure, self.needs_matrices = step_requires_closure, needs_matrices
        self.supports_param_groups = supports_param_groups
        self.supports_multiple_devices = supports_multiple_devices

    def sample_inputs(self, device: str | torch.device) -> Iterator[OptimizerInput]:
        """Yield the inputs. A failure names the current one, and ``--sample N`` reruns only that.

        Args:
            device: The device on which the optimizer will run.
        """
        return self._track(lambda: self.optim_inputs_func(device=device))


def _get_device_type(device: str | torch.device) -> str:
    """Return the type of a device, such as ``"cuda"``.

    Args:
        device: A device, or its name.
    """
    return type_of(device)


def _get_optim_inputs_including_global_cliquey_kwargs(
    device: str | torch.device, dtype: torch.dtype, optim_info: Any, skip: Collection[str] = ()
) -> list[OptimizerInput]:
    """Return each input of an optimizer in its plain form, and in each other form on the device.

    Args:
        device: The device on which the optimizer will run.
        dtype: Ignored. It is accepted for compatibility with torch.
        optim_info: The ``OptimizerInfo``.
        skip: Which of ``"foreach"``, ``"fused"`` and ``"differentiable"`` to leave out.
    """
    if not set(skip) <= set(IMPLEMENTATIONS):
        raise UsageError(f"`skip` is {skip!r}. Give a list of some of {IMPLEMENTATIONS}.")
    device_type = type_of(device)
    is_available = {
        "fused": device_type in optim_info.supports_fused_on,
        "foreach": has_foreach_kernels(device_type),
    }
    forms = [x for x in optim_info.supported_impls if x not in skip and is_available.get(x, True)]
    return [
        OptimizerInput(
            None,
            copy.deepcopy(each.kwargs) | {form: form == chosen for form in forms},
            f"{each.desc} & {chosen}" if chosen else each.desc,
        )
        for each in optim_info.optim_inputs_func(device)
        for chosen in (None, *forms)
    ]


@decorator_factory
def optims(optim_info_iterable: Iterable[Any], dtypes: Iterable[torch.dtype] | None = None) -> Axis:
    """Generate a test for each optimizer and dtype, which it takes as ``optim_info`` and ``dtype``.

    The test gets the ``decorators`` and ``skips`` of its optimizer. Its class must be instantiated
    with ``instantiate_device_type_tests``.

    Args:
        optim_info_iterable: The optimizers, as devtest's ``OptimizerInfo`` objects or torch's.
        dtypes: The dtypes. The default is float32 alone.
    """
    entries = checked_entries(optim_info_iterable, "optim_cls", "OptimizerInfo")
    wanted = [torch.float32] if dtypes is None else [*checked_dtypes(dtypes, "`dtypes`")]
    return EntryAxis(
        "@optims",
        "optim_info",
        entries,
        lambda info, device_type: [(info.name, {"dtype": dtype}) for dtype in wanted],
    )
