"""Global state: seeding it, restoring it after a test, and changing it inside a block."""

import contextlib
import functools
import gc
import operator
import os
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch

from devtest._base import settings
from devtest._compat import torch_state
from devtest._compat.torch_ops import dispatch_mode_depth
from devtest._compat.torch_state import GlobalSetting, function_mode_depth
from devtest.compare import host
from devtest.core.marks import Function, decorator_factory, each_test
from devtest.devices.registry import active_types

T = TypeVar("T")
P = ParamSpec("P")


def set_rng_seed(seed: int | None = None) -> None:
    """Seed torch on every device in use, NumPy's global generator, and ``random``.

    Args:
        seed: The seed. By default, that of the run: 1234, or the value of ``--seed``.
    """
    if seed is None:
        seed = settings.run_config().seed
        random.setstate(_state_of_random(seed))  # Every test does this, in half the time of seed().
    else:
        random.seed(seed)
    # torch.manual_seed formats a stack trace for each back end that is absent, and takes 100 us.
    torch.default_generator.manual_seed(seed)
    for device_type in active_types():
        device_type.seed(seed)
    np.random.seed(seed % settings.SEED_LIMIT)


@functools.lru_cache(maxsize=1)
def _state_of_random(seed: int) -> tuple[Any, ...]:
    return random.Random(seed).getstate()


def _set_directory(path: str) -> None:
    with contextlib.suppress(OSError):  # The test may have removed the one that it started in.
        os.chdir(path)


_SETTINGS = [
    GlobalSetting(os.getcwd, _set_directory),
    GlobalSetting(host.denormals_are_flushed, torch.set_flush_denormal),
    *torch_state.global_settings(),
]
_GETTERS = [setting.get for setting in _SETTINGS]


class SavedState:
    """A snapshot of the settings of torch and its devices, its modes and the working directory."""

    def __init__(self) -> None:
        self._values = _read_all()
        self._depths = function_mode_depth(), dispatch_mode_depth()
        self._device_states = [
            (each, state) for each in active_types() if (state := each.save_state()) is not None
        ]

    def restore(self) -> list[object]:
        """Restore the snapshot. Return the torch function modes that were still open."""
        if _read_all() != self._values:
            torch_state.restore_settings(_SETTINGS, self._values)
        for device_type, state in self._device_states:
            with contextlib.suppress(RuntimeError):  # The check for faults reports a broken device.
                device_type.restore_state(state)
        if (function_mode_depth(), dispatch_mode_depth()) == self._depths:
            return []
        torch_state.pop_dispatch_modes(self._depths[1])
        return torch_state.pop_function_modes(self._depths[0])


def _read_all() -> list[Any]:
    try:
        return list(map(operator.call, _GETTERS))
    except torch_state.READ_ERRORS:
        return [setting.read() for setting in _SETTINGS]


class ScopeDecorator:
    """A context manager that can also decorate a function, or a class for each of its tests.

    It enters a new ``manager()`` for each ``with`` block and each call, so it can be reused.
    """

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
    """Like ``contextlib.contextmanager``, but the result can decorate a class too."""
    manager = contextlib.contextmanager(generator)

    @functools.wraps(generator)
    def make(*args: P.args, **kwargs: P.kwargs) -> ScopeDecorator:
        return ScopeDecorator(lambda: manager(*args, **kwargs))

    return decorator_factory(make)


@scope_decorator
def override_setting(
    read: Callable[[], T], write: Callable[[T], object], value: T
) -> Iterator[None]:
    """Set a setting to ``value`` inside the block, and restore it afterwards."""
    before = read()
    try:
        write(value)
        yield
    finally:
        write(before)


@decorator_factory
def set_warn_always_context(new_val: bool) -> ScopeDecorator:
    """Apply ``torch.set_warn_always`` to a ``with`` block, a test or a class.

    Args:
        new_val: Whether torch repeats the warnings that it normally gives once per process.
    """
    return override_setting(torch.is_warn_always_enabled, torch.set_warn_always, new_val)


@decorator_factory
def disable_gc() -> ScopeDecorator:
    """Turn Python's garbage collector off."""
    return override_setting(gc.isenabled, lambda on: gc.enable() if on else gc.disable(), False)


class DeterministicGuard(ScopeDecorator):
    """Turn deterministic algorithms on or off inside a ``with`` block. It may be nested.

    Args:
        deterministic: Whether operators must use deterministic algorithms.
        warn_only: Whether an operator that has none warns, instead of raising.
        fill_uninitialized_memory: Whether ``torch.empty`` and the like then fill their results.
    """

    def __init__(
        self,
        deterministic: bool,
        *,
        warn_only: bool = False,
        fill_uninitialized_memory: bool = True,
    ) -> None:
        wanted = (deterministic, warn_only, fill_uninitialized_memory)
        super().__init__(lambda: override_setting(_get_determinism, _set_determinism, wanted))


def _get_determinism() -> tuple[bool, bool, bool]:
    return (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.utils.deterministic.fill_uninitialized_memory,  # type: ignore[attr-defined]
    )


def _set_determinism(state: tuple[bool, bool, bool]) -> None:
    deterministic, warn_only, fill = state
    torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
    torch.utils.deterministic.fill_uninitialized_memory = fill  # type: ignore[attr-defined]
