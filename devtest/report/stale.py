"""Invalidating the reports of an earlier run, before anything can stop the present one."""

import argparse
import contextlib
from collections.abc import Iterable, Sequence

from devtest._base.fileio import WriteError, writing
from devtest.report.files import EVENTS, MERGED_EVENTS, ReportFile, ReportKind, identity

_EARLIER_RUN_FLAGS = ("--baseline", "--timings")


def invalidate_reports(words: Sequence[str], kinds: Iterable[ReportKind]) -> None:
    """Put a placeholder in each existing report that a command line names, even a wrong one.

    Nothing is raised. A file that cannot be written is reported when the command opens it.
    """
    if not any(word.startswith("--") for word in words):
        return
    outputs = {kind.flag: kind for kind in kinds if kind.placeholder}
    parser = argparse.ArgumentParser(add_help=False)
    for flag in (*outputs, *_EARLIER_RUN_FLAGS):
        parser.add_argument(flag, dest=flag, nargs="?", action="append", default=[])
    parsed, other_words = parser.parse_known_args(words)
    names = {flag: list(filter(None, values)) for flag, values in vars(parsed).items()}
    earlier_runs = [name for flag in _EARLIER_RUN_FLAGS for name in names[flag]]
    for file in (kind.at(names[flag][-1]) for flag, kind in outputs.items() if names[flag]):
        with contextlib.suppress(WriteError):
            if not file.holds_report():
                continue
            if file.kind is MERGED_EVENTS and _is_among(file, other_words):
                continue  # It is also an input, which the command refuses to overwrite.
            if file.kind in (EVENTS, MERGED_EVENTS) and _is_among(file, earlier_runs):
                _remove_verdict(file)
            else:
                file.invalidate()


def _is_among(file: ReportFile, names: Iterable[str]) -> bool:
    return identity(file.path) in map(identity, names)


def _remove_verdict(file: ReportFile) -> None:
    """Keep the results, which this run has yet to read. Without its end, a stream is red."""
    with writing(file.path):
        lines = file.path.read_bytes().splitlines(keepends=True)
    file.write(b"".join(line for line in lines if not line.startswith(b'{"event": "ended"')))
