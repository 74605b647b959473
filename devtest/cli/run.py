"""The commands that start workers: ``run``, ``check``, ``list`` and ``watch``."""

import argparse
import contextlib
import functools
import os
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from devtest._base import events, settings
from devtest._base.events import Event, TestDescription, TestFinished, outcome_label
from devtest._base.fileio import display_path, remove_bytecode
from devtest._base.settings import RunConfig
from devtest.cli import options
from devtest.errors import UsageError, suggestion
from devtest.report.files import invalidate_reports
from devtest.report.stats import matrix_lines
from devtest.runner.protocol import Loader, TestFile
from devtest.runner.supervisor.discovery import TestSelection, discover
from devtest.runner.supervisor.run import run_on_workers, start_supervisor

_DATABASES = {
    "operators": ("devtest:op_db", "TestOps"),
    "modules": ("devtest:module_db", "TestModules"),
    "optimizers": ("devtest:optim_db", "TestOptimizers"),
}
"""For each kind of entry that ``check`` runs: its database, and the class of its tests."""
_MAX_NAME_WIDTH = 72
_POLL_SECONDS = 0.02
_SEARCH_SECONDS = 0.5

_Stamp = tuple[int, int, int] | None
"""A file's modification time, size and inode, or None if it is missing."""


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    _add_paths(parser)
    options.add_all(parser)


def run_command(arguments: argparse.Namespace) -> int:
    """Run tests on workers. If one crashes, hangs or breaks its device, the others still run."""
    config = options.make_config(arguments)
    return run_on_workers(discover(arguments.paths, config), config)


def _add_paths(parser: argparse.ArgumentParser) -> None:
    text = "a folder, a file, or FILE::Class.test (default: the current folder)"
    parser.add_argument("paths", nargs="*", metavar="PATH", help=text)
    options.add_group(parser, "pytest and unittest projects", settings.PROJECT_OPTIONS)
    parser.epilog = "The words after -- are passed to pytest, and so are --cov and its options."
    parser.set_defaults(passes_to_pytest=True, reads_project_settings=True)


def _print_lines(lines: Iterable[str]) -> None:
    sys.stdout.writelines(f"{line}\n" for line in lines)
    sys.stdout.flush()


# devtest check


def add_check_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "targets",
        nargs="*",
        metavar="[MODULE:OPS] NAME",
        help="optionally a list of your own entries to check in place of the databases, followed "
        "by the tests to run, such as TestOps.test_out",
    )
    text = f"check only these databases, separated by commas: {', '.join(_DATABASES)}"
    parser.add_argument("--only", metavar="KINDS", help=text)
    options.add_all(parser)
    parser.set_defaults(reads_project_settings=True)


def check_command(arguments: argparse.Namespace) -> int:
    """Check operators, modules and optimizers, and print a table of each by dtype."""
    selection = TestSelection(_files_to_check(arguments.targets, arguments.only))
    log: list[Event] = []
    status = run_on_workers(selection, options.make_config(arguments), [log.append])
    _print_lines(matrix_lines(log))
    return status


def _files_to_check(targets: Sequence[str], only: str | None) -> list[TestFile]:
    """Return the user's list, or else each database that has a test which was asked for."""
    own_lists = [target for target in targets[:1] if ":" in target]
    tests, command = tuple(targets[len(own_lists) :]), ("devtest", "check", *own_lists, "")
    databases = [_DATABASES[kind] for kind in _kinds_to_check(only)]
    classes = tuple(name for _, name in databases)
    if unknown := [name for name in tests if not name.startswith(classes)]:
        raise UsageError(
            f"{unknown[0]!r} is neither MODULE:OPS nor a test of {' or '.join(classes)}, such as "
            f"{classes[0]}.test_errors. To pick operators, modules or optimizers by name, use --op."
        )
    if own_lists and only is not None:
        raise UsageError(
            f"--only chooses among devtest's databases. To choose a part of {own_lists[0]}, "
            f"name its tests, as in `devtest check {own_lists[0]} {classes[0]}`."
        )
    if own_lists:
        return [TestFile(own_lists[0], tests, command, Loader.OPERATORS)]
    files = [
        TestFile(path, tuple(x for x in tests if x.startswith(name)), command, Loader.OPERATORS)
        for path, name in databases
    ]
    return [file for file in files if file.names or not tests]


def _kinds_to_check(only: str | None) -> list[str]:
    kinds = [*_DATABASES] if only is None else [kind.strip() for kind in only.split(",")]
    if unknown := [kind for kind in kinds if kind not in _DATABASES]:
        raise UsageError(
            f"--only has {unknown[0]!r}. Choose from {', '.join(_DATABASES)}."
            + suggestion(unknown[0], _DATABASES)
        )
    return [*dict.fromkeys(kinds)]


# devtest list


def add_list_arguments(parser: argparse.ArgumentParser) -> None:
    _add_paths(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object for each test")
    options.add_group(parser, "choosing tests", settings.SELECTION_OPTIONS)
    options.add_group(parser, "workers", settings.WORKER_OPTIONS)


def list_command(arguments: argparse.Namespace) -> int:
    """Show each test under its template, with its parameters and why it is skipped.

    No test is run.
    """
    tests: list[TestDescription] = []

    def keep(event: Event) -> None:
        if type(event) is TestDescription:
            tests.append(event)
        elif type(event) is TestFinished and event.outcome == "skipped":  # A whole file.
            file, name = event.file, event.name
            tests.append(TestDescription(file, name, name, file, {}, event.outcome, event.reason))

    config = options.make_config(arguments)._replace(lists_only=True, verbosity=0, buffer=True)
    selection = discover(arguments.paths, config)
    status = run_on_workers(selection, config, [keep])
    order = {file.path: number for number, file in enumerate(selection.files)}
    tests.sort(key=lambda test: (order.get(test.file, len(order)), test.file, test.name))
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    _print_lines(map(events.to_json, tests) if arguments.json else _format_listing(tests))
    return status


def _format_listing(tests: Sequence[TestDescription]) -> Iterator[str]:
    """Yield a heading for each template, in source order, and a line for each of its tests."""
    groups: defaultdict[tuple[str, str, str], list[TestDescription]] = defaultdict(list)
    for test in tests:
        groups[test.file, test.location, test.template].append(test)
    files = {file: number for number, file in enumerate(dict.fromkeys(t.file for t in tests))}

    def source_order(group: tuple[str, str, str]) -> tuple[int, str, int]:
        path, _, line = group[1].rpartition(":")
        return files[group[0]], path, int(line) if line.isdecimal() else 0

    for group in sorted(groups, key=source_order):
        (file, location, template), members = group, groups[group]
        heading = f"{location}  {template}"
        if not location.startswith(file):
            heading += f"  (in {file})"
        if [test.name for test in members] == [template]:
            yield f"{heading}  {_format_outcome(members[0])}".rstrip()
            continue
        yield heading
        width = min(_MAX_NAME_WIDTH, max(len(test.name) for test in members))
        for test in members:
            parameters = " ".join(f"{key}={value}" for key, value in test.parameters.items())
            yield f"    {test.name:<{width}}  {parameters}  {_format_outcome(test)}".rstrip()
    counts = Counter(test.outcome for test in tests if test.outcome)
    notes = "".join(f", {count} {outcome_label(outcome)}" for outcome, count in counts.items())
    yield f"\n{len(tests)} {'test' if len(tests) == 1 else 'tests'}{notes}"


def _format_outcome(test: TestDescription) -> str:
    if test.outcome is None:
        return ""
    words = (outcome_label(test.outcome), " ".join(test.reason.split()))
    return f"[{': '.join(filter(None, words))}]"


# devtest watch


add_watch_arguments = add_run_arguments


def watch_command(arguments: argparse.Namespace) -> int:
    """Run tests, and run them again, failures first, whenever a file that they read is saved."""
    config = options.make_config(arguments)
    watcher = FileWatcher(arguments.paths, config)
    with start_supervisor(watcher.selection, config._replace(watches=True)) as supervisor:
        supervisor.watcher = watcher
        status = supervisor.run(watcher.selection)
        while not supervisor.is_interrupted:
            supervisor.keep_imports_loaded()
            # This comes before the message, so that a save made after it is not ignored.
            watcher.ignore_data_changes()
            print("Watching for changes. Ctrl-C ends it.", file=sys.stderr, flush=True)
            changed = watcher.wait(is_interrupted=lambda: supervisor.is_interrupted)
            if supervisor.is_interrupted:
                break
            names = ", ".join(map(display_path, changed[:5]))
            print(f"\nChanged: {names}", file=sys.stderr, flush=True)
            supervisor.forget(changed, watcher.test_paths)
            invalidate_reports(arguments.command_line, arguments.report_kinds)
            try:
                status = supervisor.run(watcher.selection)
            except UsageError as error:  # Such as a renamed test, which the next save may fix.
                status = events.EXIT_BAD_USAGE
                print(f"error: {error}", file=sys.stderr)
        return status


class FileWatcher:
    """Polls the test files, and every file of the user's that a worker has read."""

    def __init__(self, targets: Sequence[str], config: RunConfig) -> None:
        self._discover = functools.partial(discover, targets, config)
        self.selection = self._discover()
        self._stamps: dict[str, _Stamp] = {}
        self.test_paths: set[str] = set()
        self._code: set[str] = set()
        self._changed: set[str] = set()
        self._run_started = time.time_ns()
        self._next_search = self._next_poll = 0.0
        self._search()
        self._changed.clear()

    def add(self, path: str) -> None:
        """Watch a file. A .py file written during the run counts as data: a test may write it."""
        if path not in self._stamps and os.path.isfile(path) and (stamp := _stamp(path)):
            self._stamps[path] = stamp
            if path.endswith(".py") and stamp[0] < self._run_started:
                self._code.add(path)

    def code_changed(self) -> bool:
        """During a run, say whether code has changed. Data is ignored, since tests may write it."""
        if (start := time.monotonic()) >= self._next_poll:
            self._poll(self._code)
            self._next_poll = start + _delay(start, _POLL_SECONDS, cpu_share=0.05)
        return bool(self._changed)

    def ignore_data_changes(self) -> None:
        """After a run, ignore the changes to data files so far, since tests may have made them."""
        for path in self._stamps.keys() - self._code:
            if stamp := _stamp(path):
                self._stamps[path] = stamp
            else:
                del self._stamps[path]

    def wait(self, is_interrupted: Callable[[], object]) -> list[str]:
        """Wait until files have changed and are no longer changing, and return them."""
        while not is_interrupted():
            start = time.monotonic()
            is_changing = self._poll(self._stamps) | self._search()
            if self._changed and not is_changing:
                break
            time.sleep(_delay(start, _POLL_SECONDS, cpu_share=0.2))
        changed, self._changed = sorted(self._changed), set()
        for path in changed:
            remove_bytecode(Path(path))
        self._run_started = time.time_ns()
        return changed

    def _poll(self, paths: Iterable[str]) -> bool:
        changed = {path: stamp for path in paths if (stamp := _stamp(path)) != self._stamps[path]}
        self._stamps.update(changed)
        self._changed.update(changed)
        return bool(changed)

    def _search(self) -> bool:
        """Look for new test files, unless the last search was recent."""
        if (start := time.monotonic()) < self._next_search:
            return False
        with contextlib.suppress(UsageError):  # An editor may remove a file while it saves.
            self.selection = self._discover()
        new = {os.path.abspath(file.path) for file in self.selection.files} - self.test_paths
        self._next_search = start + _delay(start, _SEARCH_SECONDS, cpu_share=0.05)
        self.test_paths |= new
        self._code |= new
        self._changed |= new
        self._stamps.update({path: _stamp(path) for path in new})
        return bool(new)


def _delay(start: float, minimum: float, cpu_share: float) -> float:
    """Return how long to wait after a poll that began at ``start``. Large projects wait longer."""
    return max(minimum, (time.monotonic() - start) / cpu_share)


def _stamp(path: str) -> _Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino
