"""Taking over Triton's launches. This waits for Triton to be imported, and never imports it."""

import functools
import sys
import warnings
from typing import Any

from devtest._base.import_hooks import after_import
from devtest.errors import UsageError, UsageWarning

_OLDEST_TRITON = (3, 6)

_simulates_cuda = False


@functools.cache
def extend_interpreter() -> None:
    """Run the kernels that are defined with ``TRITON_INTERPRET=1`` under the sanitizer."""
    after_import("triton.runtime.interpreter", _patch_interpreter)
    after_import("triton.runtime.autotuner", _patch_autotuner)


def simulate_cuda() -> None:
    """Also run the kernels that Triton would compile, on simulated CUDA."""
    global _simulates_cuda
    _simulates_cuda = True
    _device.cache_clear()
    extend_interpreter()
    after_import("triton.runtime.jit", lambda module: setattr(module.JITFunction, "run", _run))
    after_import("triton.runtime.driver", _replace_driver)


@functools.cache
def _device() -> Any:
    if _simulates_cuda:
        from devtest.sim.triton.cuda_device import SimulatedGpu

        return SimulatedGpu()
    from devtest.sim.triton.device import HostDevice

    return HostDevice()


def _version_problem() -> str:
    version = sys.modules["triton"].__version__
    if tuple(map(int, version.split(".")[:2])) >= _OLDEST_TRITON:
        return ""
    return "devtest needs Triton {}.{} or later, and this is {}.".format(*_OLDEST_TRITON, version)


def _run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if problem := _version_problem():
        raise UsageError(problem)
    from devtest.sim.triton.launch import launch

    return launch(_device(), kernel, args, kwargs, grid, warmup)


def _call(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A method such as ``x.max()`` calls its function itself, which would patch the language."""
    from devtest.sim.triton.frontend import resolve

    return resolve(kernel)(*args, **kwargs)


def _make_driver() -> Any:
    from devtest.sim.triton.driver import TritonDriver

    return TritonDriver(_device())


def _replace_driver(module: Any) -> None:
    module.driver._default = module.driver._active = _make_driver()


def _patch_interpreter(module: Any) -> None:
    if problem := _version_problem():
        warnings.warn(f"{problem} Its kernels are not checked.", UsageWarning, stacklevel=1)
        return
    module.InterpretedFunction.run, module.InterpretedFunction.__call__ = _run, _call
    drivers: Any = sys.modules["triton.runtime.driver"]
    find_driver = drivers._create_driver

    def find_driver_or_stand_in() -> Any:
        has_gpu = any(each.driver.is_active() for each in drivers.backends.values())
        return find_driver() if has_gpu else _make_driver()

    drivers._create_driver = find_driver_or_stand_in


def _patch_autotuner(module: Any) -> None:
    from devtest.sim.triton.autotune import patch_autotuner

    if not _version_problem():
        patch_autotuner(module.Autotuner, lambda kernel: type(kernel).run is _run)
