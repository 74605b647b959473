"""``[tool.devtest]`` in pyproject.toml: a project's defaults for the command line.

Each key is an option's long flag. The table is turned into words, so that the same parser checks
them. A flag on the command line, or the option's environment variable, replaces the key.
"""

import argparse
import os.path
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from devtest._base import parsing, settings
from devtest._base.fileio import display_path
from devtest._base.parsing import ParseError, excerpt, folded
from devtest._base.settings import Option
from devtest.errors import UsageError, suggestion

_OPTIONS = {
    flag.removeprefix("--"): option
    for option in settings.OPTIONS
    for flag in option.flags.split()
    if flag.startswith("--")
}
_PATHS, _PYTEST_ARGUMENTS = "paths", "pytest-args"
_KEYS = {folded(key): key for key in (*_OPTIONS, _PATHS, _PYTEST_ARGUMENTS)}
_PATH_METAVARS = ("FILE", "PATH", "EVENTS")


class Defaults(NamedTuple):
    words: list[str]
    pytest_arguments: list[str]


def defaults_for(arguments: argparse.Namespace) -> Defaults:
    """Return what the nearest ``[tool.devtest]`` adds to a parsed command line."""
    start = Path.cwd()
    for path in (folder / "pyproject.toml" for folder in (start, *start.parents)):
        try:
            if os.path.isfile(path) and (table := _table_in(path)) is not None:
                return _convert(table, path.parent, vars(arguments))
        except ParseError as error:
            raise error.in_file(display_path(str(path))) from None
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    return Defaults([], [])


def _table_in(path: Path) -> dict[str, Any] | None:
    # A file without the word is not parsed, since its faults are for other tools to report.
    if b"devtest" not in parsing.read_bytes(path).lower().replace(b"\0", b""):
        return None
    document = parsing.parse_toml(parsing.read_text(path))
    for section, tools in document.items():
        if folded(section) == "devtest":
            raise ParseError(f"{section} is not read", advice="Write [tool.devtest].")
        for name, table in tools.items() if isinstance(tools, dict) else ():
            if (section, name) == ("tool", "devtest") and isinstance(table, dict):
                return table
            if folded(section) in ("tool", "tools") and folded(name) == "devtest":
                raise ParseError(f"{section}.{name} is not read", advice="Write [tool.devtest].")
    return None


def _convert(table: dict[str, Any], folder: Path, typed: dict[str, Any]) -> Defaults:
    defaults = Defaults([], [])
    for key, value in parsing.unique_dict([(_known(k), v) for k, v in table.items()]).items():
        if key in (_PATHS, _PYTEST_ARGUMENTS):
            if not isinstance(value, list):
                raise ParseError(f"{key} must be a list, not {excerpt(value)}")
            texts = list(_texts(key, value))
            if key == _PYTEST_ARGUMENTS and _PATHS in typed:
                defaults.pytest_arguments.extend(texts)
            # As with pytest's testpaths, a run in a subfolder is a run of that folder.
            elif key == _PATHS and typed.get(_PATHS) == [] and folder == Path.cwd():
                defaults.words.extend(texts)
        else:
            option = _OPTIONS[key]
            words = list(_words(key, option, value, folder))
            is_given = option.variable and settings.env_text(option.variable)
            if typed.get(option.field, "not accepted") is None and not is_given:
                defaults.words.extend(words)
    return defaults


def _known(key: str) -> str:
    if folded(key) not in _KEYS:
        hint = (
            suggestion(key, _KEYS.values()) or " Each key is a long option, as --help lists them."
        )
        raise ParseError(f"[tool.devtest] has the unknown key {excerpt(key)}", advice=hint.strip())
    return _KEYS[folded(key)]


def _words(key: str, option: Option, value: object, folder: Path) -> Iterator[str]:
    if not option.metavar:
        if not isinstance(value, bool):
            raise ParseError(f"{key} must be true or false, without quotes, not {excerpt(value)}")
        yield from [f"--{key}"] if value else []
        return
    if isinstance(value, list) and option.default != ():
        raise ParseError(f"{key} takes one value, and not a list")
    for text in _texts(key, value if isinstance(value, list) else [value]):
        try:
            option.parse(text, key)
        except UsageError as error:
            raise ParseError(str(error)) from None
        is_path = option.metavar in _PATH_METAVARS
        yield f"--{key}={display_path(str(folder / text)) if is_path else text}"


def _texts(key: str, values: list[object]) -> Iterator[str]:
    for value in values:
        if type(value) not in (str, int, float):
            raise ParseError(f"{key} must hold text or a number, not {excerpt(value)}")
        yield str(value)
