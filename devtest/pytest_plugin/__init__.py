"""The pytest plugin.

pytest loads this module in every run, including runs that do not use devtest. So it imports torch
and the rest of the plugin only once a test file has imported devtest, or an option asks for it.
The classes in ``hooks.py`` then collect devtest's tests as the nodes in ``nodes.py``.
``simulation.py`` serves ``--simulate``, which needs no test to import devtest.
"""

import functools
import sys
import types
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, Any

import pytest

from devtest._base import settings
from devtest.errors import UsageError
from devtest.pytest_plugin import options

if TYPE_CHECKING:
    from devtest.pytest_plugin.hooks import CollectionHooks

_COLLECTION_PLUGIN = "devtest-collection"
_SIMULATION_PLUGIN = "devtest-simulation"
_OLDEST_PYTEST = (8, 2)
_IS_SUPPORTED = getattr(pytest, "version_tuple", ()) >= _OLDEST_PYTEST


def pytest_addoption(parser: "pytest.Parser") -> None:
    options.add_options(parser)


# This and the next wrapper use `hookwrapper`, because an old pluggy would refuse to load `wrapper`.
@pytest.hookimpl(hookwrapper=True, trylast=True)
def pytest_load_initial_conftests(
    early_config: "pytest.Config", parser: "pytest.Parser", args: list[str]
) -> Generator[None, Any, None]:
    if _IS_SUPPORTED:
        if requested := options.early_simulation(early_config, args):
            from devtest.pytest_plugin import simulation

            simulation.start(early_config, *requested)
        options.enable_requested_devices(early_config, args)
    if (yield).excinfo is None:
        options.add_short_flags(early_config, parser, args)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: "pytest.Config") -> None:
    flags, simulations = options.flags_given(config), options.simulations_given(config)
    if not _IS_SUPPORTED and (flags or simulations):
        raise pytest.UsageError(f"{[*flags, '--simulate'][0]} needs pytest 8.2 or later.")
    if simulations:
        from devtest.pytest_plugin import simulation

        simulation.start(config, simulations[-1], "--simulate")
    if flags:
        try:
            options.apply_options(config)
            _collection_hooks(config)
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None


def _report_simulation(config: "pytest.Config") -> None:
    """Register ``SimulationHooks`` if CUDA is simulated, which a test file may also bring about."""
    plugins = config.pluginmanager
    is_needed = settings.env_text(settings.SIMULATE_KEY) or plugins.has_plugin("dsession")
    if _IS_SUPPORTED and is_needed and not plugins.has_plugin(_SIMULATION_PLUGIN):
        from devtest.pytest_plugin.simulation import SimulationHooks

        plugins.register(SimulationHooks(config), _SIMULATION_PLUGIN)


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: "pytest.Session") -> None:
    plugins = session.config.pluginmanager
    if _IS_SUPPORTED and (dsession := plugins.get_plugin("dsession")):
        from devtest.pytest_plugin.parallel import ControllerHooks

        plugins.register(ControllerHooks(session, dsession), "devtest-controller")
    _report_simulation(session.config)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtestloop(session: "pytest.Session") -> Generator[None, Any, None]:
    _report_simulation(session.config)
    yield
    _report_simulation(session.config)


@pytest.hookimpl(hookwrapper=True, trylast=True)
def pytest_make_collect_report(collector: "pytest.Collector") -> Generator[None, Any, None]:
    is_module = isinstance(collector, pytest.Module)
    if _IS_SUPPORTED and is_module and type(collector).collect is pytest.Module.collect:
        vars(collector).update(collect=functools.partial(_collect_module, collector))
    outcome = yield
    vars(collector).pop("collect", None)
    in_use = _IS_SUPPORTED and "devtest.core.marks" in sys.modules
    if in_use and isinstance(collector, pytest.Module) and outcome.excinfo is None:
        report = outcome.get_result()
        report.result = _collection_hooks(collector.config).replace_nodes(collector, report.result)


def _collect_module(collector: Any) -> Iterable[Any]:
    """Replace ``Module.collect``, to act between importing a module and listing its tests."""
    __tracebackhide__ = True
    cleanups = 0
    if "unittest.case" in sys.modules:
        from devtest._compat.unittest_api import module_cleanups

        cleanups = len(module_cleanups())
    config = collector.config
    if _uses_devtest(collector.obj) or config.pluginmanager.has_plugin(options.WORKER_PLUGIN):
        _collection_hooks(config).strictness.prepare_module(collector, cleanups)
    return pytest.Module.collect(collector)


def _uses_devtest(module: object) -> bool:
    """Return whether a module has imported devtest, a name from it, or a subclass of one."""
    for value in getattr(module, "__dict__", {}).values():
        kind = type(value)
        if kind is types.ModuleType:
            origins = [value.__name__]
        elif kind is types.FunctionType:
            origins = [value.__module__, "devtest" if "devtest_marks" in vars(value) else ""]
        else:
            cls = value if issubclass(kind, type) else kind
            origins = [base.__module__ for base in cls.__mro__]
        if any(str(origin).partition(".")[0] == "devtest" for origin in origins):
            return True
    return False


def _collection_hooks(config: "pytest.Config") -> "CollectionHooks":
    """Return the part of the plugin that imports torch, and register it on first use."""
    from devtest.pytest_plugin.hooks import CollectionHooks

    if not config.pluginmanager.has_plugin(_COLLECTION_PLUGIN):
        config.pluginmanager.register(CollectionHooks(config), _COLLECTION_PLUGIN)
    return config.pluginmanager.get_plugin(_COLLECTION_PLUGIN)  # type: ignore[return-value]
