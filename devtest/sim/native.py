"""Changes to C++ objects of torch, for which it has no Python interface.

They assume the Itanium C++ ABI, which Linux has. The positions of virtual functions are read from
the headers that are installed with torch, the positions of fields are found by search, and each
change is checked by its effect. ``sim`` needs none of this to start: without it, sim has no pinned
factories, and the CPU's operators accept its generators.
"""

import contextlib
import ctypes
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import _C

from devtest.errors import UsageError

_TORCH_FOLDER = Path(torch.__file__).parent
_WORD = ctypes.sizeof(ctypes.c_void_p)
_TABLE_HEADER_WORDS, _TABLE_WORDS = 2, 96
_SEARCHED_BYTES = 88
_CUDA = _C._autograd.DeviceType.CUDA.value
_HOOKS_HEADER = "ATen/detail/AcceleratorHooksInterface.h"
_GUARD_HEADER = "c10/core/impl/DeviceGuardImplInterface.h"
_CPU_DEVICE_BYTES = b"\x00\xff"  # The type 0 and the index -1.

UNAVAILABLE = (OSError, AttributeError, LookupError, ValueError)
"""What the functions here raise if torch lacks a library, a symbol, a header or a function."""


@functools.cache
def _library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(_TORCH_FOLDER / "lib" / f"lib{name}.so"))


def _result_of(library: str, symbol: str) -> int:
    """Call a C++ function that takes nothing and returns an address."""
    return int(ctypes.CFUNCTYPE(ctypes.c_void_p)((symbol, _library(library)))())


def _word_at(address: int) -> ctypes.c_void_p:
    return ctypes.c_void_p.from_address(address)


def _immortal(value: Any) -> Any:
    """Never free a value, since torch uses it after the interpreter has ended."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def _callback(function: Callable[..., Any], result: Any, *parameters: Any) -> int:
    pointer = _immortal(ctypes.CFUNCTYPE(result, *parameters)(function))
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0


class VirtualTable:
    """A copy of a C++ class's table of virtual functions, indexed by their names.

    Args:
        address: The address of the first function's entry.
        header: The header that declares the root class.
    """

    def __init__(self, address: int, header: str) -> None:
        source = re.sub(r"(?s)/\*.*?\*/|//[^\n]*", "", _read_header(header))
        self._names: list[str] = []
        for name in re.findall(r"\bvirtual\b[^(;]*?(~?\w+)\(", source):
            self._names += [name, name] if name.startswith("~") else [name]
        table_type, start = ctypes.c_void_p * _TABLE_WORDS, address - _TABLE_HEADER_WORDS * _WORD
        self._table = _immortal(table_type.from_buffer_copy(table_type.from_address(start)))

    def __getitem__(self, name: str) -> int:
        return int(self._table[_TABLE_HEADER_WORDS + self._names.index(name)])

    def __setitem__(self, name: str, function: int) -> None:
        self._table[_TABLE_HEADER_WORDS + self._names.index(name)] = function

    def __contains__(self, name: str) -> bool:
        return name in self._names

    @property
    def address(self) -> int:
        return ctypes.addressof(self._table) + _TABLE_HEADER_WORDS * _WORD


def _read_header(name: str) -> str:
    return (_TORCH_FOLDER / "include" / name).read_text("utf-8")


class CudaRuntime:
    """The C++ device guard and hooks through which torch, and autograd above all, sees CUDA.

    Creating this finds all that it needs, and changes nothing.
    """

    def __init__(self) -> None:
        name = "_ZN3c104impl26device_guard_impl_registryE"
        self._guards = (ctypes.c_void_p * (_CUDA + 1)).in_dll(_library("c10"), name)
        self._hooks = _result_of("torch_cpu", "_ZN2at6detail12getCUDAHooksEv")
        # The base class is what a CPU build has. It never calls the driver.
        base = ctypes.c_void_p.in_dll(_library("torch_cpu"), "_ZTVN2at18CUDAHooksInterfaceE")
        start = ctypes.addressof(base) + _TABLE_HEADER_WORDS * _WORD
        self._hooks_table = VirtualTable(start, _HOOKS_HEADER)
        self._return_false = self._hooks_table["isAvailable"]
        self._return_zero = self._hooks_table["deviceCount"]
        self._empty_guard = VirtualTable(start, _GUARD_HEADER)
        self._empty_guard["deviceCount"] = self._return_zero

    def install(self, record: Callable[[int, int], int], block: Callable[..., None]) -> None:
        """Make CUDA the accelerator, with a current device and streams for each thread.

        Args:
            record: Records an event for C++ code, given a device's index and a stream's id. It
                returns a number for the event.
            block: Makes a stream wait, given such a number, a device's index and a stream's id.
        """
        guard = self._install_guard()
        return_true, do_nothing = guard["queryEvent"], guard["block"]

        def on_record(this: int, event: int, stream: int, *flags: int) -> None:
            _word_at(event).value = record(*_stream_at(stream))

        def on_block(this: int, event: int | None, stream: int) -> None:
            block(event, *_stream_at(stream))

        # The others are native functions, since torch may call them while an exception is pending.
        pointer = ctypes.c_void_p
        guard["record"] = _callback(on_record, None, pointer, pointer, pointer)
        guard["block"] = _callback(on_block, None, pointer, pointer, pointer)
        for name in ("getDefaultStream", "getStreamFromGlobalPool", "getNewStream"):
            guard[name] = guard["getStream"]
        for name in ("synchronizeStream", "synchronizeEvent", "synchronizeDevice"):
            guard[name] = do_nothing
        guard["queryStream"] = return_true
        if "isStreamCapturing" in guard:
            guard["isStreamCapturing"] = self._return_false
        _word_at(self._guards[_CUDA]).value = guard.address

        hooks = self._hooks_table
        hooks["isBuilt"] = hooks["hasPrimaryContext"] = return_true
        hooks["init"] = do_nothing
        hooks["getPinnedMemoryAllocator"] = _pinned_allocator_getter()
        _word_at(self._hooks).value = hooks.address
        with contextlib.suppress(*UNAVAILABLE):
            _time_ddp_on_the_host()

    def _install_guard(self) -> VirtualTable:
        """Install torch's own fake guard. torch does that if the current one counts no device."""
        stand_in = _immortal(ctypes.c_void_p(self._empty_guard.address))
        previous, self._guards[_CUDA] = self._guards[_CUDA], ctypes.addressof(stand_in)
        _C._ensureCUDADeviceGuardSet()
        if self._guards[_CUDA] == ctypes.addressof(stand_in):
            self._guards[_CUDA] = previous
            raise UsageError("torch did not install its fake device guard")
        # torch's object may belong to this thread. It has no fields, so make one that lasts.
        table = VirtualTable(_word_at(self._guards[_CUDA]).value or 0, _GUARD_HEADER)
        self._guards[_CUDA] = ctypes.addressof(_immortal(ctypes.c_void_p(table.address)))
        return table


def _time_ddp_on_the_host() -> None:
    """Give DistributedDataParallel the CPU's timer. A CUDA build's own timer calls the driver."""
    # The registry starts with a std::unordered_map. A node is a link, a key and a std::function.
    registry = _result_of("torch_cpu", "_ZN4c10d13TimerRegistryEv")
    node, creators = _word_at(registry + 2 * _WORD).value, {}
    while node:
        creators[ctypes.c_int8.from_address(node + _WORD).value] = node + 2 * _WORD
        node = _word_at(node).value
    ctypes.memmove(creators[_CUDA], creators[0], 4 * _WORD)


def _stream_at(address: int) -> tuple[int, int]:
    """Return the device index and the id of a ``c10::Stream``."""
    index = ctypes.c_int8.from_address(address + 1).value
    return index, ctypes.c_int64.from_address(address + _WORD).value


# Pinned memory. It comes from a second instance of the CPU's allocator, which a storage points to.


def _cpu_allocator() -> int:
    return _result_of("c10", "_ZN3c1022GetDefaultCPUAllocatorEv")


@functools.cache
def _allocator_offset() -> int:
    storage = torch.UntypedStorage(1, device="cpu")
    words = (ctypes.c_void_p * (_SEARCHED_BYTES // _WORD)).from_address(storage._cdata)
    return list(words).index(_cpu_allocator()) * _WORD


_pinned_allocator = ctypes.c_void_p()


def _pinned_allocator_getter() -> int:
    _allocator_offset()
    _immortal(_pinned_allocator).value = _word_at(_cpu_allocator()).value
    return _callback(lambda: ctypes.addressof(_pinned_allocator), ctypes.c_void_p)


def allow_pinning_for_sim() -> None:
    """Give the hooks of the PrivateUse1 back end an allocator of pinned memory, if possible."""
    with contextlib.suppress(*UNAVAILABLE):
        hooks = _result_of("torch_cpu", "_ZN2at6detail19getPrivateUse1HooksEv")
        table = VirtualTable(_word_at(hooks).value or 0, _HOOKS_HEADER)
        table["getPinnedMemoryAllocator"] = _pinned_allocator_getter()
        _word_at(hooks).value = table.address


def is_from_pinned_allocator(storage: torch.UntypedStorage) -> bool:
    if not _pinned_allocator.value:
        return False
    allocator = _word_at(storage._cdata + _allocator_offset()).value
    return allocator == ctypes.addressof(_pinned_allocator)


def relabel_generator(generator: _C.Generator, device_type: int, index: int) -> None:
    """Change the device that C++ code sees for a new CPU generator, if the field can be found."""
    address = generator._cdata  # type: ignore[attr-defined]
    for offset in range(2 * _WORD, _SEARCHED_BYTES, _WORD):
        if ctypes.string_at(address + offset, 2) == _CPU_DEVICE_BYTES:
            ctypes.memmove(address + offset, bytes((device_type, index)), 2)
            if _C.Generator.device.__get__(generator).type != "cpu":
                return
            ctypes.memmove(address + offset, _CPU_DEVICE_BYTES, 2)
