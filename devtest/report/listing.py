"""The text of ``devtest list``."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from devtest._base.events import TestDescription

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
