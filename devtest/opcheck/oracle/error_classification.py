"""Telling an operator that declines an input from one that breaks on it."""

import dis
import re
import traceback

from devtest.opinfo.calls import LIBRARY_MODULES

_ALWAYS_A_CRASH = re.compile(
    r"CUDA error|HIP error|INTERNAL ASSERT|illegal (memory|address|instruction)|misaligned address"
    r"|invalid configuration|launch fail|segmentation|device-side assert|must not also be an input"
    r"|may not alias|inplace operation|invalid gradient|incorrect number of gradients",
    re.IGNORECASE,
)
# How torch reports arithmetic on shapes that has gone wrong inside a kernel's own code.
_A_SLIP = re.compile(
    r"must match the (size|existing)|is invalid for input|cannot reshape|out of (range|bounds)"
    r"|cannot be multiplied|Expected size for first two|broadcast|Sizes of tensors must match"
    r"|exceeds dimension size|same number of dimensions|step must be|division",
    re.IGNORECASE,
)
_A_PRECONDITION = re.compile(
    r"must|expect|support|requir|only|should|need|not allowed|not implemented|not differentiable"
    r"|no autograd formula|differentiate twice",
    re.IGNORECASE,
)
_A_FAULT = re.compile(r"launch|grid|shared memory|overflow|out of bounds|fault", re.IGNORECASE)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(re.search("out of memory|allocate", str(error)))


def is_surely_a_crash(error: BaseException) -> bool:
    """Say whether no input at all, valid or not, should end like this."""
    return isinstance(error, ZeroDivisionError) or bool(_ALWAYS_A_CRASH.search(str(error)))


def is_refusal(error: BaseException) -> bool:
    """Say whether the error comes from a check that someone wrote, rather than from a slip."""
    text = str(error)
    if isinstance(error, NotImplementedError) or is_out_of_memory(error):
        return True
    if is_surely_a_crash(error):
        return False
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if all(frame.f_globals.get("__name__", "").startswith(LIBRARY_MODULES) for frame in frames):
        return True  # A compiled operator, whose errors all come from its checks.
    if _was_raised_by_hand(error):
        return bool(_A_PRECONDITION.search(text)) or not _A_FAULT.search(text)
    return bool(_A_PRECONDITION.search(text)) and not _A_SLIP.search(text)


def declines_gradient(error: BaseException) -> bool:
    """Say whether an error in a backward pass only means that there is none."""
    return is_refusal(error) or ("requires grad" in str(error) and not is_surely_a_crash(error))


def _was_raised_by_hand(error: BaseException) -> bool:
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    return bool(
        trace and trace.tb_frame.f_code.co_code[trace.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    )
