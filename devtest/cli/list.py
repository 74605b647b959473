"""Show each test under its template, with its parameters and why it is skipped. None is run."""

import argparse
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from devtest._base import settings
from devtest._base.events import Event, TestDescription, TestFinished, to_json
from devtest.cli import options
from devtest.runner.supervisor.run import discover, run_on_workers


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
    lines = map(to_json, tests) if arguments.json else format_listing(tests)
    sys.stdout.writelines(f"{line}\n" for line in lines)
    sys.stdout.flush()
    return status


_WIDEST_COLUMN = 72


def format_listing(tests: Sequence[TestDescription]) -> Iterator[str]:
    """Yield a heading for each template, in the order of the source, and a line for each test."""
    families: defaultdict[tuple[str, str, str], list[TestDescription]] = defaultdict(list)
    for test in tests:
        families[test.file, test.location, test.template].append(test)
    files = {file: number for number, file in enumerate(dict.fromkeys(t.file for t in tests))}

    def place(family: tuple[str, str, str]) -> tuple[int, str, int]:
        path, _, line = family[1].rpartition(":")
        return files[family[0]], path, int(line) if line.isdecimal() else 0

    for family in sorted(families, key=place):
        (file, location, template), members = family, families[family]
        heading = f"{location}  {template}" + f"  (in {file})" * (not location.startswith(file))
        if [member.name for member in members] == [template]:
            yield f"{heading}  {_prospect(members[0])}".rstrip()
            continue
        yield heading
        width = min(_WIDEST_COLUMN, max(len(member.name) for member in members))
        for member in members:
            parameters = " ".join(f"{key}={value}" for key, value in member.parameters.items())
            yield f"    {member.name:<{width}}  {parameters}  {_prospect(member)}".rstrip()
    counts = Counter(test.outcome for test in tests if test.outcome)
    notes = "".join(f", {count} {outcome.replace('_', ' ')}" for outcome, count in counts.items())
    yield f"\n{len(tests)} test{'s' * (len(tests) != 1)}{notes}"


def _prospect(test: TestDescription) -> str:
    if test.outcome is None:
        return ""
    words = (test.outcome.replace("_", " "), " ".join(test.reason.split()))
    return f"[{': '.join(filter(None, words))}]"
