"""The matrix of operator by dtype for each device, which ``devtest check`` and ``--html`` show."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from devtest._base.events import FAILING_OUTCOMES, Event, TestFinished

LEGEND = {
    "ok": "every check passed",
    "fwd": "right, but the device lacks a kernel that some check needs, such as the backward",
    "known": "an expected failure",
    "FAIL": "a check failed",
    "none": "the device has no kernel",
    "skip": "nothing was checked",
}
"""The words that a cell can hold."""
NO_DTYPE = "other"
"""The column for tests that have an operator but no dtype."""

# torch has fewer. The limit keeps a malformed event stream from making the table huge.
_MAX_DTYPES = 100
_DTYPE_ORDER = ("bool", "uint", "int", "bfloat", "float", "complex")
_ABBREVIATIONS = {"uint": "u", "int": "i", "bfloat": "bf", "float": "f", "complex": "c"}


class OpMatrix:
    """A listener that collects the outcomes for each device, operator and dtype."""

    def __init__(self) -> None:
        self._outcomes: defaultdict[tuple[str, str, str], set[str]] = defaultdict(set)
        self._dtypes: set[str] = set()

    def __call__(self, event: Event) -> None:
        if type(event) is TestFinished and event.params.op:
            device, dtype, op = event.params
            if dtype and len(self._dtypes) < _MAX_DTYPES:
                self._dtypes.add(dtype)
            cell = device, op, dtype if dtype in self._dtypes else NO_DTYPE
            self._outcomes[cell].add("unsupported" if event.unsupported else event.outcome)

    def tables(self) -> Iterator[tuple[str, list[str], dict[str, dict[str, str]]]]:
        """Yield ``(device, dtypes, rows)``, where ``rows[op][dtype]`` is a key of ``LEGEND``."""
        devices: defaultdict[str, dict[str, dict[str, str]]] = defaultdict(dict)
        for (device, op, dtype), outcomes in sorted(self._outcomes.items()):
            devices[device].setdefault(op, {})[dtype] = _cell_word(outcomes)
        for device, rows in devices.items():
            dtypes = {dtype for row in rows.values() for dtype in row}
            yield device, sorted(dtypes, key=_dtype_sort_key), rows

    def lines(self) -> Iterator[str]:
        """Yield the tables as text, each followed by its totals and a legend."""
        for device, dtypes, rows in self.tables():
            heading = [device, *map(_abbreviate, dtypes)]
            body = [[op, *(row.get(dtype, ".") for dtype in dtypes)] for op, row in rows.items()]
            counts = Counter((word, d) for row in rows.values() for d, word in row.items())
            words = [word for word in LEGEND if any(counts[word, dtype] for dtype in dtypes)]
            totals = [[word, *(str(counts[word, dtype]) for dtype in dtypes)] for word in words]
            widths = [max(map(len, column)) for column in zip(heading, *body, *totals, strict=True)]
            rule = ["-" * width for width in widths]
            yield ""
            for cells in (heading, rule, *body, rule, heading, *totals):
                yield "  ".join(map(str.ljust, cells, widths)).rstrip()
            yield ""
            yield from (f"{word:<6} {LEGEND[word]}" for word in words)


def _cell_word(outcomes: set[str]) -> str:
    if outcomes & FAILING_OUTCOMES:
        return "FAIL"
    if "expected_failure" in outcomes:
        return "known"
    if "passed" in outcomes and "not_run" not in outcomes:
        return "fwd" if "unsupported" in outcomes else "ok"
    return "none" if "unsupported" in outcomes else "skip"


def _dtype_sort_key(dtype: str) -> tuple[int, int, str]:
    kind, bits = re.match(r"([a-z]*)(\d{0,9})", dtype).groups()  # type: ignore[union-attr]
    position = _DTYPE_ORDER.index(kind) if kind in _DTYPE_ORDER else len(_DTYPE_ORDER)
    return position, int(bits or 0), dtype


def _abbreviate(dtype: str) -> str:
    return re.sub(r"^[a-z]+(?=\d)", lambda kind: _ABBREVIATIONS.get(kind[0], kind[0]), dtype)
