"""The pytest plugin.

pytest loads this module in every run, so it imports neither torch nor any part that needs it until
a test file has done so, or an option asks for devtest.
"""

import functools
import sys
import types
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, Any

import pytest

from devtest.pytest_plugin import options

if TYPE_CHECKING:
    from devtest.pytest_plugin.collection import Collection

_COLLECTION = "devtest-collection"
_OLDEST_PYTEST = (8, 2)
_IS_SUPPORTED = getattr(pytest, "version_tuple", ()) >= _OLDEST_PYTEST


def pytest_addoption(parser: "pytest.Parser") -> None:
    options.declare(parser)


# This and the next wrapper have the older form, which no version of pluggy refuses to load.
@pytest.hookimpl(hookwrapper=True, trylast=True)
def pytest_load_initial_conftests(
    early_config: "pytest.Config", parser: "pytest.Parser", args: list[str]
) -> Generator[None, Any, None]:
    if _IS_SUPPORTED:
        options.switch_devices_on(early_config, args)
    if (yield).excinfo is None:
        options.lend_short_flags(early_config, parser, args)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: "pytest.Config") -> None:
    if flags := options.flags_given(config):
        if not _IS_SUPPORTED:
            raise pytest.UsageError(f"{flags[0]} needs pytest 8.2 or later.")
        options.apply(config)
        _collection(config)


def pytest_sessionstart(session: "pytest.Session") -> None:
    plugins = session.config.pluginmanager
    if _IS_SUPPORTED and (distributor := plugins.get_plugin("dsession")):
        from devtest.pytest_plugin.xdist import Controller

        plugins.register(Controller(session, distributor), "devtest-controller")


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
        report.result = _collection(collector.config).adopt(collector, report.result)


def _collect_module(collector: Any) -> Iterable[Any]:
    """Import a module, and account for its tests before pytest lists them."""
    __tracebackhide__ = True
    cleanups = len(getattr(sys.modules.get("unittest.case"), "_module_cleanups", ()))
    config = collector.config
    if _uses_devtest(collector.obj) or config.pluginmanager.has_plugin(options.DRIVER):
        _collection(config).verdicts.prepare(collector, cleanups)
    return pytest.Module.collect(collector)


def _uses_devtest(module: object) -> bool:
    """Say whether a module has devtest, a name from it, or a class that derives from one."""
    for value in getattr(module, "__dict__", {}).values():
        kind = type(value)
        if kind is types.ModuleType:
            homes = [value.__name__]
        elif kind is types.FunctionType:
            homes = [value.__module__, "devtest" if "devtest_marks" in vars(value) else ""]
        else:
            homes = [
                base.__module__ for base in (value if issubclass(kind, type) else kind).__mro__
            ]
        if any(str(home).partition(".")[0] == "devtest" for home in homes):
            return True
    return False


def _collection(config: "pytest.Config") -> "Collection":
    """Return the working part of the plugin, which is registered when first needed."""
    from devtest.pytest_plugin.collection import Collection

    if not config.pluginmanager.has_plugin(_COLLECTION):
        config.pluginmanager.register(Collection(config), _COLLECTION)
    return config.pluginmanager.get_plugin(_COLLECTION)  # type: ignore[return-value]
