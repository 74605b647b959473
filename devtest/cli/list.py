"""Show each test under its template, with its parameters and why it is skipped. None is run."""

import argparse
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from devtest._base import settings
from devtest._base.events import Event, TestDescription, TestFinished, outcome_label, to_json
from devtest.cli import options
from devtest.runner.supervisor.run import discover, run_on_workers

_MAX_NAME_WIDTH = 72


def declare(parser: argparse.ArgumentParser) -> None:
    options.add_paths(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object for each test")
    options.add_group(parser, "choosing tests", settings.SELECTION_OPTIONS)
    options.add_group(parser, "workers", settings.WORKER_OPTIONS)


def run(arguments: argparse.Namespace) -> int:
    tests: list[TestDescription] = []

    def keep(event: Event) -> None:
        if type(event) is TestDescription:
            tests.append(event)
        elif type(event) is TestFinished and event.outcome == "skipped":  # A whole file.
            file, name = event.file, event.name
            tests.append(TestDescription(file, name, name, file, {}, event.outcome, event.reason))

    files = discover(arguments.paths)
    config = options.make_config(arguments)._replace(lists_only=True, verbosity=0, buffer=True)
    status = run_on_workers(files, config, [keep])
    order = {file.path: number for number, file in enumerate(files)}
    tests.sort(key=lambda test: (order[test.file], test.name))
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    lines = map(to_json, tests) if arguments.json else _format_listing(tests)
    sys.stdout.writelines(f"{line}\n" for line in lines)
    sys.stdout.flush()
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
