"""Decorators that change a global setting for one test, run it more than once, or label it.

Each ``ScopeDecorator`` works in a ``with`` statement, and as a decorator of a test or a class.
The file has general settings first, then the random number generators, reduced precision,
decorators that repeat a test, and decorators that set attributes on it.
"""

import contextlib
import functools
import gc
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from devtest._base import introspection, settings
from devtest._compat import torch_backends, torch_state
from devtest._compat.torch_ops import modes_and_transforms_suspended
from devtest.core.generation.parameters import parametrize, reparametrize, subtest
from devtest.core.global_state import (
    DeterministicGuard,
    ScopeDecorator,
    override_setting,
    scope_decorator,
)
from devtest.core.marks import Decorator, Function, decorator_factory, each_test
from devtest.devices.registry import type_of
from devtest.errors import with_note

T = TypeVar("T")
Runs = dict[str, ScopeDecorator]
"""The scope of each run of a test, by the note that a failure in it gets."""


@decorator_factory
def set_default_dtype(dtype: torch.dtype) -> ScopeDecorator:
    """Change torch's default floating-point dtype.

    Args:
        dtype: The dtype to use in the block or test.
    """
    return override_setting(torch.get_default_dtype, torch.set_default_dtype, dtype)


@decorator_factory
def set_cwd(path: str | os.PathLike[str]) -> ScopeDecorator:
    """Change the working directory.

    Args:
        path: The directory to work in during the block or test.
    """
    return ScopeDecorator(lambda: contextlib.chdir(path))


@decorator_factory
def CudaSyncGuard(sync_debug_mode: int | str) -> ScopeDecorator:
    """Set what happens when a CUDA operation synchronizes with the host.

    Args:
        sync_debug_mode: ``"default"``, ``"warn"`` or ``"error"``, or 0, 1 or 2 for the same.
    """
    read, write = torch.cuda.get_sync_debug_mode, torch.cuda.set_sync_debug_mode
    return override_setting(read, write, sync_debug_mode)


@decorator_factory
def AlwaysWarnTypedStorageRemoval(always_warn: bool) -> ScopeDecorator:
    """Set how often torch warns that ``TypedStorage`` is deprecated.

    Args:
        always_warn: Whether each use warns, or only the first.
    """
    return override_setting(*torch_state.typed_storage_warning(), always_warn)


@scope_decorator
def _determinism_restored() -> Iterator[None]:
    guard = DeterministicGuard(
        torch.are_deterministic_algorithms_enabled(),
        warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    # cuBLAS is deterministic only with a workspace of fixed size.
    with guard, settings.with_env({"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}):
        yield


@scope_decorator
def _memory_freed_on_jetson() -> Iterator[None]:
    # A fork server may import this module, and the flags must not read the server's environment.
    from devtest.torch_names.host_flags import IS_JETSON

    if IS_JETSON:  # Its CPU and GPU share one small memory.
        gc.collect()
        torch.cuda.empty_cache()
    yield


@scope_decorator
def _linalg_library_restored() -> Iterator[None]:
    preferred = torch.backends.cuda.preferred_linalg_library
    with override_setting(preferred, preferred, preferred()):
        yield


@scope_decorator
def _blas_library_restored() -> Iterator[None]:
    preferred = torch.backends.cuda.preferred_blas_library
    try:
        with override_setting(preferred, preferred, preferred()):
            yield
    finally:
        torch_backends.reset_cublas_workspaces()


def _backend_disabled(name: str) -> ScopeDecorator:
    return ScopeDecorator(lambda: override_setting(*torch_state.backend_enabled(name), False))


gcIfJetson = _memory_freed_on_jetson()
"""On a Jetson, frees unused memory before the test."""
wrapDeterministicFlagAPITest = _determinism_restored()
"""Lets a test turn deterministic algorithms on, cuBLAS included, and restores the flag after."""
suppress_warnings = ScopeDecorator(lambda: warnings.catch_warnings(action="ignore"))
"""Ignores all warnings during the test."""
disablecuDNN = _backend_disabled("cudnn")
"""Turns cuDNN off during the test."""
disableMkldnn = _backend_disabled("mkldnn")
"""Turns oneDNN off during the test."""
setLinalgBackendsToDefaultFinally = _linalg_library_restored()
"""Restores CUDA's preferred library for linear algebra after the test."""
setBlasBackendsToDefaultFinally = _blas_library_restored()
"""Restores CUDA's preferred BLAS library after the test, and resets its workspaces."""


@scope_decorator
def freeze_rng_state() -> Iterator[None]:
    """Restore the random number generators of the CPU and the current accelerator afterwards."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    owners = [torch, torch.get_device_module(accelerator)] if accelerator else [torch]
    # A generator's state must stay a plain tensor, even under a dispatch mode or vmap.
    with modes_and_transforms_suspended():
        states = {owner: owner.get_rng_state() for owner in owners}
    try:
        yield
    finally:
        with modes_and_transforms_suspended():
            for owner, state in states.items():
                owner.set_rng_state(state)


def wrapper_set_seed(op: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call a random operator with a fixed seed, so that equal arguments give equal results.

    The generators are restored afterwards.

    Args:
        op: The function to call. Its result is returned.
        *args: Its positional arguments.
        **kwargs: Its keyword arguments.
    """
    with freeze_rng_state():
        torch.manual_seed(42)
        result = op(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.device.type == "lazy":
            torch_state.run_lazy_graph()  # Its numbers are drawn only when it is computed.
        return result


dtype2prec_DONTUSE = {
    torch.float64: 1e-5,
    torch.float32: 1e-5,
    torch.float16: 1e-2,
    torch.bfloat16: 1e-1,
}


@decorator_factory
def tf32_off() -> ScopeDecorator:
    """Make cuBLAS and cuDNN compute float32 in full precision, and not in TensorFloat-32."""
    return ScopeDecorator(lambda: torch_state.tf32_allowed(False))


@decorator_factory
def tf32_enabled() -> ScopeDecorator:
    """Let cuBLAS and cuDNN use TensorFloat-32, which has ten bits of mantissa, for float32."""
    return ScopeDecorator(lambda: torch_state.tf32_allowed(True))


@scope_decorator
def tf32_on(self: Any, tf32_precision: float = 1e-5) -> Iterator[None]:
    """Let cuBLAS and cuDNN use TensorFloat-32, and loosen the test's comparisons to match.

    Args:
        self: The running test.
        tf32_precision: The test's ``precision`` in the block: an absolute tolerance.
    """
    with tf32_enabled(), _precision_of(self, tf32_precision):
        yield


with_tf32_off = tf32_off()
"""``tf32_off()``, as a decorator that is written without parentheses."""


@decorator_factory
def tf32_on_and_off(tf32_precision: float = 1e-5, *, only_if: object = True) -> Decorator:
    """Run a test twice: with TensorFloat-32 off, and then with it on.

    It runs just once, unchanged, if the GPU, its ``device`` or its ``dtype`` has no TF32.

    Args:
        tf32_precision: The test's ``precision`` while TF32 is on.
        only_if: If false, the test runs just once.
    """

    def runs(self: Any, arguments: dict[str, Any]) -> Runs:
        if not (only_if and _could_use_tf32(arguments)):
            return {}
        return {
            "TF32 was off.": tf32_off(),
            "TF32 was on. With it off, this passed.": tf32_on(self, tf32_precision),
        }

    return _repeated(runs)


def _could_use_tf32(arguments: dict[str, Any]) -> bool:
    return (
        type_of(arguments.get("device", "cuda")) == "cuda"
        and arguments.get("dtype", torch.float32) in (torch.float32, torch.complex64)
        and torch.cuda.is_available()
        and torch.cuda.is_tf32_supported()
    )


@decorator_factory
def reduced_f32_on_and_off(bf32_precision: float = 1e-2, tf32_precision: float = 1e-5) -> Decorator:
    """Run a test with oneDNN computing float32 in full, then in bfloat16, then in TensorFloat-32.

    A format that the processor lacks is left out. If it has neither, or the test's ``device`` and
    ``dtype`` are not the CPU and float32, the test runs just once, unchanged.

    Args:
        bf32_precision: The test's ``precision`` in the run with bfloat16.
        tf32_precision: Its ``precision`` in the run with TF32.
    """

    def runs(self: Any, arguments: dict[str, Any]) -> Runs:
        device, dtype = arguments.get("device", "cpu"), arguments.get("dtype", torch.float32)
        formats = torch_backends.onednn_reduced_formats()
        if not formats or (type_of(device), dtype) != ("cpu", torch.float32):
            return {}
        loosened = {"bf16": bf32_precision, "tf32": tf32_precision}
        return {
            f"oneDNN's fp32_precision was {name!r}.": _onednn_in(name, self, loosened.get(name))
            for name in ("ieee", *formats)
        }

    return _repeated(runs)


@scope_decorator
def _onednn_in(format_name: str, test: Any, precision: float | None) -> Iterator[None]:
    loosened = contextlib.nullcontext() if precision is None else _precision_of(test, precision)
    with torch_backends.onednn_precision(format_name), loosened:
        yield


def _precision_of(test: Any, precision: float) -> ScopeDecorator:
    read = functools.partial(getattr, test, "precision", 0)
    return override_setting(read, functools.partial(setattr, test, "precision"), precision)


def _repeated(runs_for: Callable[[Any, dict[str, Any]], Runs]) -> Decorator:
    """Run a test in each scope that ``runs_for(test case, arguments)`` gives, or else just once."""

    def decorate(test: Function) -> Function:
        @functools.wraps(test)
        def run_each(self: Any, *args: Any, **kwargs: Any) -> Any:
            names = introspection.signature(test).parameters
            positional = dict(zip(names, (self, *args), strict=False))
            if not (runs := runs_for(self, positional | kwargs)):
                return test(self, *args, **kwargs)
            for note, scope in runs.items():
                with scope, with_note(note):
                    result = test(self, *args, **kwargs)
            return result

        return run_each

    return each_test(decorate)


ADDRESS_IN_USE = "Address already in use"
CONNECT_TIMEOUT = "connect() timed out."

_MAX_ATTEMPTS = 10
_BACKOFF_SECONDS = 0.1


def retry_on_connect_failures(
    func: Any = None, connect_errors: str | Sequence[str] = ADDRESS_IN_USE
) -> Any:
    """Try a test up to ten times while it fails to connect, as when its port has been taken.

    Args:
        func: The test or class to decorate. Without it, a decorator is returned.
        connect_errors: A ``RuntimeError`` whose message contains one of these is retried. Case is
            ignored, since torch's stores and the system spell the same error differently.
    """
    texts = [connect_errors] if isinstance(connect_errors, str) else connect_errors

    def decorate(test: Function) -> Function:
        @functools.wraps(test)
        def retrying(*args: Any, **kwargs: Any) -> Any:
            for attempt in range(_MAX_ATTEMPTS):
                time.sleep(_BACKOFF_SECONDS * attempt)
                try:
                    return test(*args, **kwargs)
                except RuntimeError as error:
                    if not any(text.casefold() in str(error).casefold() for text in texts):
                        raise
                    last_error = error
            message = f"Failing after {_MAX_ATTEMPTS} retries with error: {last_error}"
            raise RuntimeError(message) from last_error

        return retrying

    return each_test(decorate) if func is None else each_test(decorate)(func)


@each_test
def coalescedonoff(target: Function) -> Function:
    """Run a test of sparse tensors with ``coalesced=True``, and then with ``coalesced=False``.

    Args:
        target: The test or class to decorate. The test takes a ``coalesced`` argument.
    """

    @functools.wraps(target)
    def run_twice(*args: Any, **kwargs: Any) -> Any:
        for coalesced in (True, False):
            with with_note(f"With coalesced={coalesced}."):
                result = target(*args, coalesced=coalesced, **kwargs)
        return result

    signature = introspection.signature(target)
    others = [value for name, value in signature.parameters.items() if name != "coalesced"]
    vars(run_twice)["__signature__"] = signature.replace(parameters=others)
    return run_twice


@decorator_factory
def swap(swap_values: Iterable[bool]) -> Decorator:
    """Generate a test for each value of ``set_swap_module_params_on_conversion``.

    As with ``@parametrize``, the class must be instantiated. The test gets no argument.

    Args:
        swap_values: The settings. They end the names, as in ``test_to_swap_True``.
    """
    read = torch.__future__.get_swap_module_params_on_conversion
    write = torch.__future__.set_swap_module_params_on_conversion
    entries = [subtest(on, decorators=[override_setting(read, write, on)]) for on in swap_values]
    return reparametrize(parametrize("swap", entries), lambda name, arguments: [(name, {})])


@scope_decorator
def _strict_dynamo() -> Iterator[None]:
    torch_state.reset_dynamo()
    try:
        with torch_state.dynamo_errors_raised():
            yield
    finally:
        torch_state.reset_dynamo()


# Of the attributes below, devtest reads only that of the leak check. The others are there for base
# classes and plugins that were written for torch's framework.


def markDynamoStrictTest(cls_or_func: Any = None, nopython: bool = False) -> Any:
    """Mark a class or a test as one in which dynamo's errors must not be suppressed.

    A class gets the attribute ``dynamo_strict``. A test runs with dynamo reset before and after it,
    and with its errors raised.

    Args:
        cls_or_func: The class or test to decorate. Without it, a decorator is returned.
        nopython: The value of a class's ``dynamo_strict_nopython`` attribute.
    """
    if cls_or_func is None:
        return lambda target: markDynamoStrictTest(target, nopython)
    if not isinstance(cls_or_func, type):
        return _strict_dynamo()(cls_or_func)
    return _set_attributes(dynamo_strict=True, dynamo_strict_nopython=nopython)(cls_or_func)


def unMarkDynamoStrictTest(cls: Any = None) -> Any:
    """Set ``dynamo_strict`` to False on a class or a test.

    Args:
        cls: The class or test to decorate. Without it, a decorator is returned.
    """
    return unMarkDynamoStrictTest if cls is None else _set_attributes(dynamo_strict=False)(cls)


@decorator_factory
def skipCUDAMemoryLeakCheckIf(condition: object) -> Decorator:
    """Exempt a test or a class from ``PYTORCH_TEST_CUDA_MEM_LEAK_CHECK``. It skips no test.

    Args:
        condition: Whether it is exempt.
    """
    return _set_attributes(_do_cuda_memory_leak_check=False) if condition else _set_attributes()


@decorator_factory
def skipCUDANonDefaultStreamIf(condition: object) -> Decorator:
    """Mark a test as needing the default CUDA stream, on which devtest runs every test anyway.

    Args:
        condition: Whether to set the attribute that torch's framework reads.
    """
    return _set_attributes(_do_cuda_non_default_stream=False) if condition else _set_attributes()


def _set_attributes(**attributes: bool) -> Decorator:
    def decorate(target: Any) -> Any:
        for name, value in attributes.items():
            setattr(target, name, value)
        return target

    return decorate
