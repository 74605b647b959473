"""The sanitizer's messages, and the line of the user's kernel that each one names."""

import linecache
import sys
import traceback
import types
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from devtest._base.simulation_errors import SanitizerError
from devtest.sim.dispatch import CallSite, format_site
from devtest.sim.triton.pointers import Region
from devtest.sim.triton.programs import Program, ProgramScheduler

LOAD, STORE, ATOMIC, CAS = "load", "store", "atomic", "compare-and-swap"
_VERBS = {
    LOAD: "loads from",
    STORE: "stores to",
    ATOMIC: "does an atomic on",
    CAS: "does an atomic on",
}
_INT32_RANGE = 2**31

_kernels: dict[int, tuple[types.CodeType, Any]] = {}


class Access(NamedTuple):
    stamp: int
    program: Program
    kind: str
    site: CallSite
    region: Region


class Conflict(NamedTuple):
    """Two accesses to the byte at ``offset`` in a storage, and the values if both are stores."""

    first: Access
    second: Access
    offset: int
    values: tuple[Any, ...] = (None, None)


# Where in the kernel


def register_code(codes: Iterable[types.CodeType], kernel: Any) -> None:
    _kernels.update((id(code), (code, kernel)) for code in codes)


def kernel_of(code: types.CodeType) -> Any:
    """Return the ``JITFunction`` that some code was made from, unless it is one of Triton's."""
    return _kernels.get(id(code), (None, None))[1]


def site() -> CallSite:
    """Return the innermost place in the user's kernels that is running."""
    frame = sys._getframe(1)
    while id(frame.f_code) not in _kernels and frame.f_back:
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


def _describe_site(place: CallSite, indent: str) -> str:
    location = format_site(place)
    path, _, line = location.rpartition(":")
    source = linecache.getline(path, int(line)).strip()
    return f"{location}\n{indent}{source}" if source else location


# Findings


def _error(title: str, programs: ProgramScheduler, *lines: str) -> SanitizerError:
    place = _describe_site(site(), "    ")
    heading = f"{title} in the Triton kernel {programs.kernel_name}, at {place}"
    frames = (frame for frame, _ in traceback.walk_stack(None) if id(frame.f_code) in _kernels)
    functions = [frame for frame in frames if frame.f_code.co_name != "<lambda>"]
    callers = [
        f"Called from {_describe_site((f.f_code, f.f_lasti), '    ')}" for f in functions[1:]
    ]
    return SanitizerError("\n".join([heading, *callers, *lines]))


def _describe_pointer(region: Region, offset: int) -> str:
    """Return ``x_ptr + 3``, for an offset in bytes from the start of the region's storage."""
    distance = offset - (region.origin - region.base)
    sign, (elements, rest) = "-" if distance < 0 else "+", divmod(abs(distance), region.item_size)
    return f"{region.name} {sign} " + (f"{abs(distance)} bytes" if rest else str(elements))


def _who(programs: ProgramScheduler) -> str:
    return f"Program {programs.current.ids} of the grid {programs.grid}"


def program_error(programs: ProgramScheduler, problem: str) -> SanitizerError:
    return _error("Failed check", programs, f"{_who(programs)}: {problem}")


def out_of_bounds(
    programs: ProgramScheduler, kind: str, region: Region, offsets: np.ndarray, lanes: int
) -> SanitizerError:
    tensor, offset = region.tensor, int(offsets[0])
    size = (region.end - region.origin) // region.item_size
    layout = f"shape {tuple(tensor.shape)}"
    if not tensor.is_contiguous():
        layout += f" and strides {tensor.stride()}"
    extent = f"its last element is at offset {size - 1}" if size > 0 else "it has no elements"
    if region.is_whole_storage:
        first = (region.start - region.origin) // region.item_size
        extent = f"its storage has the offsets {first} to {size - 1}"
    remedy = "Mask the access, or correct its offsets."
    if region.start <= region.base + offset < region.end - region.item_size:
        extent = "that offset lies between its elements"
        remedy = "Use the tensor's strides in the kernel, or make the tensor contiguous."
    elif offset < -_INT32_RANGE // 4 * region.item_size:
        remedy = "If the offset has overflowed int32, compute it in tl.int64."
    elif 0 <= offset < region.capacity:
        remedy += (
            " It is a view: to reach the rest of its storage, pass the tensor that has it all."
        )
    return _error(
        f"Out-of-bounds {kind}",
        programs,
        f"{_who(programs)} {_VERBS[kind]} {_describe_pointer(region, offset)}.",
        f"{region.name} is a {str(tensor.dtype).removeprefix('torch.')} tensor of {layout}, and "
        f"{extent}.",
        f"Lanes outside the tensor: {offsets.size} of {lanes} active. {remedy}",
    )


def wild_pointer(programs: ProgramScheduler, kind: str, address: int) -> SanitizerError:
    return _error(
        f"Out-of-bounds {kind}",
        programs,
        f"{_who(programs)} {_VERBS[kind]} the address {address:#x}, which is in no live tensor "
        "that the kernel can reach.",
        "If the address came from data_ptr(), keep that tensor alive and on the kernel's device.",
    )


def misaligned(
    programs: ProgramScheduler, kind: str, region: Region, offset: int, width: int
) -> SanitizerError:
    return _error(
        f"Misaligned {kind}",
        programs,
        f"{_who(programs)} {_VERBS[kind]} {_describe_pointer(region, offset)}.",
        f"The address of a {width}-byte element must be a multiple of {width}.",
    )


def repeated_lanes(
    programs: ProgramScheduler, region: Region, offset: int, values: np.ndarray
) -> SanitizerError:
    return _error(
        "Race within a store",
        programs,
        f"{_who(programs)} stores both {values[0]!s} and {values[1]!s} to "
        f"{_describe_pointer(region, offset)}, and a GPU may keep either.",
        "Give each lane its own address, mask all but one, or use an atomic.",
    )


def race(programs: ProgramScheduler, conflicts: Sequence[Conflict]) -> SanitizerError:
    lines = [
        f"Race between programs in the Triton kernel {programs.kernel_name}, on the grid "
        f"{programs.grid}. The result depends on their order."
    ]
    for number, conflict in enumerate(conflicts):
        lines += ["These also conflict:"] if number else []
        for access, value in zip(conflict[:2], conflict.values, strict=True):
            verb = _VERBS[access.kind] if value is None else f"stores {value!s} to"
            pointer = _describe_pointer(access.region, conflict.offset)
            place = _describe_site(access.site, "      ")
            lines.append(f"  Program {access.program.ids} {verb} {pointer}, at {place}")
    lines.append(
        "Programs run in any order. Give each its own addresses, use atomics for every access, or "
        "split the kernel into two launches."
    )
    return SanitizerError("\n".join(lines))


def deadlock(programs: ProgramScheduler) -> SanitizerError:
    cause = "Every program that has not ended is waiting, so memory will never change."
    if programs.unstarted:
        cause = (
            f"All {programs.max_resident:,} programs that the GPU can hold at once are waiting, so "
            f"the other {programs.unstarted:,} will never start. Launch fewer programs."
        )
    return _error("Deadlock", programs, f"{_who(programs)} waits for memory to change.", cause)
