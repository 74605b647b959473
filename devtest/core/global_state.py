"""Context managers that can also decorate a test, or a class for each of its tests."""

import contextlib
import functools
import gc
import operator
import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np
import torch
from torch import _C

from devtest._base import settings
from devtest.compare import host
from devtest.core.marks import Function, decorator_factory, each_test
from devtest.devices.registry import active_types

T = TypeVar("T")
P = ParamSpec("P")


class ScopeDecorator:
    """Enters a new ``manager()`` for each ``with`` block, and each call of what it decorates."""

    def __init__(self, manager: Callable[[], AbstractContextManager[object]]) -> None:
        self._manager = manager
        self._entered: list[AbstractContextManager[object]] = []

    def __enter__(self) -> None:
        manager = self._manager()
        manager.__enter__()
        self._entered.append(manager)

    def __exit__(self, *exception: Any) -> None:
        self._entered.pop().__exit__(*exception)

    def __call__(self, target: T) -> T:
        return each_test(self._wrap)(target)

    def _wrap(self, function: Function) -> Function:
        @functools.wraps(function)
        def scoped(*args: Any, **kwargs: Any) -> Any:
            with self._manager():
                return function(*args, **kwargs)

        return scoped


def scope_decorator(generator: Callable[P, Iterator[None]]) -> Callable[P, ScopeDecorator]:
    """Like ``contextlib.contextmanager``, whose result would turn a class into a function."""
    manager = contextlib.contextmanager(generator)

    @functools.wraps(generator)
    def make(*args: P.args, **kwargs: P.kwargs) -> ScopeDecorator:
        return ScopeDecorator(lambda: manager(*args, **kwargs))

    return decorator_factory(make)


@contextlib.contextmanager
def override_setting(
    read: Callable[[], T], write: Callable[[T], object], value: T
) -> Iterator[None]:
    """Give a setting ``value`` for the length of a block."""
    before = read()
    try:
        write(value)
        yield
    finally:
        write(before)


@contextlib.contextmanager
def with_note(note: str) -> Iterator[None]:
    """Add ``note`` to whatever the block raises, to tell the runs of one test apart."""
    try:
        yield
    except Exception as error:
        error.add_note(note)
        raise


@scope_decorator
def set_warn_always_context(new_val: bool) -> Iterator[None]:
    """Say whether torch repeats, inside the block, the warnings that it gives once per process."""
    with override_setting(torch.is_warn_always_enabled, torch.set_warn_always, new_val):
        yield


class DeterministicGuard:
    """Turns deterministic algorithms on or off inside a ``with`` block. It may be nested."""

    def __init__(
        self,
        deterministic: bool,
        *,
        warn_only: bool = False,
        fill_uninitialized_memory: bool = True,
    ) -> None:
        self._wanted = (deterministic, warn_only, fill_uninitialized_memory)
        self._outer: list[tuple[bool, bool, bool]] = []

    def __enter__(self) -> None:
        self._outer.append(_determinism())
        _set_determinism(*self._wanted)

    def __exit__(self, *exception: object) -> None:
        _set_determinism(*self._outer.pop())


def _determinism() -> tuple[bool, bool, bool]:
    return (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch._C._get_deterministic_fill_uninitialized_memory(),
    )


def _set_determinism(deterministic: bool, warn_only: bool, fill: bool) -> None:
    torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
    torch._C._set_deterministic_fill_uninitialized_memory(fill)


def set_rng_seed(seed: int | None = None) -> None:
    """Seed torch, NumPy and ``random``, by default with the seed of the run."""
    if seed is None:
        seed = settings.run_config().seed
    # torch.manual_seed formats a stack trace for each back end that is absent, and takes 100 us.
    torch.default_generator.manual_seed(seed)
    for device_type in active_types():
        device_type.seed(seed)
    np.random.seed(seed % settings.SEED_LIMIT)
    random.seed(seed)


# Each has a _get_ and a _set_ function in torch._C.
_C_SETTINGS = (
    *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "nnpack_enabled", "qengine"),
    *("mkldnn_enabled", "mkldnn_deterministic", "deterministic_fill_uninitialized_memory"),
    *("warnAlways", "torch_function_state", "float32_matmul_precision", "cudnn_allow_tf32"),
)

_inference_guards: set[torch.inference_mode] = set()
"""They are kept alive, since one that is destroyed brings back the state from before it."""


class _Setting(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


def _set_directory(path: str) -> None:
    with contextlib.suppress(OSError):  # The test may have removed the one that it started in.
        os.chdir(path)


def _set_inference_mode(enabled: bool) -> None:
    """Enter a guard that is never left, since torch has no setter for this mode."""
    guard = torch.inference_mode(enabled)
    guard.__enter__()
    # This finds the test's own guard too, which could otherwise be destroyed during a later test.
    _inference_guards.update(x for x in gc.get_objects() if type(x) is torch.inference_mode)


def _set_deterministic(mode: bool) -> None:
    warn_only = _C._get_deterministic_algorithms_warn_only()
    # The public function also tells inductor, at the price of importing it.
    if "torch._inductor.config" in sys.modules:
        torch.use_deterministic_algorithms(mode, warn_only=warn_only)
    else:
        _C._set_deterministic_algorithms(mode, warn_only=warn_only)


def _set_warn_only(warn_only: bool) -> None:
    _C._set_deterministic_algorithms(_C._get_deterministic_algorithms(), warn_only=warn_only)


def _set_default_device(context: Any) -> None:
    torch.set_default_device(context and context.device)


def _set_cublas(setter: Callable[..., object]) -> Callable[[Any], object]:
    return lambda value: setter(*value) if isinstance(value, tuple) else setter(value)


def _find(path: str, *arguments: str) -> Any:
    """Return what torch has at ``path``, with ``arguments`` bound, or None if it has nothing."""
    try:
        found = operator.attrgetter(path)(torch)
    except AttributeError:
        return None
    return functools.partial(found, *arguments) if arguments else found


def _named(getter: str, setter: str, *arguments: str) -> _Setting:
    return _Setting(_find(getter, *arguments), _find(setter, *arguments))


def _settings() -> list[_Setting]:
    """List the settings in the order of their restoration: a general one before a specific one.

    They go through torch's C functions, since each getter runs twice for every test. Those are
    private, so a setting is left out if this release of torch lacks one of its two.
    """
    futures = torch.__future__
    settings = [
        _Setting(os.getcwd, _set_directory),
        _Setting(torch.is_inference_mode_enabled, _set_inference_mode),
        _Setting(torch.get_default_dtype, torch.set_default_dtype),
        _Setting(torch.is_grad_enabled, torch.set_grad_enabled),
        _named("_C._is_fwd_grad_enabled", "_C._set_fwd_grad_enabled"),
        _Setting(torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
        _Setting(torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
        _Setting(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        _Setting(torch.get_num_threads, torch.set_num_threads),
        _Setting(_find("_C._get_deterministic_algorithms"), _set_deterministic),
        _Setting(_find("_C._get_deterministic_algorithms_warn_only"), _set_warn_only),
        _named("_C._is_multithreading_enabled", "_C._set_multithreading_enabled"),
        _named("_C._check_sparse_tensor_invariants", "_C._set_check_sparse_tensor_invariants"),
        _Setting(host.denormals_are_flushed, torch.set_flush_denormal),
        _named("_tensor_str.PRINT_OPTS.__dict__.copy", "_tensor_str.PRINT_OPTS.__dict__.update"),
        _Setting(
            futures.get_swap_module_params_on_conversion,
            futures.set_swap_module_params_on_conversion,
        ),
        _Setting(
            futures.get_overwrite_module_params_on_conversion,
            futures.set_overwrite_module_params_on_conversion,
        ),
    ]
    if per_thread := _find("_GLOBAL_DEVICE_CONTEXT"):
        # getattr with a default takes five times as long when the attribute is absent.
        settings.append(
            _Setting(lambda: per_thread.__dict__.get("device_context"), _set_default_device)
        )
    for name in _C_SETTINGS:
        settings.append(_named(f"_C._get_{name}", f"_C._set_{name}"))
    for dtype in ("fp16", "bf16"):
        name = f"cublas_allow_{dtype}_reduced_precision_reduction"
        if setter := _find(f"_C._set_{name}"):
            settings.append(_Setting(_find(f"_C._get_{name}"), _set_cublas(setter)))
    for kernel in ("flash", "mem_efficient", "math", "cudnn"):
        settings.append(_named(f"_C._get_{kernel}_sdp_enabled", f"_C._set_sdp_use_{kernel}"))
    for device in ("cpu", "cuda", "privateuseone"):
        settings.append(_named("is_autocast_enabled", "set_autocast_enabled", device))
        settings.append(_named("get_autocast_dtype", "set_autocast_dtype", device))
    operations = ("all", "matmul", "conv", "rnn")
    for key in [("generic", "all"), *((b, op) for b in ("cuda", "mkldnn") for op in operations)]:
        settings.append(
            _named("_C._get_fp32_precision_getter", "_C._set_fp32_precision_setter", *key)
        )
    return [setting for setting in settings if None not in setting]


_SETTINGS = _settings()
_GETTERS = [setting.get for setting in _SETTINGS]
_UNREADABLE = object()
# The older TF32 flags refuse to answer once the newer ones are set, and so does os.getcwd in a
# directory that has been deleted.
_REFUSALS = (RuntimeError, OSError)

_function_depth = _find("_C._len_torch_function_stack") or (lambda: 0)
_dispatch_depth = _find("_C._len_torch_dispatch_stack") or (lambda: 0)


def _read(get: Callable[[], Any]) -> Any:
    try:
        return get()
    except _REFUSALS:
        return _UNREADABLE


def _read_all() -> list[Any]:
    try:
        return list(map(operator.call, _GETTERS))
    except _REFUSALS:
        return list(map(_read, _GETTERS))


def _mode_depths() -> tuple[int, int]:
    return _function_depth(), _dispatch_depth()


def _close_dispatch_mode(mode: Any) -> None:
    """Take a mode off the stack, without running whatever its own ``__exit__`` does."""
    if getattr(mode, "old_dispatch_mode_flags", None):  # Entering it also set global flags.
        torch.utils._python_dispatch.TorchDispatchMode.__exit__(mode, None, None, None)
    else:
        _C._pop_torch_dispatch_stack(getattr(mode, "_mode_key", None))


class SavedState:
    """torch's global settings and the working directory at one moment."""

    __slots__ = ("_depths", "_values")

    def __init__(self) -> None:
        self._values = _read_all()
        self._depths = _mode_depths()

    def restore(self) -> list[object]:
        """Put the settings back. Return the torch function modes that had to be closed by force."""
        if _read_all() != self._values:
            for setting, value in zip(_SETTINGS, self._values, strict=True):
                if value is not _UNREADABLE and _read(setting.get) != value:
                    setting.set(value)
        return [] if _mode_depths() == self._depths else self._close_modes()

    def _close_modes(self) -> list[object]:
        function_depth, dispatch_depth = self._depths
        for depth in reversed(range(dispatch_depth, _dispatch_depth())):
            _close_dispatch_mode(_C._get_dispatch_stack_at(depth))
        leaked = [_C._pop_torch_function_stack() for _ in range(function_depth, _function_depth())]
        return leaked[::-1]
