"""Operator against dtype, for each device: how complete a back end is, and how right."""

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
NO_DTYPE = "other"
"""The column of the tests that have an operator and no dtype."""

_MOST_DTYPES = 100
"""More than torch has. A made-up file of events must not make the table grow without bound."""
_KINDS = ("bool", "uint", "int", "bfloat", "float", "complex")
_SHORT = {"uint": "u", "int": "i", "bfloat": "bf", "float": "f", "complex": "c"}


class Matrix:
    def __init__(self) -> None:
        self._seen: defaultdict[tuple[str, str, str], set[str]] = defaultdict(set)
        self._dtypes: set[str] = set()

    def __call__(self, event: Event) -> None:
        if type(event) is TestFinished and event.facets.op:
            device, dtype, op = event.facets
            lacks_kernel = event.unsupported
            if dtype and len(self._dtypes) < _MOST_DTYPES:
                self._dtypes.add(dtype)
            column = dtype if dtype in self._dtypes else NO_DTYPE
            self._seen[device, op, column].add("none" if lacks_kernel else event.outcome)

    def tables(self) -> Iterator[tuple[str, list[str], dict[str, dict[str, str]]]]:
        """Yield each device, its dtypes in order, and each operator's word for each dtype."""
        devices: defaultdict[str, dict[str, dict[str, str]]] = defaultdict(dict)
        for (device, op, dtype), outcomes in sorted(self._seen.items()):
            devices[device].setdefault(op, {})[dtype] = _word(outcomes)
        for device, rows in devices.items():
            yield device, sorted({d for row in rows.values() for d in row}, key=_rank), rows

    def lines(self) -> Iterator[str]:
        for device, dtypes, rows in self.tables():
            heading = [device, *(_abbreviated(dtype) for dtype in dtypes)]
            body = [[op, *(row.get(dtype, ".") for dtype in dtypes)] for op, row in rows.items()]
            counts = Counter((word, d) for row in rows.values() for d, word in row.items())
            words = [word for word in LEGEND if any(counts[word, dtype] for dtype in dtypes)]
            sums = [[word, *(str(counts[word, dtype]) for dtype in dtypes)] for word in words]
            widths = [max(map(len, column)) for column in zip(heading, *body, *sums, strict=True)]
            rule = ["-" * width for width in widths]
            yield ""
            for cells in (heading, rule, *body, rule, heading, *sums):
                yield "  ".join(map(str.ljust, cells, widths)).rstrip()
            yield ""
            yield from (f"{word:<6} {LEGEND[word]}" for word in words)


def _word(outcomes: set[str]) -> str:
    if outcomes.intersection(FAILING_OUTCOMES):
        return "FAIL"
    if "expected_failure" in outcomes:
        return "known"
    if "passed" in outcomes and "not_run" not in outcomes:
        return "fwd" if "none" in outcomes else "ok"
    return "none" if "none" in outcomes else "skip"


def _rank(dtype: str) -> tuple[int, int, str]:
    kind, bits = re.match(r"([a-z]*)(\d{0,9})", dtype).groups()  # type: ignore[union-attr]
    return _KINDS.index(kind) if kind in _KINDS else len(_KINDS), int(bits or 0), dtype


def _abbreviated(dtype: str) -> str:
    return re.sub(r"^[a-z]+(?=\d)", lambda kind: _SHORT.get(kind[0], kind[0]), dtype)
