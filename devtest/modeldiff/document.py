"""A comparison as JSON."""

import dataclasses
import json
import math
from typing import Any

import torch

from devtest.modeldiff.rows import Row
from devtest.modeldiff.runs import RunDiff
from devtest.tensors.dtype_sets import dtype_name

VERSION = 1


def to_json(diff: RunDiff) -> str:
    document = {
        "version": VERSION,
        "reference": diff.reference,
        "candidate": diff.candidate,
        "passed": diff.passed,
        "is_ordered": diff.is_ordered,
        "notes": diff.notes,
        "first_divergence": diff.first and _row(diff.first),
        "tensors": [_row(row) for row in diff.rows],
    }
    return json.dumps(document, allow_nan=False) + "\n"


def _row(row: Row) -> dict[str, Any]:
    fields = _plain(row)
    return {**fields.pop("key"), "tags": dict(row.key.tags), **fields}


def _plain(value: Any) -> Any:
    """JSON has no NaN, infinity or complex number, so those become text."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, str | int):
        return value
    if dataclasses.is_dataclass(value) or hasattr(value, "_asdict"):
        fields = value._asdict() if isinstance(value, tuple) else vars(value)  # type: ignore[attr-defined]
        return {name: _plain(field) for name, field in fields.items()}
    if isinstance(value, tuple):
        return list(map(_plain, value))
    return dtype_name(value) if isinstance(value, torch.dtype) else str(value)
