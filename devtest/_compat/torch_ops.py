"""torch's private API for operators: dispatch modes, schemas, autograd, compile and hooks."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch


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


def lookup_compile_backend(name: str) -> Any:
    """Return the ``torch.compile`` backend of this name, as a function of a graph and inputs."""
    return torch._dynamo.lookup_backend(name)


# Every comparison calls these two. If one is missing, it reports that nothing is active.
count_dispatch_modes: Callable[[], int] = getattr(torch._C, "_len_torch_dispatch_stack", int)
in_func_transform: Callable[[], bool] = getattr(torch._C, "_are_functorch_transforms_active", bool)


@contextlib.contextmanager
def modes_and_transforms_suspended() -> Iterator[None]:
    """Run a block outside the active dispatch modes and ``torch.func`` transforms."""
    with contextlib.ExitStack() as stack:
        if count_dispatch_modes():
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
