"""Helpers for the entries of operators that only rearrange elements."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from devtest.opdb.shorthand import FORWARD_AD, NUMBERS_AND_BOOL, Make, errors, samples
from devtest.opinfo.info import Function, OpInfo, SampleGenerator

Calls = Sequence[tuple[Any, ...]]
"""For each sample, the shape of its one tensor and then its other arguments."""
BAD_DIM = "Dimension out of range", IndexError


def shape_op(name: str, ref: Function, calls: Calls | SampleGenerator, **options: Any) -> OpInfo:
    """Describe a shape operator. If torch has no function of that name, use the method."""
    usual = {"dtypes": NUMBERS_AND_BOOL, "supports_out": False, **FORWARD_AD}
    if "op" not in options and not hasattr(torch, name):
        usual["op"] = getattr(torch.Tensor, name)
    maker = calls if callable(calls) else _samples_of(calls)
    return OpInfo(name, ref, sample_inputs_func=maker, **usual | options)


def view_and_copy(
    name: str,
    ref: Function,
    calls: Calls | SampleGenerator,
    copy_options: dict[str, Any] | None = None,
    **options: Any,
) -> list[OpInfo]:
    """Describe a view operator and its ``name_copy`` variant, which functionalized graphs use.

    ``copy_options`` apply only to the copying variant.
    """
    shared = {key: value for key, value in options.items() if key not in ("op", "aliases")}
    return [
        shape_op(name, ref, calls, **options),
        shape_op(f"{name}_copy", ref, calls, supports_out=True, **shared | (copy_options or {})),
    ]


def shape_errors(*rows: tuple[Any, ...]) -> SampleGenerator:
    """Make error inputs from rows of a shape, arguments, a pattern and an optional error type."""

    def write(make: Make) -> Iterator[Any]:
        for shape, *rest in rows:
            error = -2 if isinstance(rest[-1], type) else -1
            yield (make(*shape), *rest[:error]), *rest[error:]

    return errors(write)


def _samples_of(calls: Calls) -> SampleGenerator:
    return samples(lambda make: ((make(*shape), *rest) for shape, *rest in calls))
