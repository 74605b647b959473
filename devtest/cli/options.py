"""Turning a command line into a ``RunConfig``, for ``run_tests`` and for the commands."""

import argparse
import contextlib
import errno
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from devtest._base import settings, simulation_state
from devtest._base.events import EXIT_BAD_USAGE, EXIT_FAILED
from devtest._base.settings import Option, RunConfig
from devtest.cli import project_settings
from devtest.errors import UsageError
from devtest.report.files import RUN_REPORTS, invalidate_reports

_COVERAGE_OPTIONS_WITH_A_VALUE = {
    f"--cov{suffix}"
    for suffix in ("", "-report", "-config", "-fail-under", "-context", "-precision")
}
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def add_group(parser: argparse.ArgumentParser, title: str, options: Sequence[Option]) -> None:
    """Declare some options. Their values are kept as typed, for ``make_config`` to parse."""
    group = parser.add_argument_group(title)
    for option in options:
        storage: dict[str, Any] = {"action": "store_const", "const": option.const}
        if option.metavar:
            storage = {"action": "append", "metavar": option.metavar}
        group.add_argument(*option.flags.split(), dest=option.field, help=option.help, **storage)


def add_all(parser: argparse.ArgumentParser) -> None:
    add_group(parser, "choosing tests", settings.SELECTION_OPTIONS)
    add_group(parser, "workers", settings.WORKER_OPTIONS)
    add_group(parser, "running", settings.EXECUTION_OPTIONS)
    add_group(parser, "reporting", settings.REPORT_OPTIONS)
    parser.set_defaults(report_kinds=RUN_REPORTS)


def parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """Parse a command line, and invalidate the old reports that it names, even if it is wrong.

    The parser's default for ``report_kinds`` says which options name reports. If its default for
    ``runs_program`` is true, the words after its own options are returned unparsed, as ``program``.
    ``passes_to_pytest`` and ``reads_project_settings`` turn on ``--`` and ``[tool.devtest]``.
    """
    if parser.get_default("runs_program"):
        return _parse_up_to_program(parser, words)
    for_pytest: list[str] = []
    if parser.get_default("passes_to_pytest"):
        words, for_pytest = _split_pytest_arguments(words)
    arguments = _parse_own(parser, words)
    if parser.get_default("reads_project_settings"):
        with exiting_on_error(parser):
            defaults = project_settings.defaults_for(arguments)
        if defaults.words:
            arguments = _parse_own(parser, [*defaults.words, *words])
        for_pytest[:0] = defaults.pytest_arguments
    arguments.pytest_arguments = for_pytest
    return arguments


def _split_pytest_arguments(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Separate what follows ``--``, and pytest-cov's options, from devtest's own words."""
    own: list[str] = []
    for_pytest: list[str] = []
    rest, takes_value = iter(words), False
    for word in rest:
        if word == "--":
            break
        is_option = word.startswith(("--cov", "--no-cov"))
        (for_pytest if is_option or (takes_value and word[:1] != "-") else own).append(word)
        takes_value = word in _COVERAGE_OPTIONS_WITH_A_VALUE
    return own, [*for_pytest, *rest]


def _parse_own(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    kinds = parser.get_default("report_kinds") or ()
    try:
        arguments, unknown = parser.parse_known_intermixed_args(words)
        if unknown:
            hint = "\nPut the options of pytest and of your project after --."
            hint = hint if parser.get_default("passes_to_pytest") else ""
            parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
    except SystemExit as stop:
        if stop.code:  # After --help, the reports are still current.
            invalidate_reports(words, kinds)
        raise
    invalidate_reports(words, kinds)
    arguments.command_line = list(words)
    return arguments


def _parse_up_to_program(
    parser: argparse.ArgumentParser, words: Sequence[str]
) -> argparse.Namespace:
    """Parse the leading long options. argparse would take or drop some of a program's arguments."""
    count = 0
    while count < len(words) and words[count].startswith(("--", "-h")) and words[count] != "--":
        count += 1 if "=" in words[count] else 2
    arguments = parser.parse_args(words[:count])
    arguments.program = list(words[count:])
    if arguments.program[:1] == ["--"]:
        del arguments.program[0]
    return arguments


def make_config(arguments: argparse.Namespace) -> RunConfig:
    """Return the configuration that the environment gives, as the flags override it."""
    inherited, typed = settings.run_config(), vars(arguments)
    fields = {o.field: getattr(inherited, o.field) for o in settings.ENVIRONMENT_OPTIONS}
    for option in settings.OPTIONS:
        if (value := typed.get(option.field)) is not None:
            fields[option.field] = option.read(value) if option.metavar else value
    config = RunConfig(**fields)
    if config.simulate:
        simulation_state.require_no_sim_device(config.requested_devices)
    return config._replace(
        expectations=config.expectations or inherited.expectations,
        only_op_tests=typed.get("sample") is not None,
        searches_folders="paths" in typed and any(map(os.path.isdir, typed["paths"] or ["."])),
        pytest_arguments=tuple(typed.get("pytest_arguments", ())),
    )


@contextlib.contextmanager
def exiting_on_error(parser: argparse.ArgumentParser) -> Iterator[None]:
    """End the program with one line, and no traceback, on a ``UsageError`` or a full disk."""
    try:
        yield
    except UsageError as error:
        parser.exit(EXIT_BAD_USAGE, f"{parser.prog}: error: {error}\n")
    except BrokenPipeError:  # As after `| head`.
        _discard_stdout()
        parser.exit(EXIT_FAILED)
    except OSError as error:
        if error.errno not in _DISK_FULL:
            raise
        _discard_stdout()
        target = error.filename or "the output or a temporary file"
        message = f"Cannot write {target}: {error.strerror}."
        parser.exit(EXIT_FAILED, f"{parser.prog}: error: {message}\n")


def _discard_stdout() -> None:
    """Keep Python from failing again when it flushes stdout at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
