"""torch's private API for operators: dispatch modes, schemas, autograd, compile and hooks."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def schemas_of(op: Any) -> list[Any]:
    """Return the schema of each overload of a registered operator, or none for other callables.

    ``op`` may be a builtin such as ``torch.add``, an entry of ``torch.ops``, or a ``custom_op``.
    """
    if inspect.isbuiltin(op):
        op = getattr(torch.ops.aten, op.__name__, op)
    op = getattr(op, "_opoverload", op)
    if isinstance(op, torch._ops.OpOverloadPacket):
        return [getattr(op, name)._schema for name in op.overloads()]
    return [op._schema] if isinstance(op, torch._ops.OpOverload) else []


def custom_op_name(op: Any) -> str | None:
    """Return the name of a ``torch.library.custom_op``, which has no ``__name__``."""
    return getattr(op, "_name", None)


def mutated_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Return the arguments of a call that the overload's schema declares as written."""
    return [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(op._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]


class EagerDispatchMode(TorchDispatchMode):
    """A ``TorchDispatchMode`` whose first call does not import the compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def backend_keys(device_type: str) -> Any:
    """Return the keys with which an overload's ``redispatch`` runs a device type's own kernel."""
    key = getattr(torch._C.DispatchKey, torch._C._dispatch_key_for_device(device_type))
    return torch._C.DispatchKeySet(key)


def resolving_lazy_views() -> Any:
    """Return a context in which conjugate, negative and zero views are resolved as usual.

    A dispatch mode turns that off, which breaks the kernels that make such views internally.
    """
    excluded = torch._C._dispatch_tls_local_exclude_set() - _lazy_view_keys()
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)


@functools.cache
def _lazy_view_keys() -> Any:
    key = torch._C.DispatchKey
    return torch._C.DispatchKeySet(key.Conjugate).add(key.Negative).add(key.ZeroTensor)


def is_undifferentiable_node(node: Any) -> bool:
    """Return whether autograd put this node in a graph for a function that has no derivative."""
    name = node.name()
    is_error = name in ("torch::autograd::Error", "torch::autograd::NotImplemented")
    return is_error or "WarnNotImplemented" in name


def is_function_node(node: Any) -> bool:
    """Return whether a node of a graph is the context of an ``autograd.Function``."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def tensors_saved_by_function(node: Any) -> list[torch.Tensor]:
    return [x for x in (*node.saved_tensors, *vars(node).values()) if torch.is_tensor(x)]


def lookup_compile_backend(name: str) -> Any:
    """Return the ``torch.compile`` backend of this name, as a function of a graph and inputs."""
    return torch._dynamo.lookup_backend(name)


# Every comparison calls these two. If one is missing, it reports that nothing is active.
dispatch_mode_depth: Callable[[], int] = getattr(torch._C, "_len_torch_dispatch_stack", int)
in_func_transform: Callable[[], bool] = getattr(torch._C, "_are_functorch_transforms_active", bool)


@contextlib.contextmanager
def modes_and_transforms_suspended() -> Iterator[None]:
    """Run a block outside the active dispatch modes and ``torch.func`` transforms."""
    with contextlib.ExitStack() as stack:
        if dispatch_mode_depth():
            stack.enter_context(torch.utils._python_dispatch._disable_current_modes())
        if in_func_transform():
            from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

            stack.enter_context(temporarily_clear_interpreter_stack())
        yield


def exclude_from_compile(function: Callable[..., Any]) -> None:
    """Do what ``torch.compiler.disable`` does, without importing the compiler or adding a call."""
    vars(function)["_torchdynamo_disable"] = True
    with contextlib.suppress(AttributeError, TypeError):  # Only torch.compile needs these names.
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def disable_compile(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return ``torch.compiler.disable(function)``, unless that would import the compiler."""
    return torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function


def is_in_backward_pass() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


COMPILED_ATTRIBUTE = "_orig_mod"
WRAPPER_ATTRIBUTES = (COMPILED_ATTRIBUTE, "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
"""Where the wrappers of ``torch.compile``, activation checkpointing and FSDP keep their module."""


def tensor_dicts_of(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the dicts in which a module keeps its own parameters and buffers."""
    return module._parameters, module._buffers
