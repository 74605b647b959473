"""The hooks that are registered once a test file has imported devtest, or an option asks for them.

``CollectionHooks`` gives devtest's classes their own nodes, and selects tests by name and option.
``StrictnessHooks`` keeps pytest from passing by accident in any file that uses devtest.
``DeviceTestHooks`` seeds fixtures and handles device faults, once a devtest class is collected.
"""

import contextlib
import functools
import inspect
import sys
import traceback
import unittest
from collections import defaultdict
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import pytest

from devtest._base import introspection, settings
from devtest._base.running_test import sample_totals
from devtest._compat import pytest_api, unittest_api
from devtest.core import background, invoke
from devtest.core.accounting import account_for, is_placeholder
from devtest.core.generation.parameters import order_fingerprints
from devtest.core.generation.variants import Variant
from devtest.core.global_state import set_rng_seed
from devtest.core.marks import Mark, Misuse, class_marks, marks_of, recover_marks
from devtest.core.testcase import TestCase
from devtest.devices import faults, registry
from devtest.errors import UsageError, require_known_ops
from devtest.pytest_plugin import nodes, options, parallel
from devtest.pytest_plugin.nodes import DevtestClass, DevtestItem, NameAlias, NameParts, Node
from devtest.runner import exit_guard
from devtest.runner.worker import main_block
from devtest.runner.worker.collection import TestFilter, parse_dtypes, takes_expectations
from devtest.sim.triton import hooks as triton_hooks

__unittest = __tracebackhide__ = True


class CollectionHooks:
    """The hooks that collect and select tests. They register the other hooks as needed."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._has_devtest_class = self._needs_regrouping = False
        self._requested: defaultdict[Path, list[NameParts]] = defaultdict(list)
        self._filter = TestFilter(
            dtypes=parse_dtypes(options.get(config, "dtype")),
            ops=options.get(config, "op"),
            needs_op=options.get(config, "sample") is not None,
        )
        triton_hooks.extend_interpreter()
        self.strictness = StrictnessHooks(config)
        config.pluginmanager.register(self.strictness, "devtest-strictness")

    def replace_nodes(self, module: pytest.Module, collected: Sequence[Node]) -> list[Node]:
        """Return a module's nodes, with a ``DevtestClass`` for each class that uses devtest."""
        children = [self._replace_node(module, node) for node in collected]
        classes = [node for node in children if isinstance(node, DevtestClass)]
        self._has_devtest_class |= bool(classes)
        if not self._requested:
            for path, parts in pytest_api.command_line_targets(module.session):
                self._requested[path].append(parts)
        if not (classes and any(self._requested[module.path])):
            return children
        aliases = []
        for name, rest in nodes.group_by_first_part(self._requested[module.path]).items():
            if named := [cls for cls in classes if name in cls.class_names]:
                aliases += [NameAlias.from_parent(module, name=name, classes=named, suffixes=rest)]
                self._needs_regrouping |= len(named) > 1
        if any(() in self._requested[path] for path in (module.path, *module.path.parents)):
            return [*children, *aliases]
        return [*(node for node in children if not isinstance(node, DevtestClass)), *aliases]

    def _replace_node(self, module: pytest.Module, node: Node) -> Node:
        # Reading node.obj would search for marks, and so build every generated method.
        cls = getattr(module.obj, node.name) if type(node) is pytest_api.UnitTestCase else None
        if cls is not None and _is_devtest_class(cls):
            return DevtestClass.from_parent(module, name=node.name, case=cls, wanted=self._filter)
        return node

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, obj: object) -> None:
        """Hide the arguments that devtest passes, or pytest would look for such fixtures."""
        if inspect.isfunction(obj) and isinstance(variant := vars(obj).get("variant"), Variant):
            parameters = introspection.signature(obj).parameters.values()
            kept = [each for each in parameters if each.name not in variant.arguments]
            vars(obj)["__signature__"] = inspect.Signature(kept)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        if "devtest.distributed.case" in sys.modules:
            parallel.join_torchrun(config)
        try:
            options.check_short_flags(config)
            devices = registry.parse_required(options.get(config, "device"), "--device")
            if not session.testsfailed:  # A file that failed to import may have the operator.
                require_known_ops(self._filter.ops, self._filter.ops_seen)
            self._select(items, TestFilter(devices=devices))
        except UsageError as error:
            if (output := parallel.worker_output(config)) is None:
                raise pytest.UsageError(str(error)) from None
            output["usage_error"] = str(error)
            items.clear()

    def _select(self, items: list[pytest.Item], device_filter: TestFilter) -> None:
        """Remove duplicates from ``items``, and deselect the tests that the options exclude."""
        config = self._config
        if not config.getoption("keepduplicates"):  # Two names may select the same test.
            keys = (item.nodeid if isinstance(item, DevtestItem) else item for item in items)
            items[:] = dict(zip(keys, items, strict=True)).values()
        if self._needs_regrouping:  # Otherwise `T::a T::b` would set up each device's class twice.
            order = {node: n for n, node in enumerate(dict.fromkeys(i.parent for i in items))}
            items.sort(key=lambda item: order[item.parent])
        deselected_ids = set(config.getoption("deselect") or ())

        def is_selected(item: pytest.Item) -> bool:
            if not isinstance(item, DevtestItem):
                return not self._filter or bool(ignored_marks(item))
            if device_filter and not device_filter.allows(item.case, item.originalname):
                return False
            return not deselected_ids or deselected_ids.isdisjoint(item.source_ids())

        if deselected := [item for item in items if not is_selected(item)]:
            config.hook.pytest_deselected(items=deselected)
            items[:] = filter(is_selected, items)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        config, plugins = self._config, self._config.pluginmanager
        self._requested.clear()
        if not self._has_devtest_class:
            if session.items and (flags := options.flags_given(config)):
                message = f"{flags[0]} has no effect, since none of these tests uses devtest."
                session.warn(pytest.PytestConfigWarning(message))
        elif not plugins.has_plugin("devtest-device-tests"):
            plugins.register(DeviceTestHooks(), "devtest-device-tests")
            is_xdist_worker = parallel.worker_output(config) is not None
            if is_xdist_worker and any(map(nodes.runs_alone, session.items)):
                lock = parallel.SerialTestLock(config, nodes.runs_alone)
                plugins.register(lock, "devtest-serial-lock")


def _is_devtest_class(cls: type) -> bool:
    if takes_expectations(cls) or is_placeholder(cls):
        return True
    members = (each for base in cls.__mro__ for each in introspection.own_members(base).items())
    return any(name.startswith("test") and hasattr(member, "variant") for name, member in members)


class StrictnessHooks:
    """Fails the run for what pytest would miss: lost tests, failures in threads, early exits."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._devtest_files: set[str] = set()
        self._device_types: set[str] = set()
        self._late_errors: list[Exception] = []
        self._numbering: dict[str, str] = {}
        self._samples_before = sample_totals.copy()
        # In a worker of `devtest run`, the supervisor decides the exit status.
        self._is_supervised = config.pluginmanager.has_plugin(options.WORKER_PLUGIN)
        if not self._is_supervised:
            cleanup = contextlib.ExitStack()
            config.add_cleanup(cleanup.close)
            cleanup.enter_context(background.watching())
            self._exit_guard = cleanup.enter_context(contextlib.ExitStack())
            self._exit_guard.enter_context(exit_guard.failing_on_exit(self._stop_capturing))

    def _stop_capturing(self) -> None:
        if capture := self._config.pluginmanager.get_plugin("capturemanager"):
            capture.suspend_global_capture()

    def prepare_module(self, collector: pytest.Module, earlier_cleanups: int) -> None:
        """Look for lost tests in a module that has just been imported, before pytest lists them.

        ``earlier_cleanups`` is the number of module cleanups that existed before the import.
        """
        module = collector.obj
        source = introspection.SourceFile.of(module, caches_bytecode=True)
        if source and str(collector.path) not in self._devtest_files:
            self._devtest_files.add(str(collector.path))
            main_block.run_main_block(module, source)
            account_for(module, source, runner="pytest")
        _schedule_module_cleanups(collector, earlier_cleanups)

    def _uses_devtest(self, item: pytest.Item) -> bool:
        return str(item.path) in self._devtest_files

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        """Record what was collected, before ``-k`` and the other filters remove any of it."""
        if options.get(self._config, "device"):
            self._device_types = {i.device_type for i in items if isinstance(i, DevtestItem)}
        if parallel.worker_output(self._config) is not None:
            self._numbering = case_fingerprints(list(filter(self._uses_devtest, items)))
        self._samples_before = sample_totals.copy()  # Samples drawn on import do not count.
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        background.install_hooks()  # Before 8.4, pytest installs its own for each phase.
        if marks := ignored_marks(item):
            raise invoke.usage_error(item.obj, _explain_ignored(marks))  # type: ignore[attr-defined]

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        """Check what a test returns, and that a unittest class's ``run`` really starts it."""
        background.install_hooks()
        if not (isinstance(item, pytest.Function) and self._uses_devtest(item)):
            yield
        elif isinstance(item.instance, unittest.TestCase):
            if not isinstance(item.instance, TestCase):
                invoke.add_call_checks(item.instance)
            started: list[object] = []
            vars(item).update(startTest=started.append)  # The item is the test's TestResult.
            yield
            if not (started or pytest_api.has_recorded_exception(item)):
                raise invoke.usage_error(item.obj, invoke.NEVER_STARTED)
        else:
            with pytest.MonkeyPatch.context() as patch:
                if not inspect.isasyncgenfunction(item.obj):  # pytest refuses those itself.
                    patch.setattr(item, "obj", invoke.with_result_checks(None, item.obj))
                yield

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        background.install_hooks()
        yield
        if self._uses_devtest(item):
            background.raise_failure()
        else:  # This test does not use devtest, but an earlier test's thread may have failed.
            self._late_errors += filter(self._is_from_devtest_file, background.take_failures())

    def _is_from_devtest_file(self, error: Exception) -> bool:
        frames = traceback.walk_tb(error.__traceback__)
        return any(frame.f_code.co_filename in self._devtest_files for frame, _ in frames)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if isinstance(excinfo.value, pytest.exit.Exception) and excinfo.value.returncode == 0:
            error = RuntimeError("pytest.exit ended the run early, with status 0.")
            self._late_errors.append(error)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        """Decide the exit status before the other hooks, since one may call ``os._exit``."""
        if not self._is_supervised:
            if (output := parallel.worker_output(self._config)) is None:
                parallel.apply_summaries(session, [self._summarize()])
            else:
                output["summary"] = self._summarize()
            if session.exitstatus == pytest.ExitCode.OK:
                self._exit_guard.close()  # A conftest.py may call os._exit(0) to skip a slow exit.
            else:
                exit_guard.keep_failing_status()
        yield

    def _summarize(self) -> parallel.ProcessSummary:
        background.wait_for_threads()
        errors = (*self._late_errors, *background.take_failures())
        tracebacks = ("".join(traceback.format_exception(error)) for error in errors)
        requested_devices = options.get(self._config, "device")
        wants_sample = settings.run_config().sample is not None
        return parallel.ProcessSummary(
            late_failures=[f"After its test ended:\n{text}" for text in tracebacks],
            unused_devices=registry.unused_types(requested_devices, self._device_types),
            numbering=self._numbering,
            sample_counters=list(sample_totals - self._samples_before) if wants_sample else [],
        )


def ignored_marks(item: pytest.Item) -> list[Mark]:
    """Return the devtest marks that have no effect because the test is not in a ``TestCase``."""
    if not isinstance(item, pytest.Function) or issubclass(item.cls or object, unittest.TestCase):
        return []
    function = recover_marks(item.obj, item.originalname, item.cls)
    marks = [mark for mark in marks_of(function) if not mark.works_on_any_function]
    if item.cls and not hasattr(function, "variant"):
        marks += [mark for mark in class_marks(item.cls) if not mark.is_read_by_runners]
    return marks


def _explain_ignored(marks: list[Mark]) -> str:
    if misuses := [mark for mark in marks if isinstance(mark, Misuse)]:
        return misuses[0].complaint
    if any(mark.generates_tests for mark in marks):
        problem = "has a decorator that generates tests, but nothing instantiated it."
    else:
        problem = "has a devtest decorator that has no effect outside a TestCase."
    return (
        f"{problem}\nPut it in a devtest.TestCase, and call "
        "instantiate_device_type_tests(TheClass, globals())."
    )


def case_fingerprints(items: list[pytest.Item]) -> dict[str, str]:
    """Return the ``order_fingerprints`` of the tests that pytest itself has parametrized."""
    cases = {item.nodeid: item.callspec.params for item in items if hasattr(item, "callspec")}
    return order_fingerprints((nodeid.partition("[")[0], cases[nodeid]) for nodeid in sorted(cases))


def _schedule_module_cleanups(collector: pytest.Module, earlier_cleanups: int) -> None:
    """Run the module's ``unittest.addModuleCleanup`` functions at teardown, as pytest does not.

    unittest keeps one list for all modules, so the other modules' entries are set aside meanwhile.
    """
    registered = unittest_api.module_cleanups()
    own, original_setup = registered[earlier_cleanups:], collector.setup
    del registered[earlier_cleanups:]

    def setup() -> None:
        # Finalizers run in reverse order, so these two follow tearDownModule.
        collector.addfinalizer(functools.partial(registered.extend, registered[:]))
        collector.addfinalizer(unittest.doModuleCleanups)
        registered[:], own[:] = own, []
        original_setup()

    vars(collector).update(setup=setup)


class DeviceTestHooks:
    """Seeds fixtures, and stops the run at the test that leaves a device unusable.

    ``TestCase.run`` detects a fault only within the test. This also covers fixtures and the tests
    that do not use devtest.
    """

    _seeded_item: pytest.Item | None = None
    _reported_fault: str | None = None
    _faulting_item: pytest.Item | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, request: pytest.FixtureRequest) -> None:
        """Seed before a test's first function-scoped fixture, so a rerun gets the same data."""
        if isinstance(request.node, DevtestItem) and request.node is not self._seeded_item:
            self._seeded_item = request.node
            # With the test's own seed, a fixture's tensor would equal the test's first one.
            set_rng_seed(settings.run_config().seed + 1)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, pytest.TestReport]:
        report: pytest.TestReport = yield
        is_devtest_item = isinstance(item, DevtestItem)
        if is_devtest_item and call.excinfo and call.excinfo.errisinstance(UsageError):
            _force_failure(report)
        if item is self._faulting_item and call.when == "setup":  # A plugin is retrying it.
            self._reported_fault = None
        # Another kind of test may cause a fault on purpose, and have a fixture that clears it.
        if is_devtest_item or call.when == "teardown":
            self._check_devices(item, report)
        return report

    def _check_devices(self, item: pytest.Item, report: pytest.TestReport) -> None:
        new_fault = faults.detect_fault(_describe_phase(item, report.when))
        if fault := faults.active_fault():
            if fault != self._reported_fault:
                self._faulting_item = item
                if report.longrepr is None or isinstance(report.longrepr, tuple):  # Pass or skip.
                    report.longrepr = f"DeviceFault: {new_fault or fault}"
                elif new_fault or not report.failed:
                    report.sections.append(("Device fault", str(new_fault or fault)))
                vars(report)["devtest_device_fault"] = True  # For a worker of `devtest run`.
                _force_failure(report)
            _stop_session(item, fault)
        self._reported_fault = fault


def _force_failure(report: pytest.TestReport) -> None:
    """Make a report a failure, even if its test has ``pytest.mark.xfail``."""
    report.outcome = "failed"
    vars(report).pop("wasxfail", None)


def _describe_phase(item: pytest.Item, phase: str | None) -> str:
    if not isinstance(item, DevtestItem):
        return item.nodeid
    return f"{item.parent.name}.{item.name}" + ("" if phase == "call" else f", in its {phase},")


def _stop_session(item: pytest.Item, fault: str) -> None:
    """Run no later test in this process. Under xdist, the controller replaces the worker."""
    session, cls = item.session, getattr(item, "cls", None)
    if (output := parallel.worker_output(item.config)) is not None:
        output["device_fault"] = session.shouldstop = fault
    elif not session.shouldfail and getattr(cls, "stops_on_device_fault", True):
        later = len(session.items) - 1 - session.items.index(item)
        session.shouldfail = f"{fault}; later tests not run: {later}" if later else fault
