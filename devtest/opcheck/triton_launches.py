"""Watching an operator's Triton launches, and choosing the configurations of autotuned kernels.

An autotuner's choice depends on timings and on earlier calls. During a search the choice is made
here instead, so that a verdict depends on neither. This works on a real GPU and in the interpreter.
"""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

from devtest.sim.triton.autotune import StaticAssertFailure

# The autotuner passes over a configuration that raises one of these.
_UNUSABLE = ("OutOfResources", "CompileTimeAssertionFailure", "PTXASError")


@dataclasses.dataclass
class TritonLaunches:
    """What the operator has launched, and which configuration its next launches get."""

    count: int = 0
    configurations: int = 1
    """The most configurations that any kernel has had to choose from."""
    chosen: list[str] = dataclasses.field(default_factory=list)
    """The configurations that were used in the last ``choosing`` block."""
    _choice: int | None = 0
    _is_intercepting: bool = False
    _patches: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        """End the block with Triton as it was before ``intercept``."""
        with self._patches:
            yield

    def intercept(self) -> None:
        """See every ``kernel[grid](...)`` from now on. An operator may import Triton late."""
        if self._is_intercepting or not (jit := sys.modules.get("triton.runtime.jit")):
            return
        original, self._is_intercepting = jit.KernelInterface.__getitem__, True

        def bind_grid(kernel: Any, grid: Any) -> Any:
            return functools.partial(self._launch, kernel, original(kernel, grid))

        self._patches.enter_context(
            mock.patch.object(jit.KernelInterface, "__getitem__", bind_grid)
        )

    @contextlib.contextmanager
    def choosing(self, choice: int | None) -> Iterator[None]:
        """Use each kernel's configuration of this index. None has it tuned, as on a first call."""
        self._choice, self.chosen = choice, []
        try:
            yield
        finally:
            self._choice = 0

    def _launch(self, kernel: Any, launch: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.count += 1
        if (tuner := _autotuner_of(kernel)) is None:
            return launch(*args, **kwargs)
        cache = {} if self._choice is None else _ChosenConfiguration(tuner, kwargs, self._choice)
        with mock.patch.multiple(tuner, cache=cache, cache_results=False):
            while True:
                try:
                    return launch(*args, **kwargs)
                except Exception as error:
                    if not (cache and _is_unusable(error) and cache.take_next()):  # type: ignore[attr-defined]
                        raise
                finally:
                    self._record(cache)

    def _record(self, cache: dict[Any, Any]) -> None:
        if isinstance(cache, _ChosenConfiguration) and cache:
            self.configurations = max(self.configurations, cache.count)
            if self._choice and (text := str(cache.configuration)) not in self.chosen:
                self.chosen.append(text)


class _ChosenConfiguration(dict[Any, Any]):
    """An autotuner's cache that has the same answer for every key. It is false until it is read."""

    def __init__(self, tuner: Any, kwargs: dict[str, Any], choice: int) -> None:
        self._tuner, self._kwargs, self._choice = tuner, kwargs, choice
        self.count = self._skipped = 0

    def __contains__(self, key: object) -> bool:
        return True

    def __bool__(self) -> bool:
        return self.count > 0

    def __getitem__(self, key: object) -> Any:
        # A pruning function may read what a heuristic has added, which is in the caller's frame.
        kwargs = sys._getframe(1).f_locals.get("kwargs", self._kwargs)
        candidates = list(self._tuner.prune_configs(kwargs))
        self.count = len(candidates)
        self.configuration = candidates[(self._choice + self._skipped) % self.count]
        return self.configuration

    def take_next(self) -> bool:
        self._skipped += 1
        return self._skipped < self.count


def _autotuner_of(kernel: Any) -> Any:
    """Return the autotuner among a kernel's decorators, if it has a choice to make."""
    autotuner = sys.modules["triton.runtime.autotuner"].Autotuner
    while not isinstance(kernel, autotuner):
        if not hasattr(kernel := getattr(kernel, "fn", None), "run"):
            return None
    return kernel if len(kernel.configs) > 1 else None


def _is_unusable(error: Exception) -> bool:
    return type(error).__name__ in _UNUSABLE or isinstance(error.__cause__, StaticAssertFailure)
