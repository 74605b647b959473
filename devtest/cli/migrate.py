"""The command ``devtest migrate``."""

import argparse
import difflib
import io
import os
import sys
from collections.abc import Iterable, Iterator

from devtest._base import settings
from devtest._base.events import EXIT_FAILED, EXIT_PASSED
from devtest._base.fileio import WriteError, display_path, write_atomically
from devtest.cli import options
from devtest.errors import UsageError
from devtest.migrate.check import FileVerdict, check_migration
from devtest.migrate.rewrite import FileChange, MigrationPlan, plan_migration
from devtest.runner.supervisor.process import usable_cores

_EXIT_NOT_CHECKED = 3
_EXIT_INTERRUPTED = 130


def add_migrate_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="files, or folders to search")
    flags = {
        "--diff": "print a patch, and change no file",
        "--check": "list the tests that would appear, vanish or change their skip; change no file",
        "--databases": "also replace op_db, module_db and optim_db, which changes the tests",
    }
    for flag, text in flags.items():
        parser.add_argument(flag, action="store_true", help=text)
    options.add_group(parser, "with --check", settings.WORKER_OPTIONS)


def migrate_command(arguments: argparse.Namespace) -> int:
    """Rewrite imports of torch.testing._internal to devtest, and list the names that must stay."""
    if not arguments.check and (arguments.jobs or arguments.timeout):
        raise UsageError("--jobs and --timeout affect only --check. Add it, or leave them out.")
    config = options.make_config(arguments)
    planned = plan_migration(arguments.paths, replaces_databases=arguments.databases)
    status = _apply(
        planned, prints_patch=arguments.diff, writes=not (arguments.diff or arguments.check)
    )
    if not arguments.check:
        return status
    jobs = config.jobs if arguments.jobs and config.jobs > 0 else usable_cores()
    timeout = settings.DEFAULT_TIMEOUT if config.timeout is None else config.timeout
    try:
        verdict = _report_check(check_migration(planned, jobs, timeout))
    except KeyboardInterrupt:
        print("The check was interrupted. No file has changed.", file=sys.stderr)
        return _EXIT_INTERRUPTED
    return status or verdict


def _apply(planned: MigrationPlan, *, prints_patch: bool, writes: bool) -> int:
    errors = dict(planned.errors)
    for change in planned.changes:
        if prints_patch:
            sys.stdout.buffer.writelines(_patch(change))
        if writes and change.after != change.before:
            try:
                write_atomically(change.path, change.after)
            except WriteError as error:
                errors[change.path] = f"it cannot be written: {error.reason}"
    done = [change for change in planned.changes if change.path not in errors]
    lines = [f"{change.name}:{line}: {text}" for change in done for line, text in change.notes]
    rewritten = sum(change.after != change.before for change in done)
    lines.append(
        f"{'Rewrote' if writes else 'Would rewrite'} {rewritten} of {planned.searched} "
        f"files. Files still on torch's framework: {sum(each.needs_framework for each in done)}."
    )
    _print(lines)
    for path, reason in errors.items():
        print(f"{display_path(str(path))}: not migrated: {reason}", file=sys.stderr)
    return EXIT_FAILED if errors else EXIT_PASSED


def _report_check(verdicts: Iterable[FileVerdict]) -> int:
    checked = tests = differences = not_checked = 0
    for verdict in verdicts:
        name = display_path(str(verdict.path))
        if verdict.why_not_checked:
            _print([f"{name}: not checked: {verdict.why_not_checked}"])
            not_checked += 1
        else:
            _print(f"{name}: {difference}" for difference in verdict.differences)
            checked, tests = checked + 1, tests + verdict.compared
            differences += len(verdict.differences)
    summary = f"Files checked: {checked}. Tests compared: {tests}. Differences: {differences}."
    _print([f"{summary} Files not checked: {not_checked}."])
    if differences:
        return EXIT_FAILED
    return _EXIT_NOT_CHECKED if not_checked else EXIT_PASSED


def _print(lines: Iterable[str]) -> None:
    sys.stdout.buffer.writelines(os.fsencode(f"{line}\n") for line in lines)
    sys.stdout.flush()


def _patch(change: FileChange) -> Iterator[bytes]:
    """Yield a byte-exact diff, for ``git apply`` or ``patch -p1``."""
    before, after = (io.BytesIO(data).readlines() for data in (change.before, change.after))
    name = os.fsencode(change.name.lstrip("/")) + (b"\t" if " " in change.name else b"")
    for line in difflib.diff_bytes(difflib.unified_diff, before, after, b"a/" + name, b"b/" + name):
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"
