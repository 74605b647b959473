"""Reading back what ``--events`` wrote."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from devtest import events
from devtest.errors import UsageError
from devtest.events import Began, Event, Facets, Incident, Use

_KINDS = {kind.__name__.lower(): kind for kind in get_args(Event)}
_OUTCOMES = frozenset(get_args(events.Outcome))
_TYPES = {str: (str,), int: (int,), float: (int, float), bool: (bool,)}


def read_events(path: Path) -> Iterator[Event]:
    """Yield a stream's events. A last line that was cut short is left out, as if never written."""
    try:
        with path.open(encoding="utf-8-sig") as stream:
            has_begun = False
            for number, line in enumerate(stream, 1):
                if line.strip() and (event := _event(line, f"{path}:{number}", has_begun)):
                    has_begun = True
                    yield event
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Give a file that --events wrote.") from None


def _event(line: str, place: str, has_begun: bool) -> Event | None:
    try:
        fields = json.loads(line)
        kind = _KINDS.get(fields["event"])
        if not has_begun and kind is not Began:
            raise ValueError("the first event must be `began`")
        if kind is Began and fields["version"] > events.VERSION:
            raise UsageError(f"{place}: version {fields['version']} is newer than this devtest.")
        if kind is events.Result:
            fields["facets"] = _build(Facets, fields)
            for key, part in (("incidents", Incident), ("expectations", Use)):
                fields[key] = tuple(_build(part, each) for each in fields.get(key, ()))
        elif kind is events.Problem:
            fields["incident"] = _build(Incident, fields["incident"])
        return kind and _build(kind, fields)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        if has_begun and isinstance(error, json.JSONDecodeError) and not line.endswith("\n"):
            return None
        raise UsageError(
            f"{place}: this is not an event ({error}). Give a file that --events wrote."
        ) from None


def _build(kind: Any, fields: dict[str, Any]) -> Any:
    """Leave out the fields of later releases, and refuse a value of the wrong type."""
    known = {key: fields[key] for key in kind._fields if key in fields}
    for key, value in known.items():
        allowed = _TYPES.get(kind.__annotations__[key])
        if (allowed and type(value) not in allowed) or (
            key == "outcome" and value not in _OUTCOMES
        ):
            raise TypeError(f"`{key}` cannot be {value!r}")
    if not all(type(name) is str for name in known.get("tests", ())):
        raise TypeError("`tests` must be names")
    return kind(**known)
