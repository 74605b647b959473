"""The command ``devtest diff``."""

import argparse
import contextlib
import sys
from pathlib import Path
from typing import Any

from devtest._base.events import EXIT_FAILED, EXIT_NO_TESTS, EXIT_PASSED
from devtest._base.fileio import WriteError
from devtest.errors import UsageError
from devtest.report.files import DIFF_JSON, DIFF_PAGE, ReportFile, ReportKind, check_files

_PRECISIONS = ("float8_e5m2", "float8_e4m3fn", "bfloat16", "float16", "float32")
_COLORS = {
    r"^(diverged|FAILED|First di\w+)": "bold red",
    r"^(only in \w+|NOTHING .*)": "yellow",
    r"^OK": "bold green",
    r"^(\.\.\.|status) .*": "dim",
}


def add_diff_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A PATTERN matches a name and all below it, and * stands for any text."
    parser.add_argument("reference", help="the run that is known to be correct")
    parser.add_argument("candidate", help="the run to check")

    add = parser.add_argument_group("matching").add_argument
    repeatable: dict[str, Any] = {"action": "append", "default": []}
    pairs = {**repeatable, "type": _assignment}
    add("--rules", type=Path, metavar="FILE", help="read these options from TOML or JSON")
    add("--only", metavar="PATTERN", help="compare just these names", **repeatable)
    add("--ignore", metavar="PATTERN", help="leave these names out", **repeatable)
    add("--rename", metavar="OLD=NEW", help="the candidate's name for a reference tensor", **pairs)
    text = "how to join the ranks' tensors: a dim to concatenate along, 'sum' or 'replicated'"
    add("--shard", metavar="PATTERN=HOW", help=text, **pairs)

    add = parser.add_argument_group("limits").add_argument
    add("--threshold", metavar="PATTERN=ERROR", help="allow this relative error", **pairs)
    add("--baseline", metavar="RUN", help="allow about three times the error of this correct run")
    add("--precision", choices=_PRECISIONS, help="the compute dtype, if the tensors are wider")

    add = parser.add_argument_group("output").add_argument
    add("-v", "--verbose", action="store_true", help="list every tensor")
    add("--json", nargs="?", const="-", metavar="FILE", help="write JSON, by default to stdout")
    add("--html", metavar="FILE", help="write a page that plots the error by layer")
    parser.set_defaults(report_kinds=(DIFF_JSON, DIFF_PAGE))


def _assignment(text: str) -> tuple[str, str]:
    pattern, sign, value = text.rpartition("=")
    if not sign:
        raise argparse.ArgumentTypeError(f"{text!r} lacks '='. For all names, write '*={text}'.")
    return pattern, value


def diff_command(arguments: argparse.Namespace) -> int:
    """Name the first tensor at which two runs diverge.

    Each is a recording, an SGLang dump folder, or a safetensors, npz or state-dict file.
    """
    if arguments.json == arguments.html == "-":
        raise UsageError("--json and --html both name stdout. Give one of them a file.")
    names = {DIFF_JSON: arguments.json, DIFF_PAGE: arguments.html}
    files = {kind: kind.at(name) for kind, name in names.items() if name and name != "-"}
    inputs = (arguments.reference, arguments.candidate, arguments.baseline, arguments.rules)
    check_files(files.values(), filter(None, inputs))

    import torch

    from devtest.modeldiff import report, rules, runs

    options = rules.read_rules(arguments.rules) if arguments.rules else {}
    for keyword, flag in (("rename", "rename"), ("thresholds", "threshold"), ("shards", "shard")):
        options[keyword] = options.get(keyword, {}) | dict(getattr(arguments, flag))
    for keyword in ("only", "ignore"):
        options[keyword] = options.get(keyword, []) + getattr(arguments, keyword)

    diff = runs.diff_runs(
        arguments.reference,
        arguments.candidate,
        baseline=arguments.baseline,
        precision=arguments.precision and getattr(torch, arguments.precision),
        **options,
    )
    if "-" not in (arguments.json, arguments.html):
        _show(report.to_text(diff, every_row=arguments.verbose))
    renderers = {DIFF_JSON: report.to_json, DIFF_PAGE: report.to_html}
    _write({kind: renderers[kind](diff) for kind, name in names.items() if name}, files)
    return EXIT_PASSED if diff.passed else EXIT_FAILED if diff.rows else EXIT_NO_TESTS


def _show(report: str) -> None:
    if not sys.stdout.isatty():
        print(report.encode("ascii", "backslashreplace").decode(), flush=True)
        return
    from rich.console import Console
    from rich.text import Text

    colored = Text(report)
    for expression, style in _COLORS.items():
        colored.highlight_regex(f"(?m){expression}", style)
    Console(soft_wrap=True).print(colored)


def _write(reports: dict[ReportKind, str], files: dict[ReportKind, ReportFile]) -> None:
    """Write each report to its file, or else to stdout. If one fails, invalidate them all."""
    try:
        for kind, report in reports.items():
            data = report.encode(errors="backslashreplace")
            if kind in files:
                files[kind].write(data)
            else:
                sys.stdout.buffer.write(data)
                sys.stdout.flush()
    except (WriteError, OSError):
        for file in files.values():
            with contextlib.suppress(WriteError):
                file.invalidate()
        raise
