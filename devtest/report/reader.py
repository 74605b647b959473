"""Reading back what ``--events`` wrote."""

import contextlib
import functools
import json
import re
import reprlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO, get_args

from devtest._base import events
from devtest._base.events import (
    Event,
    ExpectationUse,
    FailureInfo,
    RunFinished,
    RunStarted,
    SessionError,
    TestDescription,
    TestFinished,
    TestParams,
)
from devtest.errors import UsageError

MAX_SHARDS = 10_000
MOST_SECONDS = 10**9

_LONGEST_PATH = 4096
_LONG_LINE = 2**20
_REMEDY = "Give a file that --events wrote."
_KINDS = {tag: kind for kind, tag in events.TAGS.items() if kind is not TestDescription}
_OUTCOMES = get_args(events.Outcome)

_Check = Callable[[Any], bool]


def is_duration(value: object) -> bool:
    return isinstance(value, int | float) and type(value) is not bool and 0 <= value <= MOST_SECONDS


def read_events(path: Path) -> Iterator[Event]:
    """Yield a stream's events. A run's last line is left out if it was cut short."""
    with reading(path), path.open(encoding="utf-8-sig") as stream:
        previous: Event | None = None
        for number, line in enumerate(_lines(stream), 1):
            try:
                event = _event(line, previous) if line.strip() else None
            except (ValueError, TypeError, RecursionError) as error:
                raise UsageError(
                    f"{path}:{number}: this is not an event ({error}). {_REMEDY}"
                ) from None
            except UsageError as error:
                raise UsageError(f"{path}:{number}: {error}") from None
            if event:
                previous = event
                yield event


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to read or decode ``path`` in the block into a ``UsageError``."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Unpack it, or save it as UTF-8.") from None


def _lines(stream: TextIO) -> Iterator[str]:
    """Read a very long line to its end only if it starts as an event does."""
    while line := stream.readline(_LONG_LINE):
        if line.startswith('{"event":') and not line.endswith("\n"):
            line += stream.readline()
        elif len(line) == _LONG_LINE and not line.endswith("\n"):
            line += "\n"  # So that it is refused, and not taken for a line that was cut short.
        yield line


def _event(line: str, previous: Event | None) -> Event | None:
    try:
        fields = json.loads(line)
    except json.JSONDecodeError:
        if previous and type(previous) is not RunFinished and not line.endswith("\n"):
            return None
        raise
    if type(fields) is not dict or type(name := fields.get("event")) is not str:
        raise TypeError("expected an object with the key `event`")
    kind = _KINDS.get(name)
    if kind is RunStarted:
        return _began(fields)
    if previous is None:
        raise ValueError("the first event must be `began`")
    if kind is None:  # A later release may add kinds, whose names will be in lower case.
        if not re.fullmatch("[a-z][a-z0-9_-]*", name):
            raise ValueError(f"`event` cannot be {reprlib.repr(name)}")
        return None
    if kind is TestFinished:
        return _result(fields)
    if kind is SessionError and "incident" in fields:
        fields["incident"] = _build(FailureInfo, _upgraded(fields["incident"]))
    event: Event = _build(kind, fields)
    return event


def _began(fields: dict[str, Any]) -> RunStarted:
    if type(version := fields.get("version")) is int and version > events.VERSION:
        raise UsageError(f"version {version} is newer than this devtest. Upgrade devtest.")
    began: RunStarted = _build(RunStarted, {**fields, "version": version})
    if began.shards > MAX_SHARDS:
        raise ValueError(f"`shards` is {began.shards}, and a run has at most {MAX_SHARDS}")
    if not min(1, began.shards) <= began.shard <= began.shards:
        raise ValueError(f"there is no shard {began.shard} of {began.shards}")
    return began


def _result(fields: dict[str, Any]) -> TestFinished:
    fields["facets"] = _build(TestParams, fields)
    for key, part in (("incidents", FailureInfo), ("expectations", ExpectationUse)):
        if key in fields:
            if type(fields[key]) is not list:
                raise TypeError(f"`{key}` must be a list")
            fields[key] = tuple(_build(part, _upgraded(each)) for each in fields[key])
    result: TestFinished = _build(TestFinished, fields)
    if fields.get("unsupported", result.reason.startswith("Unsupported: ")):
        result = result._replace(reason=events.UnsupportedReason(result.reason))
    if result.outcome not in events.FAILING_OUTCOMES and (
        outcome := events.worst_outcome(result.incidents)
    ):
        return result._replace(outcome=outcome)
    return result


def _upgraded(fields: Any) -> Any:
    if type(fields) is not dict or type(text := fields.get("text")) is not str:
        return fields
    rerun = ["", *re.findall("(?m)^Rerun: (.*)", text)][-1]
    return {"rerun": rerun, "device_fault": " unusable in this process" in text, **fields}


def _build(kind: Any, fields: Any) -> Any:
    """Leave out the fields of later releases, and refuse a value that no run gives."""
    if type(fields) is not dict:
        raise TypeError(f"expected an object, not {reprlib.repr(fields)}")
    known = {}
    for key, is_valid in _checks(kind).items():
        if key in fields:
            if not is_valid(fields[key]):
                raise TypeError(f"`{key}` cannot be {reprlib.repr(fields[key])}")
            known[key] = fields[key]
        elif key not in kind._field_defaults:
            raise TypeError(f"`{key}` is missing")
        elif misspelt := _misspelling(key, fields):
            raise TypeError(f"`{misspelt}` should be `{key}`")
    return kind(**known)


def _misspelling(key: str, fields: dict[str, Any]) -> str | None:
    """Find ``key`` in another letter case or number. Any other key may be a later release's."""
    stem = key.removesuffix("s")
    others = fields.keys() - _ALL_KEYS
    return next((each for each in others if each.strip().casefold() in (stem, f"{stem}s")), None)


def _is_path(value: Any) -> bool:
    return type(value) is str and len(value) <= _LONGEST_PATH


_ALL_KEYS = {key for kind in (*_KINDS.values(), TestParams) for key in kind._fields}
_CHECKS_BY_KEY: dict[str, _Check] = {
    "file": _is_path,
    "module": _is_path,
    "seconds": is_duration,
    "outcome": lambda value: value in _OUTCOMES,
    "version": lambda value: type(value) is int and value == events.VERSION,
}
_CHECKS_BY_TYPE: dict[object, _Check] = {
    str: lambda value: type(value) is str,
    bool: lambda value: type(value) is bool,
    int: lambda value: type(value) is int and value >= 0,
    float: lambda value: type(value) in (int, float),
    list[str]: lambda value: type(value) is list and all(type(each) is str for each in value),
    dict[str, str]: lambda value: type(value) is dict and {*map(type, value.values())} <= {str},
}


@functools.cache
def _checks(kind: Any) -> dict[str, _Check]:
    """Return the check of each field. The parts of an event were checked as they were built."""
    return {
        key: _CHECKS_BY_KEY.get(key) or _CHECKS_BY_TYPE.get(annotation, lambda part: True)
        for key, annotation in kind.__annotations__.items()
    }
