"""``triton.autotune`` without timings.

As on a GPU, the first call for each key runs trial launches between the tuner's hooks, and then the
real launch. So a kernel that needs ``reset_to_zero`` or ``restore_value`` and lacks it is wrong
here too. The first configuration that works is chosen. The others are tried under the sanitizer
until a fixed amount of work is spent.
"""

import functools
from collections.abc import Callable
from typing import Any

from devtest.sim.triton.workload import workload

_TRIAL_WORK = 1000
"""About this many small loads and stores."""
_CHOSEN, _WORKS, _NOT_TRIED = 1.0, 2.0, float("inf")


class _Tuning(dict[str, Any]):
    """The arguments of one call of an autotuned kernel, and the state of its trials."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__(arguments)
        self.work, self.has_choice = 0, False
        self.tried: list[dict[str, Any]] = []


def patch_autotuner(autotuner: Any, is_interpreted: Callable[[Any], bool]) -> None:
    """Change the ``Autotuner`` class. Libraries subclass it, and replace its ``run``."""
    bench, check_disk_cache = autotuner._bench, autotuner.check_disk_cache

    def applies_to(tuner: Any) -> bool:
        kernel = tuner.fn
        while hasattr(kernel.fn, "run"):
            kernel = kernel.fn
        return is_interpreted(kernel)

    @functools.wraps(bench)
    def try_configuration(tuner: Any, *args: Any, config: Any, **meta: Any) -> Any:
        if not applies_to(tuner):
            return bench(tuner, *args, config=config, **meta)
        # The tuner makes a new dict of arguments for each call, and drops it at the end.
        if not isinstance(tuner.nargs, _Tuning):
            tuner.nargs = _Tuning(tuner.nargs)
        tuning = tuner.nargs
        if tuning.has_choice and (tuning.work >= _TRIAL_WORK or config.kwargs in tuning.tried):
            return [_NOT_TRIED] * 3
        tuner.do_bench = functools.partial(_run_once, tuning)
        tuning.tried.append(config.kwargs)
        try:
            return bench(tuner, *args, config=config, **meta)
        except Exception as error:
            if isinstance(error.__cause__, StaticAssertFailure):
                return [_NOT_TRIED] * 3
            error.add_note(f"It happened while the autotuner tried the configuration {config}.")
            raise
        finally:
            del tuner.do_bench

    @functools.wraps(check_disk_cache)
    def skip_disk_cache(tuner: Any, key: Any, configs: Any, benchmark: Any) -> Any:
        """These are not timings, so a real GPU must never find them in Triton's cache."""
        if not applies_to(tuner):
            return check_disk_cache(tuner, key, configs, benchmark)
        benchmark()
        return False

    autotuner._bench, autotuner.check_disk_cache = try_configuration, skip_disk_cache


def _run_once(tuning: _Tuning, launch: Callable[[], object], **options: Any) -> list[float]:
    before = workload.total
    launch()
    tuning.work += workload.total - before
    rank, tuning.has_choice = _WORKS if tuning.has_choice else _CHOSEN, True
    return [rank] * 3


class StaticAssertFailure(AssertionError):
    """A ``tl.static_assert`` failed. The autotuner passes over such a configuration."""
