"""Name the first tensor at which two runs diverge. Each is a recording, an SGLang dump folder, or a
safetensors, npz or state-dict file."""

import argparse
import sys
from pathlib import Path
from typing import Any

from devtest.atomic import write_atomically
from devtest.errors import UsageError
from devtest.events import FAILED, NO_TESTS, PASSED

_PRECISIONS = ("float8_e5m2", "float8_e4m3fn", "bfloat16", "float16", "float32")
_COLORS = {
    r"^(diverged|FAILED|First di\w+)": "bold red",
    r"^(only in \w+|NOTHING .*)": "yellow",
    r"^OK": "bold green",
    r"^(\.\.\.|status) .*": "dim",
}


def declare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A PATTERN matches a name and all below it, and * stands for any text."
    parser.add_argument("reference", help="the run that is right")
    parser.add_argument("candidate", help="the run in question")

    add = parser.add_argument_group("matching").add_argument
    many: dict[str, Any] = {"action": "append", "default": []}
    add("--rules", type=Path, metavar="FILE", help="a TOML or JSON file of such options")
    add("--only", metavar="PATTERN", help="compare just these names", **many)
    add("--ignore", metavar="PATTERN", help="leave these names out", **many)
    many["type"] = _assignment
    add("--rename", metavar="OLD=NEW", help="what the candidate calls a reference's name", **many)
    add("--shard", metavar="PATTERN=HOW", help="join ranks by a dim, sum or replicated", **many)

    add = parser.add_argument_group("limits").add_argument
    add("--threshold", metavar="PATTERN=ERROR", help="allow this relative error", **many)
    add("--baseline", metavar="RUN", help="allow about the errors of this known good run")
    add("--precision", choices=_PRECISIONS, help="the work's dtype, if the tensors are wider")

    add = parser.add_argument_group("output").add_argument
    add("-v", "--verbose", action="store_true", help="list every tensor")
    add("--json", nargs="?", const="-", metavar="FILE", help="write JSON, by default to stdout")
    add("--html", metavar="FILE", help="write a page that plots the error by layer")


def _assignment(text: str) -> tuple[str, str]:
    pattern, sign, value = text.rpartition("=")
    if not sign:
        raise argparse.ArgumentTypeError(f"{text!r} lacks '='. For all names, write '*={text}'.")
    return pattern, value


def run(arguments: argparse.Namespace) -> int:
    import torch

    from devtest.dumps import document, page, rules, runs, text

    options = rules.read_rules(arguments.rules) if arguments.rules else {}
    for keyword, flag in (("rename", "rename"), ("thresholds", "threshold"), ("shards", "shard")):
        options[keyword] = options.get(keyword, {}) | dict(getattr(arguments, flag))
    for keyword in ("only", "ignore"):
        options[keyword] = options.get(keyword, []) + getattr(arguments, keyword)
    formats = [(arguments.json, document.to_json), (arguments.html, page.to_html)]
    inputs = (arguments.reference, arguments.candidate, arguments.baseline, arguments.rules)
    places = [Path(name).resolve() for name, _ in formats if name]
    if len(set(places)) < len(places):
        raise UsageError("--json and --html name the same place. Give each a file of its own.")
    for name in filter(None, inputs):
        if Path(name).resolve() in places:
            raise UsageError(f"{name} is an input, so the report cannot go there.")

    diff = runs.diff_runs(
        arguments.reference,
        arguments.candidate,
        baseline=arguments.baseline,
        precision=arguments.precision and getattr(torch, arguments.precision),
        **options,
    )
    if "-" not in (arguments.json, arguments.html):
        _show(text.describe_runs(diff, every_row=arguments.verbose))
    for name, render in formats:
        if name:
            _write(name, render(diff).encode())
    return PASSED if diff.passed else FAILED if diff.rows else NO_TESTS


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


def _write(name: str, data: bytes) -> None:
    if name == "-":
        sys.stdout.buffer.write(data)
        sys.stdout.flush()
        return
    try:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(Path(name), data)
    except (OSError, UsageError) as error:
        raise UsageError(f"Cannot write {name}: {getattr(error, 'strerror', error)}") from None
