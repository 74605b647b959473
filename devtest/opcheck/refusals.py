"""Telling a refusal, in which an operator rejects an input on purpose, from a crash.

That depends on where and how the error was raised. The only texts that are matched are those of
torch and of the GPU's libraries, never the operator's own.
"""

import re
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch

from devtest._base.call_journal import ProcessCrash
from devtest._base.simulation_errors import SanitizerError
from devtest._compat import cpython
from devtest.opinfo.calls import error_from, location_in_operator
from devtest.sim.triton.autotune import StaticAssertFailure

# An operator passes these on from the library that has failed.
_FAILURE_STATUS = re.compile(r"\b(CU|HIP|ROC)[A-Z]+_STATUS_(?!NOT_SUPPORTED|ALLOC_FAILED)[A-Z_]+")
_FAULT = re.compile(
    r"^(CUDA|HIP) error: |\bCUDA_ERROR_|^Triton Error \[|INTERNAL ASSERT FAILED"
    "|must not also be an input|may not alias|modified by an inplace operation"
    "|returned an invalid gradient|incorrect number of gradients"
)
_NO_DERIVATIVE = re.compile(
    "requires grad|no autograd formula|not differentiable|not implemented|differentiate twice"
    "|support automatic differentiation"
)
_NO_MEMORY = re.compile("DefaultCPUAllocator|bad_alloc|size calculation overflowed|_ALLOC_FAILED")
_LIBRARIES = ("torch", "triton", "numpy", "scipy", "devtest", *sys.stdlib_module_names)


def is_library(module_name: str) -> bool:
    """Return whether a module belongs to Python, or to a library that operators are built on."""
    return module_name.partition(".")[0] in _LIBRARIES


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return not cpython.was_raised_explicitly(error) and bool(_NO_MEMORY.search(str(error)))


def is_always_a_crash(error: BaseException) -> bool:
    """Return whether no input, valid or not, should cause this error."""
    if isinstance(error, SanitizerError | ProcessCrash) or _FAILURE_STATUS.search(str(error)):
        return True
    if _is_own_check(error):
        return False
    return isinstance(error, ZeroDivisionError) or bool(_FAULT.search(str(error)))


def is_refusal(error: BaseException, rerun: Callable[[], object] | None = None) -> bool:
    """Return whether the error comes from a deliberate check of the input, and not from a bug.

    Args:
        error: What the operator raised.
        rerun: Raises it again. That shows whether it came from a compiled extension.
    """
    if is_always_a_crash(error):
        return False
    if isinstance(error, NotImplementedError) or is_out_of_memory(error) or _is_own_check(error):
        return True
    if type(error).__module__.startswith("triton."):
        is_static_assert = type(error).__name__ == "CompileTimeAssertionFailure"
        return is_static_assert or isinstance(error.__cause__, StaticAssertFailure)
    if location_in_operator(error) is None:
        return True  # The operator is written in C++, where only its input checks raise.
    frame = _innermost_frame(error)
    if cpython.was_raised_explicitly(error):  # By `torch._check`, or by a torch function's checks.
        return bool(frame.f_globals.get("__name__", "").partition(".")[0] == "torch")
    if frame.f_globals.get("__name__") == "torch._ops":
        return not str(frame.f_locals.get("self")).startswith("aten.")
    return rerun is not None and _fails_in_extension(rerun)


def means_no_gradient(error: BaseException) -> bool:
    """Return whether an error in a backward pass only means that there is no gradient."""
    if is_always_a_crash(error):
        return False
    return is_refusal(error) or bool(_NO_DERIVATIVE.search(str(error)))


def _innermost_frame(error: BaseException) -> Any:
    return [*traceback.walk_tb(error.__traceback__)][-1][0]


def _is_own_check(error: BaseException) -> bool:
    """Return whether an error comes from a ``raise`` or an ``assert`` in the operator's code."""
    if not cpython.was_raised_explicitly(error):
        return False
    return not is_library(_innermost_frame(error).f_globals.get("__name__", ""))


def _fails_in_extension(rerun: Callable[[], object]) -> bool:
    """Return whether the call's error is raised by a function of a compiled extension."""
    failed: list[tuple[Any, str]] = []

    def record(frame: Any, event: str, function: Any) -> None:
        if event == "c_exception":
            failed.append((frame, function.__module__ or "builtins"))

    if sys.getprofile():
        return False
    sys.setprofile(record)
    try:
        error = error_from(rerun)
    finally:
        sys.setprofile(None)
    innermost = error and _innermost_frame(error)
    return any(frame is innermost and not is_library(module) for frame, module in failed)
