"""Turning PyTorch's disabled-tests file into the skips of an expectations file.

That file is a JSON object. It maps each test's name to the address of an issue and a list of
platforms, where an empty list means all of them.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from devtest._base import parsing, settings
from devtest._base.parsing import ParseError
from devtest.errors import UsageError, suggestion
from devtest.expectations import file_format
from devtest.expectations.disabled_names import split_name
from devtest.expectations.file_format import ANY_DEVICE, SKIP, Fields, TomlLayout, as_list

_SYSTEMS = {"linux": "linux", "darwin": "macos", "win32": "windows"}
_VARIABLES = {
    "rocm": "PYTORCH_TEST_WITH_ROCM",
    "asan": "PYTORCH_TEST_WITH_ASAN",
    "dynamo": "PYTORCH_TEST_WITH_DYNAMO",
    "inductor": "PYTORCH_TEST_WITH_INDUCTOR",
    "slow": settings.SLOW_KEY,
}
_ALIASES = {"mac": "macos", "win": "windows", "dynamo_wrapped": "dynamo"}
PLATFORMS = (*_SYSTEMS.values(), "xpu", *_VARIABLES)
"""The platforms that PyTorch knows. It ignores any other."""

_MAX_SHOWN = 5
_EXAMPLE = '"test_add (__main__.TestOps)": ["https://issue", ["linux"]]'


class DisabledTest(NamedTuple):
    """One member of the file's object."""

    name: str
    issue: str
    platforms: list[str]

    @property
    def known_platforms(self) -> set[str]:
        return {_ALIASES.get(name, name) for name in self.platforms}.intersection(PLATFORMS)


def read_disabled_tests(path: Path) -> list[DisabledTest]:
    """Return the tests in a file, or raise ``UsageError``."""
    try:
        # Real files repeat names. As in PyTorch, the last one counts.
        document = parsing.parse_json(parsing.read_bytes(path), allows_duplicates=True)
        if type(document) is not dict:
            raise ParseError("this is not a JSON object", advice=f"Write {{{_EXAMPLE}}}.")
        return [_parse_test(name, value) for name, value in document.items()]
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except ParseError as error:
        raise error.in_file(path) from None


def _parse_test(name: str, value: Any) -> DisabledTest:
    match value:
        case [str(issue), list(platforms)] if all(type(each) is str for each in platforms):
            return DisabledTest(name, issue, platforms)
    problem = f"{parsing.excerpt(name)} has the value {parsing.excerpt(value)}"
    raise ParseError(problem, advice=f"Give an issue and a list of platforms, as in {_EXAMPLE}.")


def current_platforms() -> list[str]:
    """Return this operating system, and the platforms that PyTorch's variables switch on."""
    switched_on = [name for name in _VARIABLES if settings.env_flag(_VARIABLES[name])]
    return [_SYSTEMS.get(sys.platform, "linux"), *switched_on]


def parse_platforms(names: Collection[str]) -> set[str]:
    """Return the platforms that are in effect when these are, or raise for an unknown one."""
    platforms = {_ALIASES.get(name, name) for name in map(str.casefold, names)}
    for name in sorted(platforms.difference(PLATFORMS)):
        raise UsageError(
            f"{name!r} is not one of PyTorch's platforms.{suggestion(name, PLATFORMS)} Choose from "
            f"{', '.join(PLATFORMS)}, or leave another platform's tests out with --except-platform."
        )
    return platforms | {"dynamo"} if "inductor" in platforms else platforms


class SkipList:
    """The tests of a file that are disabled on some platforms, and notes on the others.

    Args:
        tests: All the tests of the file.
        platforms: Those of ``PLATFORMS`` that are in effect.
        excepted: Platforms, known or not, whose tests are left out.
    """

    def __init__(
        self, tests: list[DisabledTest], platforms: Collection[str], excepted: Collection[str]
    ) -> None:
        listed = {name for test in tests for name in test.platforms}
        for name in sorted(set(excepted) - listed):
            raise UsageError(f"No test lists the platform {name!r}.{suggestion(name, listed)}")
        self._malformed = [test.name for test in tests if not _is_usable(test.name)]
        usable = [test for test in tests if _is_usable(test.name)]
        self.tests = [
            test
            for test in usable
            if set(test.platforms).isdisjoint(excepted)
            and (not test.known_platforms or not test.known_platforms.isdisjoint(platforms))
        ]
        self._other_platforms = len(usable) - len(self.tests)

    def notes(self) -> Iterator[str]:
        """Yield a sentence on each kind of test that was left out, or may be unwanted."""
        if self._other_platforms:
            yield f"Left out, as they are for other platforms: {self._other_platforms}."
        if names := self._malformed:
            shown = ", ".join(map(parsing.excerpt, names[:_MAX_SHOWN]))
            yield f"Left out, as they name no test and class: {len(names)}, such as {shown}."
        everywhere = (test for test in self.tests if not test.known_platforms)
        if unknown := Counter(name for test in everywhere for name in test.platforms if name):
            counts = (f"{parsing.excerpt(k)} ({n})" for k, n in unknown.most_common(_MAX_SHOWN))
            yield (
                f"PyTorch does not know the platforms {', '.join(counts)}, and skips their tests "
                "everywhere. To leave one's tests out, use --except-platform."
            )


def _is_usable(name: str) -> bool:
    """Return False for a name that matches no test, or that TOML cannot hold."""
    return split_name(name) is not None and name == name.encode(errors="replace").decode()


def add_skips(path: Path, tests: list[DisabledTest], *, replaces: bool) -> Iterator[str]:
    """Give an expectations file a skip for each test that has none, and yield what has changed.

    Args:
        path: The file. It is created if it does not exist.
        tests: The tests to skip.
        replaces: Whether to first remove the skips that have the key ``disabled``.
    """
    file_format.refuse_python_file(path)
    before = file_format.read_text(path) if path.exists() else file_format.EMPTY_FILE
    document = file_format.parse(before, str(path), needs_device=False)
    skips, layout = document.get(SKIP, []), TomlLayout(before)
    if SKIP in document and not layout.has_tables(SKIP):
        raise UsageError(f"{path} is unchanged. Write its entries as [[tables]], not inline.")
    earlier = [number for number, skip in enumerate(skips) if "disabled" in skip]
    # A skip that the user has narrowed still counts, so that the edit stays in effect.
    present = {name for number in earlier for name in as_list(skips[number]["disabled"])}
    new = [test for test in tests if replaces or test.name not in present]
    removed = dict.fromkeys((SKIP, number) for number in earlier if replaces)
    after = layout.edit(removed, [(SKIP, fields) for fields in _entries_for(new)])
    if after != before or not path.exists():
        file_format.write_text(path, after)
    wanted = {test.name for test in tests}
    yield f"{path}: {len(wanted - present)} added, {len(wanted & present)} already there."
    if outdated := len(present - wanted):
        fate = "removed" if replaces else "kept. To remove them, use --replace"
        yield f"Tests in it that are no longer disabled: {outdated}. They were {fate}."


def _entries_for(tests: list[DisabledTest]) -> Iterator[Fields]:
    """Yield an entry for the tests of each class that have the same issue."""
    groups = defaultdict(list)
    for test in tests:
        reason = f"Disabled: {test.issue.strip()}".removesuffix(": ")
        groups[test.name.rpartition("(")[2], reason].append(test.name)
    for (_, reason), names in sorted(groups.items()):
        yield {"device": ANY_DEVICE, "reason": reason, "disabled": sorted(names)}
