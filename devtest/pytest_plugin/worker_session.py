"""pytest's session in a worker of ``devtest run``: its start, its collection and its end.

It is built on this plugin's items, so the runner reaches it only by the name in ``Loader.PYTEST``.
"""

import contextlib
import io
import os
import sys
import traceback
import unittest
from collections import defaultdict
from collections.abc import Generator, Iterator
from os import _exit  # Bound here, since a worker replaces it.
from pathlib import Path
from typing import Any, NoReturn

import pytest

from devtest._base import events, settings
from devtest._base.fileio import display_path, is_build_output
from devtest._base.introspection import is_project_file
from devtest._base.settings import RunConfig
from devtest._compat import pytest_api
from devtest.devices import fork_safety
from devtest.errors import BadOption, UsageError
from devtest.pytest_plugin import options
from devtest.pytest_plugin.worker_backend import PytestBackend, error_in, skip_reason
from devtest.runner import coverage_data, protocol
from devtest.runner.protocol import Phase
from devtest.runner.worker import template
from devtest.runner.worker.loading import has_own_load_tests, report_no_tests
from devtest.runner.worker.main import WorkerSession
from devtest.runner.worker.main_block import replacing_run_tests, take_replacement

# The worker captures output itself. These come first, so that the user's own can override them.
_FLAGS = ("-s", "--color=no", "--tb=short")
_WITHOUT_XDIST: dict[str, object] = {"numprocesses": 0, "dist": "no", "tx": [], "distload": False}
_DEFAULT_NORECURSEDIRS = sorted("*.egg .* _darcs build CVS dist node_modules venv {arch}".split())  # noqa: SIM905
_IGNORES_LOAD_TESTS = (
    "pytest runs this file, and ignores its load_tests. Run it with --runner unittest."
)


def load_with_pytest(worker: WorkerSession) -> None:
    """Have pytest collect, and run the tests that the supervisor hands out."""
    plugin = WorkerPlugin(worker)
    # At the end, so that it hides no module that pytest would find.
    sys.path.append(os.getcwd())
    arguments = [*_FLAGS, *_pytest_options(worker.spec.config), *plugin.selection.paths]
    sys.argv = ["pytest", *arguments]
    with plugin.starting, plugin.collecting, replacing_run_tests(_refuse_run_tests):
        status = pytest.main(arguments, [plugin])
    worker.journal.dump_stacks_on_death()
    if plugin.error:
        raise plugin.error
    if status == pytest.ExitCode.USAGE_ERROR and worker.phase is Phase.IMPORTING:
        raise BadOption(f"pytest cannot start:\n{worker.journal.take_output().strip()}")
    plugin.check_status(status)


def _pytest_options(config: RunConfig) -> Iterator[str]:
    for option in settings.OPTIONS:
        if option.pytest_flag and (value := getattr(config, option.field)):
            if not option.metavar:
                yield option.pytest_flag
            else:
                for each in value if isinstance(value, tuple) else [value]:
                    yield from (option.pytest_flag, each)
    yield from config.pytest_arguments


def _refuse_run_tests() -> None:
    raise UsageError('pytest runs this file. Call run_tests under `if __name__ == "__main__":`.')


class WorkerPlugin:
    """Replaces pytest's run loop and console with those of the worker."""

    def __init__(self, worker: WorkerSession) -> None:
        assert worker.spec.selection is not None
        self.__name__ = options.WORKER_PLUGIN  # pluggy registers it under this name.
        self._worker, self.selection = worker, worker.spec.selection
        self.error: BaseException | None = None
        self.starting, self.collecting = contextlib.ExitStack(), contextlib.ExitStack()
        self._console = io.StringIO()
        """What pytest's console writes to, since it is stdout while pytest starts."""
        self.starting.enter_context(contextlib.redirect_stdout(self._console))
        self.collecting.enter_context(fork_safety.pausing_garbage_collection())
        self._wants_forks = False
        if worker.spec.config.jobs > 1:
            self._prepare_to_fork()
        self._recorder = template.ImportRecorder()
        self._start_folder, self._max_failures = os.getcwd(), 0
        self._files: dict[str, pytest.File] = {}
        self._files_with_items: set[object] = set()
        self._findings: list[events.SessionError | protocol.ModuleSkipped] = []
        """What the collection has found. It is held back, since a crash makes it start again."""
        self._explains_status = self._reports_coverage = self._skips_build_output = False

    # Starting

    def _prepare_to_fork(self) -> None:
        if self._speaks_for_the_run and not self._wants_forks:
            self._wants_forks = True
            self._find_obstacle = self.collecting.enter_context(fork_safety.keeping_forkable())

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(
        self, early_config: pytest.Config
    ) -> Generator[None, Any, Any]:
        """pytest-cov reads its options here. Only the first worker's copy of it may report."""
        parsed = vars(early_config.known_args_namespace)
        parsed.update(_WITHOUT_XDIST)
        if not self._speaks_for_the_run:
            parsed.update(cov_source=[])
        elif parsed.get("cov_source"):
            self._prepare_to_fork()
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        """Override the options for xdist, and for a report that would lack the other workers."""
        if getattr(config.option, "xmlpath", None) and self._speaks_for_the_run:
            self._worker.journal.emit(events.Notice("--junitxml is not written. Use --junit."))
        if config.option.collectonly:
            raise BadOption("--collect-only is not passed on to pytest. Use `devtest list`.")
        # The supervisor counts the failures of all workers.
        self._max_failures = config.option.maxfail or 0
        vars(config.option).update(_WITHOUT_XDIST, xmlpath=None, maxfail=0)
        return (yield)

    def pytest_sessionstart(self) -> None:
        self.starting.close()
        self._worker.journal.dump_stacks_on_death()

    @property
    def _speaks_for_the_run(self) -> bool:
        return self.selection.is_first and not self.selection.lists_files

    # Collecting

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        """By default pytest skips every ``dist`` folder, even one with distributed tests."""
        if sorted(patterns := session.config.getini("norecursedirs")) == _DEFAULT_NORECURSEDIRS:
            patterns[:] = [pattern for pattern in patterns if pattern not in ("build", "dist")]
            self._skips_build_output = True

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        folder, name = str(collection_path.parent), collection_path.name
        may_be_output = self._skips_build_output and name in ("build", "dist")
        return (may_be_output and is_build_output(folder, name, os.listdir(folder))) or None

    def _path_of(self, node: pytest.Item | pytest.Collector) -> str:
        return display_path(str(node.path), self._start_folder)

    @pytest.hookimpl(tryfirst=True, specname="pytest_make_collect_report")
    def pytest_leave_out_file(self, collector: pytest.Collector) -> pytest.CollectReport | None:
        if not isinstance(collector, pytest.File | pytest.Directory):
            return None
        selection, path = self.selection, self._path_of(collector)
        is_wanted = path not in selection.crashed
        if is_wanted and isinstance(collector, pytest.File):
            if is_wanted := path in (selection.only or [path]):
                self._files[path] = collector
            is_wanted &= not selection.lists_files
        if is_wanted:  # A folder's step is the import of its conftest.py.
            self._worker.journal.begin(Phase.IMPORTING, Phase.IMPORTING.value, file=path)
            return None
        return pytest.CollectReport(collector.nodeid, "passed", longrepr=None, result=[])

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        if report.passed and not isinstance(collector, pytest.File):
            return report
        path = self._path_of(collector)
        if report.failed:
            error = error_in(path, Phase.IMPORTING.value, "CollectError", report.longreprtext)
            self._findings.append(error._replace(output=self._worker.journal.take_output()))
        elif report.skipped:
            # The report's own copy of the reason is plain text, and no `UnsupportedReason`.
            skip = report.call.excinfo.value if hasattr(report, "call") else None
            reason = str(skip) if isinstance(skip, unittest.SkipTest) else skip_reason(report)
            self._findings.append(protocol.ModuleSkipped(path, reason))
        if not report.passed and isinstance(collector, pytest.File):
            self._files.pop(path, None)
        if path in self._files:
            self._worker.flush_output(path)
        return report

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._files_with_items.add(item.path)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self) -> None:
        """A crash from here on is not that of the last file."""
        self._worker.journal.begin(Phase.IMPORTING, "collection")

    def _announce(self, session: pytest.Session, backend: PytestBackend) -> None:
        """Tell the supervisor of each file's tests, in the order in which pytest would run them."""
        worker, names = self._worker, self.selection.names
        by_path = defaultdict(list)
        for item in session.items:
            by_path[item.path].append(item)
        items = {self._path_of(each[0]): each for each in by_path.values()}
        is_first = self.selection.is_first
        for finding in [*self._findings, *(self._problems_in_files() if is_first else ())]:
            if is_first or type(finding) is events.SessionError:
                worker.journal.emit(finding)
        worker.flush_output()
        for path in dict.fromkeys([*items, *(path for path in self._files if path in names)]):
            worker.announce(backend.add_file(path, items.get(path, []), names.get(path, ())))

    def _problems_in_files(self) -> Iterator[events.SessionError]:
        for path, node in self._files.items():
            if isinstance(node, pytest.Module) and path not in self.selection.names:
                try:
                    if node.path not in self._files_with_items:
                        report_no_tests(self._worker, path, None)
                    elif type(node) is pytest.Module and has_own_load_tests(node.obj):
                        raise UsageError(_IGNORES_LOAD_TESTS)
                except UsageError as error:
                    yield error_in(path, "collection", "UsageError", str(error))

    # Running

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._explains_status = any(type(x) is events.SessionError for x in self._findings)
        try:
            if self.selection.lists_files:
                failed = [each.file for each in self._findings]  # Such as a folder's conftest.py.
                self._worker.journal.emit(protocol.FilesFound([*self._files, *failed]))
                self._worker.phase = Phase.EXITING
            else:
                self._run(session)
        except BaseException as error:  # pytest would print it to its console.
            self.error = error
        return True

    def _run(self, session: pytest.Session) -> None:
        worker, config = self._worker, session.config
        take_replacement()  # From here on, a call of run_tests is made by a test.
        backend = PytestBackend(worker, session)
        config.pluginmanager.register(backend)
        self._announce(session, backend)
        obstacle = self._wants_forks and (self._find_obstacle() or _unshareable_hook(config))
        self.collecting.close()
        self._reports_coverage = config.pluginmanager.has_plugin("_cov")
        coverage = coverage_data.settings_for_workers() if self._reports_coverage else None
        keeps_imports = worker.spec.config.watches and self.selection.is_first
        imports = self._recorder.imports(pytest_api.is_rewriting_loader) if keeps_imports else ()
        can_fork, limit = self._wants_forks and not obstacle, self._max_failures
        worker.journal.emit(
            protocol.ProjectLoaded(
                backend.files, can_fork, obstacle or "", limit, coverage, imports
            )
        )
        # The process that reports the coverage must be the last to end, so it runs no test.
        if not (can_fork or coverage):
            self._serve(session, backend)
        elif worker.become_template():
            self._serve_in_fork(session, backend)
        elif can_fork:  # The forks have called these. Here they would find that no test has run.
            for plugin in _project_plugins_with(config, "pytest_sessionfinish"):
                pytest_api.remove_hook(config, "pytest_sessionfinish", plugin)

    def _serve(self, session: pytest.Session, backend: PytestBackend) -> None:
        if not self._worker.spec.is_alone:
            pytest_api.use_own_temporary_folder(session.config, f"worker{os.getpid()}")
        self._worker.serve(backend, backend.start_file)
        self._explains_status |= backend.has_reported_failure

    def _serve_in_fork(self, session: pytest.Session, backend: PytestBackend) -> NoReturn:
        """Run tests and exit. Returning would undo the configuration, which all forks share."""
        worker = self._worker
        try:
            worker.choose_device()
            self._serve(session, backend)
            session.exitstatus = pytest.ExitCode(bool(session.testsfailed))
            try:
                session.config.hook.pytest_sessionfinish(
                    session=session, exitstatus=session.exitstatus
                )
                pytest_api.raise_background_errors(session.config)
                self.check_status(session.exitstatus)
            except (Exception, pytest.exit.Exception) as error:
                text = "".join(traceback.format_exception(error))
                worker.journal.emit(error_in(worker.path, "exit", type(error).__name__, text))
            worker.finish()
        except BaseException:  # The supervisor attributes it to the current step.
            traceback.print_exc()
            _exit(1)
        _exit(0)

    # Ending

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_terminal_summary(self) -> Generator[None, Any, Any]:
        start = self._console.tell()
        result = yield
        if self._reports_coverage and (text := self._console.getvalue()[start:].strip()):
            self._worker.journal.emit(events.Notice(text))
            self._console.truncate(self._console.seek(start))
        return result

    def check_status(self, status: int) -> None:
        """Report an error if pytest has failed for a reason that has not been reported."""
        worker = self._worker
        is_ok = status in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        if not (self._explains_status or (is_ok and worker.phase is Phase.EXITING)):
            lines = [*self._console.getvalue().splitlines()[-30:], worker.journal.take_output()]
            lines.append(f"pytest ended with status {int(status)}, which no test accounts for.")
            worker.journal.emit(error_in(worker.path, "exit", "UsageError", "\n".join(lines)))


def _project_plugins_with(config: pytest.Config, *hooks: str) -> list[object]:
    """Return each ``conftest.py`` and other plugin of the project that has one of the hooks."""
    found = (each for name in hooks for each in getattr(config.hook, name).get_hookimpls())
    return [each.plugin for each in found if is_project_file(_file_of(each.function))]


def _file_of(function: object) -> str:
    return str(getattr(getattr(function, "__code__", None), "co_filename", ""))


def _unshareable_hook(config: pytest.Config) -> str:
    """Name a hook that needs each worker to have a session of its own, if there is one."""
    for hook in config.hook.pytest_runtestloop.get_hookimpls():
        is_known = str(hook.function.__module__).startswith(("_pytest.", "pytest_cov.", "devtest."))
        if (hook.wrapper or hook.hookwrapper) and not is_known:  # It would not resume in a fork.
            return f"{display_path(_file_of(hook.function))} wraps pytest_runtestloop"
    starts = _project_plugins_with(config, "pytest_configure", "pytest_sessionstart")
    for hook in config.hook.pytest_sessionfinish.get_hookimpls():
        if hook.plugin in starts:  # Its finish may undo a start that the other forks still need.
            return f"{display_path(_file_of(hook.function))} both starts and finishes the session"
    return ""
