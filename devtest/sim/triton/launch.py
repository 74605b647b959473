"""One launch of a kernel: its options, its grid, its run under the sanitizer, and its errors."""

import ast
import functools
import operator
import threading
import traceback
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import triton
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.runtime.errors import InterpreterError, OutOfResources
from triton.runtime.interpreter import InterpretedFunction, InterpreterOptions
from triton.runtime.jit import create_function_from_signature

from devtest._base import PACKAGE_FOLDER
from devtest._base.simulation_errors import NeedsRealGpu, SanitizerError
from devtest.sim.triton import autotune, frontend, reports
from devtest.sim.triton.arguments import ArgumentConverter
from devtest.sim.triton.builder import builder
from devtest.sim.triton.device import HostDevice
from devtest.sim.triton.pointers import RegionTable
from devtest.sim.triton.programs import Grid, ProgramScheduler
from devtest.sim.triton.rewriter import definition_line
from devtest.sim.triton.sanitizer import SanitizedRun
from devtest.sim.triton.workload import workload

__tracebackhide__ = True

# From "Technical Specifications per Compute Capability" in CUDA's programming guide.
_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_PROGRAMS_PER_MULTIPROCESSOR = 32
_FIXED_OPTIONS = {
    "supported_fp8_dtypes": InterpreterOptions.supported_fp8_dtypes,
    "enable_fp_fusion": False,
}

_lock = threading.RLock()  # There is one builder.


class InterpretedKernel:
    """Stands in for the compiled kernel that a launch or ``warmup`` returns.

    Nothing has been compiled, so its registers and shared memory are nominal values.
    """

    n_regs, n_spills, n_max_threads = 32, 0, 1024

    def __init__(self, device: HostDevice, kernel: Any, options: Any, types: list[Any]) -> None:
        self._device, self._kernel, self._options, self._types = device, kernel, options, types
        self._jit = frontend.jit_function(kernel)
        self.name: str = self._jit.fn.__name__

    @functools.cached_property
    def metadata(self) -> Any:
        fields = {"name": self.name, "shared": 1024, "target": self._device.target()}
        return types.SimpleNamespace(**vars(self._options), **fields)

    def _init_handles(self) -> None:
        threads = self._options.num_warps * self._device.properties().warp_size
        if threads > self.n_max_threads:
            raise OutOfResources(threads, self.n_max_threads, "threads")

    def __getattr__(self, name: str) -> Any:
        if name in ("asm", "function", "kernel", "run", "module", "packed_metadata"):
            raise NeedsRealGpu.for_kernel(f"The compiled code of {self.name}")
        raise AttributeError(name)

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        def launch_again(*args: Any, stream: Any = None) -> None:
            self.launch(dict(zip(self._jit.arg_names, args, strict=True)), grid)

        return launch_again

    def launch(self, values: dict[str, Any], grid: Any) -> None:
        self._init_handles()
        is_interpreted = isinstance(self._kernel, InterpretedFunction)
        transfer = self._device.begin_launch(self.name, allows_host_pointers=is_interpreted)
        regions = RegionTable(self._device.can_reach)
        with _lock, np.errstate(all="ignore"):
            builder.options, builder.codegen_fns = self._options, _code_generation(self._device)
            arguments = ArgumentConverter(regions, transfer.place).convert_all(values, self._types)
        if sizes := _check_grid(grid):
            workload.require_room(sizes)
            transfer.run(regions, functools.partial(self._execute, arguments, sizes))

    def _execute(self, arguments: dict[str, Any], grid: Grid, regions: RegionTable) -> None:
        function = frontend.resolve(self._jit)
        parameters = self._jit.signature.parameters.values()
        args = [arguments[p.name] for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        args += [x for p in parameters if p.kind is p.VAR_POSITIONAL for x in arguments[p.name]]
        keywords = {p.name: arguments[p.name] for p in parameters if p.kind is p.KEYWORD_ONLY}
        properties = self._device.properties()
        warps = properties.max_threads_per_multi_processor // properties.warp_size
        each = min(warps // self._options.num_warps, _MAX_PROGRAMS_PER_MULTIPROCESSOR)
        run = SanitizedRun(
            functools.partial(function, *args, **keywords),
            functools.partial(
                ProgramScheduler, self.name, grid, each * properties.multi_processor_count
            ),
            regions,
        )
        try:
            with _lock, np.errstate(all="ignore"):
                builder.options = self._options
                workload.total += run.execute()
        except (SanitizerError, NeedsRealGpu) as error:
            raise error.with_traceback(_without_own_frames(error.__traceback__)) from None
        except (MemoryError, Warning):
            raise
        except Exception as error:
            if triton.knobs.compilation.front_end_debugging:
                raise
            raise self._as_tritons_error(error) from error
        except BaseException as interruption:
            interruption.__traceback__ = _without_own_frames(interruption.__traceback__)
            raise

    def _as_tritons_error(self, error: Exception) -> Exception:
        """Return the error that Triton would raise for a mistake in a kernel's code."""
        is_static_assert = isinstance(error, autotune.StaticAssertFailure)
        error.__traceback__ = _without_own_frames(error.__traceback__)
        if isinstance(self._kernel, InterpretedFunction):
            return InterpreterError(repr(error))  # type: ignore[no-any-return]
        kernel, line = self._jit, definition_line(self._jit)
        for frame, number in traceback.walk_tb(error.__traceback__):
            if found := reports.kernel_of(frame.f_code):
                kernel, line = found, number
        node = ast.Pass(lineno=line - definition_line(kernel) + 1, col_offset=0)
        if is_static_assert:
            return CompileTimeAssertionFailure(kernel.src, node, str(error))  # type: ignore[no-any-return]
        return CompilationError(kernel.src, node, repr(error))  # type: ignore[no-any-return]


def launch(
    device: HostDevice, kernel: Any, args: Any, kwargs: dict[str, Any], grid: Any, warmup: bool
) -> InterpretedKernel:
    """Do the work of ``JITFunction.run`` or ``InterpretedFunction.run``."""
    jit = frontend.jit_function(kernel)
    if jit.is_gluon():
        raise NeedsRealGpu.for_kernel(f"The Gluon kernel {jit.fn.__name__}")
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    if "_devtest_binder" not in vars(jit):
        jit._devtest_binder = create_function_from_signature(
            jit.signature, jit.params, _backend(device)
        )
    values, specialization, given = jit._devtest_binder(*args, **kwargs)
    given["debug"] = bool(given.get("debug", jit.debug) or triton.knobs.runtime.debug)
    options = _parse_options(device, given)
    # With TRITON_INTERPRET=1, the options may be meant for another vendor's GPU.
    if kernel is jit and (unknown := given.keys() - vars(options).keys()):
        raise KeyError(f"Keyword argument {unknown.pop()} was specified but unrecognised")
    compiled = InterpretedKernel(device, kernel, options, specialization)
    if not warmup:
        compiled.launch(values, grid(values) if callable(grid) else grid)
    return compiled


@functools.cache
def _backend(device: HostDevice) -> Any:
    return CUDABackend(device.target())


@functools.cache
def _code_generation(device: HostDevice) -> dict[str, Any]:
    on_gpu = _backend(device).get_codegen_implementation(_parse_options(device, {}))
    return {**builder.codegen_fns, "min_dot_size": on_gpu["min_dot_size"]}


_parsed_options: dict[tuple[HostDevice, str], Any] = {}


def _parse_options(device: HostDevice, given: dict[str, Any]) -> Any:
    if (key := (device, repr(given))) not in _parsed_options:
        _parsed_options[key] = _backend(device).parse_options({**given, **_FIXED_OPTIONS})
    return _parsed_options[key]


def _check_grid(grid: Any) -> Grid | None:
    """Return the grid's three sizes, or None if it has no programs."""
    x, y, z = (*map(operator.index, grid), 1, 1)[:3]
    if x * y * z <= 0:
        return None
    for axis, (size, limit) in enumerate(zip((x, y, z), _MAX_GRID, strict=True)):
        if not 0 < size <= limit:
            raise RuntimeError(
                f"Triton Error [CUDA]: invalid argument\nAxis {axis} of the grid {(x, y, z)} must "
                f"have from 1 to {limit} programs."
            )
    return x, y, z


def _without_own_frames(trace: types.TracebackType | None) -> types.TracebackType | None:
    kept = []
    while trace:
        if not trace.tb_frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
            kept.append(trace)
        trace = trace.tb_next
    for each in reversed(kept):
        # A timeout can strike at a loop's jump, which has no line. pytest would crash on that.
        line = each.tb_lineno or each.tb_frame.f_code.co_firstlineno
        trace = types.TracebackType(trace, each.tb_frame, each.tb_lasti, line)
    return trace
