"""The simulator as ``cuda``: the driver behind ``torch.cuda``, on a build with or without CUDA.

Most of ``torch.cuda`` stays torch's own. This replaces the C functions that it calls, and the
classes that derive from C classes.
"""

import collections
import functools
import itertools
import logging
import os
import sys
import types
from typing import Any

import torch
from torch import _C

from devtest._base.simulation import Simulation
from devtest.errors import UsageError
from devtest.sim import backend, compiler, dispatch, generators, graphs, memory, streams
from devtest.sim.dispatch import Selection, simulator
from devtest.sim.native import UNAVAILABLE, CudaRuntime
from devtest.sim.properties import DeviceProperties, properties_of
from devtest.sim.status import needing_a_gpu, status
from devtest.sim.streams import scheduler
from devtest.sim.triton import hooks as triton_hooks

_DLPACK_CUDA = 2
_ALLOCATOR_BLOCK_SIZE = 512
_CUDA_VERSION = "12.8"
_MAX_ENGINE_EVENTS = 4096


def install(hardware: Simulation) -> None:
    """Make ``torch.cuda`` the simulator, or raise ``UsageError`` if torch does not allow it."""
    try:
        runtime = CudaRuntime()
        backend.install_engine(backend.Engine())
        runtime.install(_engine_events.record, _engine_events.block)
    except UNAVAILABLE as error:
        raise UsageError(f"this build of torch lacks what it needs ({error!r}).") from error
    if torch.accelerator.current_accelerator() != torch.device("cuda"):
        raise UsageError("this build of torch did not accept CUDA as its accelerator.")
    simulator.name, simulator.title = "cuda", "CUDA"
    simulator.dispatch_key, simulator.dlpack_type = "CUDA", _DLPACK_CUDA
    simulator.hardware, simulator.current = hardware, GuardSelection()
    simulator.count, simulator.block_size = hardware.gpus, _ALLOCATOR_BLOCK_SIZE
    for each in memory.usage:
        each.limit = hardware.memory
    backend.install()
    _install_driver()
    _install_classes()
    _accept_library_preferences()
    _profile_on_the_host()
    compiler.install()
    triton_hooks.simulate_cuda()


class GuardSelection(Selection):
    """The current device and streams, kept in torch's C++ guard so that autograd can set them."""

    device = staticmethod(_C._accelerator_getDeviceIndex)
    set_device = staticmethod(_C._accelerator_setDeviceIndex)  # type: ignore[assignment]
    _get_stream = staticmethod(_C._accelerator_getStream)
    _set_stream = staticmethod(_C._accelerator_setStream)

    def stream_id(self, index: int) -> int:
        return self._get_stream(index).stream_id

    def set_stream(self, stream: _C.Stream) -> None:
        self.set_device(stream.device_index)
        self._set_stream(stream)


class _EngineEvents:
    """The events with which C++ code, such as autograd's engine, orders streams."""

    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        # torch does not say when it is done with one, so only the latest are kept.
        self._events: collections.OrderedDict[int, streams.Event] = collections.OrderedDict()

    def record(self, index: int, stream_id: int) -> int:
        number, event = next(self._numbers), streams.Event()
        event.record_on(scheduler.timeline(index, stream_id))
        self._events[number] = event
        if len(self._events) > _MAX_ENGINE_EVENTS:
            self._events.popitem(last=False)
        return number

    def block(self, number: int | None, index: int, stream_id: int) -> None:
        timeline = scheduler.timeline(index, stream_id)
        if number and number in self._events:
            self._events[number].block(timeline)
        elif number:
            scheduler.join_all(timeline)


_engine_events = _EngineEvents()


# The devices


class _Driver:
    """As CUDA's driver does, this reads ``CUDA_VISIBLE_DEVICES`` until it is initialized."""

    visible: list[int] | None = None

    def gpus(self) -> list[int]:
        if self.visible is not None:
            return self.visible
        every = range(simulator.hardware.gpus)
        # -1 hides the real GPUs, beside which the simulator cannot start. So it hides only those.
        if os.environ.get("CUDA_VISIBLE_DEVICES", "").strip() == "-1":
            return list(every)
        return list(itertools.takewhile(every.__contains__, torch.cuda._parse_visible_devices()))  # type: ignore[arg-type]

    def initialize(self) -> None:
        if not self.gpus():
            raise RuntimeError("No CUDA GPUs are available")
        self.visible, status.was_used = self.gpus(), True
        simulator.count = len(self.visible)
        torch.cuda.default_generators = tuple(generators.default_generators[: simulator.count])  # type: ignore[assignment]

    def properties(self, index: int) -> DeviceProperties:
        return properties_of(simulator.hardware, self.gpus()[index])


def _install_driver() -> None:
    driver, usage_of, hardware = _Driver(), memory.usage_of, simulator.hardware

    def stream_fields(stream: _C.Stream) -> tuple[int, int, int]:
        return stream.stream_id, stream.device_index, stream.device_type

    def set_fraction(fraction: float, index: int) -> None:
        usage_of(index).limit = fraction * hardware.memory

    functions: dict[str, Any] = {
        "init": driver.initialize,
        "isInBadFork": lambda: status.is_in_bad_fork,
        "getDeviceCount": lambda: len(driver.gpus()),
        "getDevice": simulator.current.device,
        "setDevice": backend.set_device,
        "exchangeDevice": backend.exchange_device,
        "maybeExchangeDevice": backend.exchange_device,
        "hasPrimaryContext": lambda index: driver.visible is not None,
        "canDeviceAccessPeer": lambda first, second: first != second,
        "getArchFlags": lambda: "sm_{}{}".format(*hardware.capability),
        "getCompiledVersion": lambda: 12080,
        "getCurrentStream": lambda index: stream_fields(streams.current_stream(index)),
        "getDefaultStream": lambda index: stream_fields(streams.default_stream(index)),
        "getCurrentRawStream": lambda index: streams.current_stream(index).cuda_stream,
        "setStream": lambda **fields: streams.set_stream(streams.Stream(**fields)),
        "isCurrentStreamCapturing": graphs.is_current_stream_capturing,
        "synchronize": scheduler.synchronize_device,
        "get_sync_debug_mode": lambda: scheduler.sync_debug_mode,
        "set_sync_debug_mode": functools.partial(setattr, scheduler, "sync_debug_mode"),
        "memoryStats": lambda index: usage_of(index).statistics(),
        "resetPeakMemoryStats": lambda index: usage_of(index).reset_peak(),
        "resetAccumulatedMemoryStats": lambda index: usage_of(index).reset_totals(),
        "getMemoryFraction": lambda index: usage_of(index).limit / hardware.memory,
        "setMemoryFraction": set_fraction,
        "getAllocatorBackend": lambda: "native",
        "hostMemoryStats": dict,
        "get_cudnn_benchmark_limit": int,
    }
    without_effect = (
        *(
            "emptyCache",
            "ipc_collect",
            "sleep",
            "clearCublasWorkspaces",
            "resetPeakHostMemoryStats",
        ),
        *("resetAccumulatedHostMemoryStats", "set_cudnn_benchmark_limit"),
    )
    functions |= dict.fromkeys(without_effect, _do_nothing)
    for name in (
        *("getCurrentBlasHandle", "getCurrentSolverHandle", "getStreamFromExternal"),
        *("memorySnapshot", "record_memory_history", "record_memory_history_legacy"),
        *("cudaCachingAllocator_raw_alloc", "jiterator_compile_and_launch_kernel"),
        *("checkPoolLiveAllocations", "beginAllocateCurrentThreadToPool"),
    ):
        functions[name] = needing_a_gpu(f"torch._C._cuda_{name}")
    for name, function in functions.items():
        _add_c_function(f"_cuda_{name}", function)
    _add_c_function("_host_emptyCache", _do_nothing)
    _add_c_function("_get_accelerator", lambda check=None: torch.device("cuda"))
    vars(_C).update(_has_cuda=True, _has_cudnn=False)
    # torch's own would warn that there is no cuDNN, or try to load it.
    cudnn: Any = torch.backends.cudnn.m  # type: ignore[attr-defined]
    cudnn.is_acceptable, cudnn._init = lambda tensor: False, lambda: False
    vars(torch.cuda).update(
        _cudart=_Runtime(),
        _is_in_bad_fork=functions["isInBadFork"],
        _exchange_device=_C._cuda_exchangeDevice,
        _maybe_exchange_device=_C._cuda_maybeExchangeDevice,
        _get_device_properties=driver.properties,
        _CudaDeviceProperties=DeviceProperties,
        _device_count_nvml=lambda: -1,
    )
    if torch.version.cuda is None:
        _pretend_to_be_a_cuda_build()
    for marker in (torch.cuda.nvtx, torch.cuda.profiler):
        vars(marker).update(_nvtx=_Markers())


def _add_c_function(name: str, function: dispatch.Function) -> None:
    """Put a function in ``torch._C``. Dynamo keeps rules by object, so each needs its own."""

    @dispatch.uncompiled
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.__module__, call.__name__, call.__qualname__ = "torch._C", name, name
    setattr(_C, name, call)


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _Runtime:
    """``torch.cuda.cudart()``."""

    cudaMemGetInfo = staticmethod(memory.free_and_total)
    cudaProfilerStart = cudaProfilerStop = staticmethod(int)
    cudaError = types.SimpleNamespace(success=0)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("cuda"):
            raise AttributeError(name)
        return needing_a_gpu(name)


class _Markers:
    """NVTX, whose ranges only a profiler on a real GPU would see."""

    def __getattr__(self, name: str) -> Any:
        return lambda *args: 0


def _install_classes() -> None:
    """Replace the classes wherever torch has imported them, and the functions that they need."""
    replacements = {
        "Stream": streams.Stream,
        "Event": streams.Event,
        "CUDAGraph": graphs.Graph,
        "_graph_pool_handle": graphs.graph_pool_handle,
        "_cuda_isCurrentStreamCapturing": graphs.is_current_stream_capturing,
    }
    for module in (torch.cuda, torch.cuda.streams, torch.cuda.graphs):
        vars(module).update({k: v for k, v in replacements.items() if k in vars(module)})
    for name in ("ExternalStream", "MemPool"):
        getattr(torch.cuda, name).__new__ = needing_a_gpu(f"torch.cuda.{name}")
    if interfaces := sys.modules.get("torch._dynamo.device_interface"):
        cuda = interfaces.CudaInterface
        cuda.Stream, cuda.Event = streams.Stream, streams.Event


def _accept_library_preferences() -> None:
    """Remember a preferred BLAS or LAPACK library. torch would refuse those that it cannot load."""
    for kind in ("blas", "linalg"):
        getter, setter = (f"_{verb}_{kind}_preferred_backend" for verb in ("get", "set"))
        choice = types.SimpleNamespace(value=getattr(_C, getter)())
        _add_c_function(getter, functools.partial(getattr, choice, "value"))
        _add_c_function(setter, functools.partial(setattr, choice, "value"))


def _profile_on_the_host() -> None:
    """Make the profiler record only the CPU. For CUDA, it would call the driver."""
    profile: Any = torch.autograd.profiler.profile
    initialize = profile.__init__

    @functools.wraps(initialize)
    def without_cuda(self: Any, *args: Any, **options: Any) -> None:
        if options.pop("use_cuda", False) or options.get("use_device") == "cuda":
            options.update(use_device=None, use_cpu=True)
        initialize(self, *args, **options)

    profile.__init__ = without_cuda
    nvtx: Any = torch.autograd.profiler.emit_nvtx
    nvtx.__enter__ = nvtx.__exit__ = _do_nothing


# What only a CPU build of torch lacks


def _pretend_to_be_a_cuda_build() -> None:
    torch.version.cuda = _CUDA_VERSION  # Libraries read it to tell CUDA from ROCm.
    _install_tensor_types()
    # Inductor imports these, and this logger would ask for Triton in every run.
    vars(_C).update(_cuda_CUDAAllocator_AllocatorState=type("AllocatorState", (), {}))
    _add_c_function("_set_cached_tensors_enabled", _do_nothing)
    logging.getLogger("torch.utils.flop_counter").addFilter(
        lambda record: not record.getMessage().startswith("triton not found")
    )


class _TensorType(type):
    """A type such as ``torch.cuda.FloatTensor``. A CPU build of torch refuses to call its own."""

    original: Any

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return torch.empty(0, dtype=cls.dtype, device="cuda").new(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.original)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.original, name)


def _install_tensor_types() -> None:
    for name, value in list(vars(torch.cuda).items()):
        if type(value) is type(torch.FloatTensor):
            # Tensor.type reads the full name.
            setattr(torch.cuda, name, _TensorType(f"torch.cuda.{name}", (), {"original": value}))
    set_on_host = _C._set_default_tensor_type

    def set_default_tensor_type(kind: Any) -> None:
        torch.set_default_device("cuda" if kind.is_cuda else None)
        set_on_host(getattr(torch, kind.__name__.rpartition(".")[2]))

    vars(_C).update(_set_default_tensor_type=set_default_tensor_type)
