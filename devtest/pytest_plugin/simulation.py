"""Simulated CUDA under pytest: starting it before any ``conftest.py``, and reporting it.

This applies to every project, including those whose tests never import devtest.
"""

import contextlib
import threading
from collections.abc import Generator
from typing import Any

import pytest

from devtest._base import settings, simulation_state
from devtest._base.simulation import parse_simulation, summaries_of
from devtest._base.simulation_errors import NeedsRealGpu
from devtest._compat import pytest_api
from devtest.errors import UsageError
from devtest.pytest_plugin import parallel


def start(config: pytest.Config, text: str, source: str) -> None:
    """Have the simulator start when torch is imported. ``source`` is the flag or the variable."""
    from devtest.runner import startup

    def stop_capturing() -> None:
        if capture := config.pluginmanager.get_plugin("capturemanager"):
            capture.stop_global_capturing()

    def report_error(message: str) -> None:
        # xdist's controller has the same error, and reports it once for all its workers.
        if not settings.env_text("PYTEST_XDIST_WORKER"):
            stop_capturing()
            simulation_state.print_to_stderr(message)

    try:
        simulation = parse_simulation(text, source)
    except UsageError as error:
        stop_capturing()
        simulation_state.exit_with_error(error)
    simulation_state.export(simulation)
    # A plugin that was loaded earlier, as with -p, may have asked torch about CUDA.
    if startup.main_is_pytest() and startup.is_too_late_for(simulation):
        startup.restart(before=stop_capturing)
    simulation_state.enable_with_torch(report_error)


class SimulationHooks:
    """Says in the header, the summary and ``--junitxml`` that CUDA was simulated."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._in_workers: set[str] = set()

    def _summaries(self) -> list[str]:
        own = simulation_state.enabled() or settings.env_text(settings.SIMULATE_KEY)
        return summaries_of([own, *self._in_workers])

    def pytest_report_header(self) -> list[str]:
        return [f"devtest: {summary}" for summary in self._summaries()]

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        """Make sure that the simulator can start. xdist's workers are starting meanwhile."""
        simulation_state.enable_or_exit()
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_pyfunc_call(self) -> Generator[None, object, object]:
        with _skipping_for_threads() if simulation_state.enabled() else contextlib.nullcontext():
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            if simulation_state.enabled():
                from devtest.sim.streams import scheduler

                scheduler.finish_test()

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._in_workers.add((parallel.worker_output(node) or {}).get("simulation", ""))

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        if (output := parallel.worker_output(self._config)) is not None:
            output["simulation"] = simulation_state.enabled()
        for summary in self._summaries():
            pytest_api.add_junit_property(self._config, "simulation", summary)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for summary in self._summaries():
            terminalreporter.write_line(summary, yellow=True)


@contextlib.contextmanager
def _skipping_for_threads() -> Generator[None, None, None]:
    """Raise the ``NeedsRealGpu`` that ends a thread, in place of how the block itself ends."""
    skips: list[NeedsRealGpu] = []
    previous = threading.excepthook

    def hook(arguments: threading.ExceptHookArgs) -> None:
        if isinstance(arguments.exc_value, NeedsRealGpu):
            skips.append(arguments.exc_value)
        else:
            previous(arguments)

    threading.excepthook = hook
    try:
        yield
    except Exception:
        if not skips:
            raise
    finally:
        if threading.excepthook is hook:
            threading.excepthook = previous
    if skips:
        raise skips[0]
