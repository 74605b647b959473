"""Read and validate the files of earlier runs: event streams, and the timings made from them.

Unknown events and fields are ignored, because a later release may have added them. A value that no
run would write is refused, because a damaged stream must not be merged into a passing report.
"""

import contextlib
import functools
import json
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO, TypeVar

from devtest._base import events, parsing
from devtest._base.events import Event, FailureInfo, RunStarted, TestFinished, TestParams
from devtest._base.parsing import ParseError
from devtest._base.settings import MAX_SHARDS
from devtest.errors import UsageError
from devtest.report.files import EVENTS, ReportFile, ReportKind

_TIMINGS_VERSION = 1
_MAX_SECONDS = 10**9
_MAX_PATH_LENGTH = 4096
_MAX_FOREIGN_LINE = 2**20
_EVENT_TYPES = {tag: cls for cls, tag in events.TAGS.items() if cls is not events.TestDescription}
_KNOWN_KEYS = {key for cls in (*_EVENT_TYPES.values(), TestParams) for key in cls._fields}

_Record = TypeVar("_Record", bound=Event | FailureInfo | TestParams | events.ExpectationUse)


def read_events(path: Path) -> Iterator[Event]:
    """Yield the events in a file. A last line that a crash has cut short is left out.

    Raises:
        UsageError: If the file cannot be read, or a line is not a valid event.
    """
    with _explain_read_errors(path), path.open(encoding="utf-8-sig") as stream:
        previous: Event | None = None
        for number, line in enumerate(_read_lines(stream), 1):
            try:
                event = _parse_event(line, previous) if line.strip() else None
            except (ValueError, TypeError, RecursionError) as error:
                problem = f"this is not an event ({error}). Give a file that --events wrote."
                raise UsageError(f"{path}:{number}: {problem}") from None
            except UsageError as error:
                raise UsageError(f"{path}:{number}: {error}") from None
            if event:
                previous = event
                yield event


@contextlib.contextmanager
def _explain_read_errors(path: Path) -> Iterator[None]:
    """Turn a failure to read or decode ``path`` in the block into a ``UsageError``."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Unzip it, or save it as UTF-8.") from None


def _read_lines(stream: TextIO) -> Iterator[str]:
    """Yield lines. A very long one is read to its end only if it starts like an event."""
    while line := stream.readline(_MAX_FOREIGN_LINE):
        if line.startswith('{"event":') and not line.endswith("\n"):
            line += stream.readline()
        elif len(line) == _MAX_FOREIGN_LINE and not line.endswith("\n"):
            line += "\n"  # So that it is refused, and not taken for a line that was cut short.
        yield line


def _parse_event(line: str, previous: Event | None) -> Event | None:
    try:
        fields = json.loads(line)
    except json.JSONDecodeError:
        if previous and type(previous) is not events.RunFinished and not line.endswith("\n"):
            return None
        raise
    if type(fields) is not dict or type(tag := fields.get("event")) is not str:
        raise TypeError("expected an object with the key `event`")
    cls = _EVENT_TYPES.get(tag)
    if cls is RunStarted:
        return _parse_start(fields)
    if previous is None:
        raise ValueError("the first event must be `began`")
    if cls is None:
        if not re.fullmatch("[a-z][a-z0-9_-]*", tag):  # A later release's tag has this form.
            raise ValueError(f"`event` cannot be {reprlib.repr(tag)}")
        return None
    if cls is TestFinished:
        return _parse_result(fields)
    if cls is events.SessionError and "incident" in fields:
        fields["incident"] = _parse_failure(fields["incident"])
    return _build(cls, fields)


def _parse_start(fields: dict[str, Any]) -> RunStarted:
    if type(version := fields.get("version")) is int and version > events.VERSION:
        raise UsageError(f"version {version} is newer than this devtest. Upgrade devtest.")
    start = _build(RunStarted, {**fields, "version": version})
    if start.shards > MAX_SHARDS:
        raise ValueError(f"`shards` is {start.shards}, and a run has at most {MAX_SHARDS}")
    if not min(1, start.shards) <= start.shard <= start.shards:
        raise ValueError(f"there is no shard {start.shard} of {start.shards}")
    return start


def _parse_result(fields: dict[str, Any]) -> TestFinished:
    fields["params"] = _build(TestParams, fields)
    parse_use = functools.partial(_build, events.ExpectationUse)
    for key, parse in (("incidents", _parse_failure), ("expectations", parse_use)):
        if type(items := fields.get(key, [])) is not list:
            raise TypeError(f"`{key}` must be a list")
        fields[key] = tuple(map(parse, items))
    result = _build(TestFinished, fields)
    # Older files lack this field, so it is recovered from the reason.
    if fields.get("unsupported", result.reason.startswith("Unsupported: ")):
        result = result._replace(reason=events.UnsupportedReason(result.reason))
    if result.incidents and result.outcome not in events.FAILING_OUTCOMES:
        return result._replace(outcome=events.worst_outcome(result.incidents) or result.outcome)
    return result


def _parse_failure(fields: Any) -> FailureInfo:
    failure = _build(FailureInfo, fields)
    if "rerun" in fields:
        return failure
    # Older files have neither field, so both are recovered from the text.
    commands = re.findall(r"(?m)^Rerun: (.*)", failure.text)
    has_fault = " unusable in this process" in failure.text
    return failure._replace(rerun=commands[-1] if commands else "", device_fault=has_fault)


def _build(cls: type[_Record], fields: Any) -> _Record:
    """Make an instance of the named tuple ``cls`` from a JSON object, validating each field."""
    if type(fields) is not dict:
        raise TypeError(f"expected an object, not {reprlib.repr(fields)}")
    values = {}
    record_class: type = cls  # mypy does not see that `type[_Record]` is hashable.
    for key, is_valid in _validators(record_class).items():
        if key in fields:
            if not is_valid(fields[key]):
                raise TypeError(f"`{key}` cannot be {reprlib.repr(fields[key])}")
            values[key] = fields[key]
        elif key not in cls._field_defaults:
            raise TypeError(f"`{key}` is missing")
        else:
            # A misspelled key, such as `Incident` for `incidents`, must not get the default.
            stem = key.removesuffix("s")
            for other in fields.keys() - _KNOWN_KEYS:
                if other.strip().casefold() in (stem, f"{stem}s"):
                    raise TypeError(f"`{other}` should be `{key}`")
    return cls(**values)


def is_duration(value: Any) -> bool:
    """Return whether a JSON value is a plausible number of seconds."""
    return type(value) in (int, float) and 0 <= value <= _MAX_SECONDS


def _is_path(value: Any) -> bool:
    return type(value) is str and len(value) <= _MAX_PATH_LENGTH


_Validator = Callable[[Any], bool]
_VALIDATORS_BY_KEY: dict[str, _Validator] = {
    "file": _is_path,
    "module": _is_path,
    "seconds": is_duration,
    "outcome": lambda value: type(value) is str and value in events.OUTCOMES,
    "version": lambda value: type(value) is int and value == events.VERSION,
}
_VALIDATORS_BY_TYPE: dict[object, _Validator] = {
    str: lambda value: type(value) is str,
    bool: lambda value: type(value) is bool,
    int: lambda value: type(value) is int and value >= 0,
    float: lambda value: type(value) in (int, float),
    list[str]: lambda value: type(value) is list and all(type(each) is str for each in value),
    dict[str, str]: lambda value: type(value) is dict and {*map(type, value.values())} <= {str},
}


@functools.cache
def _validators(cls: Any) -> dict[str, _Validator]:
    """Return a validator for each field. A nested tuple was validated when it was built."""
    return {
        key: _VALIDATORS_BY_KEY.get(key) or _VALIDATORS_BY_TYPE.get(annotation, lambda _: True)
        for key, annotation in cls.__annotations__.items()
    }


# The timings file, which records how long each test took so that shards can be balanced.

Timings = dict[str, dict[str, float]]
"""``{file: {test: seconds}}``"""


def render_timings(log: list[Event], start: RunStarted, end: events.RunFinished) -> bytes:
    """Return the content of the timings file for a run."""
    document: dict[str, object] = {"version": _TIMINGS_VERSION, "files": _timings_in(log)}
    if start.simulation:
        document["simulation"] = start.simulation
    return f"{json.dumps(document, indent=0, sort_keys=True)}\n".encode()


def _timings_in(log: Iterable[Event]) -> Timings:
    files: Timings = {}
    for event in log:
        if type(event) is TestFinished and event.outcome != "not_run":
            files.setdefault(event.file, {})[event.name] = round(event.seconds, 5)
    return files


class StoredTimings(NamedTuple):
    files: Timings
    is_simulated: bool = False
    """Whether they come from a run on simulated CUDA."""

    def mismatch(self, is_simulated: bool) -> str:
        """Describe these timings if they say nothing about such a run, or else return ``""``."""
        if not self.files or self.is_simulated == is_simulated:
            return ""
        return f"the timings of a run {'with' if self.is_simulated else 'without'} simulated CUDA"


def check_timings_file(file: ReportFile, *, is_simulated: bool) -> None:
    """Raise if the timings of a simulated run would replace a real one's, or the reverse."""
    if file.holds_report() and (found := read_timings(file.path).mismatch(is_simulated)):
        raise UsageError(f"{file.path} has {found}, so it is not replaced. Choose another name.")


def read_timings(path: Path) -> StoredTimings:
    """Return the timings in a timings file or in an event stream."""
    with _explain_read_errors(path):
        if path.is_file() and EVENTS.recognizes(path):
            stream = read_events(path)
            is_simulated = bool(getattr(next(stream, None), "simulation", ""))
            return StoredTimings(_timings_in(stream), is_simulated)
        try:
            data = parsing.read_bytes(path)
            return (
                _validate_timings(parsing.parse_json(data)) if data.strip() else StoredTimings({})
            )
        except ParseError as error:
            raise UsageError(
                f"{path} is not a timings file ({error.problem}). "
                "Make one with `devtest report --timings`."
            ) from None


def _validate_timings(stored: Any) -> StoredTimings:
    if type(stored) is not dict or not stored.keys() >= {"version", "files"}:
        raise ParseError("expected an object with the keys `version` and `files`")
    if stored["version"] != _TIMINGS_VERSION:
        version = reprlib.repr(stored["version"])
        raise ParseError(f"it has version {version}, and this devtest reads {_TIMINGS_VERSION}")
    files: Timings = stored["files"]
    if type(files) is not dict or any(type(tests) is not dict for tests in files.values()):
        raise ParseError("`files` must be {FILE: {TEST: SECONDS}}")
    for tests in files.values():
        for name, seconds in tests.items():
            if not is_duration(seconds):
                raise ParseError(f"{name[:200]} takes {reprlib.repr(seconds)} seconds")
    return StoredTimings(files, bool(stored.get("simulation")))


def _is_timings_file(path: Path) -> bool:
    with contextlib.suppress(UsageError):
        return not EVENTS.recognizes(path) and read_timings(path) is not None
    return False


TIMINGS = ReportKind("--timings", "a timings file", _is_timings_file)
