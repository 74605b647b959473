"""Telling a refusal, in which an operator rejects an input on purpose, from a crash."""

import re

from devtest._base.simulation_errors import SanitizerError
from devtest._compat import cpython
from devtest.opinfo.calls import location_in_operator

_ALWAYS_A_CRASH = re.compile(
    r"CUDA error|HIP error|INTERNAL ASSERT|illegal (memory|address|instruction)|misaligned address"
    r"|invalid configuration|launch fail|segmentation|device-side assert|must not also be an input"
    r"|may not alias|inplace operation|invalid gradient|incorrect number of gradients",
    re.IGNORECASE,
)
# How torch reports a mistake in the shape arithmetic of a kernel that is written in Python.
_SHAPE_BUG = re.compile(
    r"must match the (size|existing)|is invalid for input|cannot reshape|out of (range|bounds)"
    r"|cannot be multiplied|Expected size for first two|broadcast|Sizes of tensors must match"
    r"|exceeds dimension size|same number of dimensions|step must be|division",
    re.IGNORECASE,
)
_PRECONDITION = re.compile(
    r"must|expect|support|requir|only|should|need|not allowed|not implemented|not differentiable"
    r"|no autograd formula|differentiate twice",
    re.IGNORECASE,
)
_KERNEL_FAULT = re.compile(r"(?i)launch|grid|shared memory|overflow|out of bounds|(?<!de)fault")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, SanitizerError):  # It quotes the kernel's source.
        return False
    return isinstance(error, MemoryError) or bool(re.search("out of memory|allocate", str(error)))


def is_always_a_crash(error: BaseException) -> bool:
    """Return whether no input, valid or not, should cause this error."""
    is_fault = isinstance(error, ZeroDivisionError | SanitizerError)
    return is_fault or bool(_ALWAYS_A_CRASH.search(str(error)))


def is_refusal(error: BaseException) -> bool:
    """Return whether the error comes from a deliberate check of the input, and not from a bug."""
    text = str(error)
    if isinstance(error, NotImplementedError) or is_out_of_memory(error):
        return True
    if is_always_a_crash(error):
        return False
    if location_in_operator(error) is None:
        return True  # The operator is written in C++, where only its input checks raise.
    if cpython.was_raised_explicitly(error):
        return bool(_PRECONDITION.search(text)) or not _KERNEL_FAULT.search(text)
    return bool(_PRECONDITION.search(text)) and not _SHAPE_BUG.search(text)


def means_no_gradient(error: BaseException) -> bool:
    """Return whether an error in a backward pass only means that there is no gradient."""
    return is_refusal(error) or ("requires grad" in str(error) and not is_always_a_crash(error))
