"""What the entries share of the operators that move elements about, and compute nothing."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from devtest.opdb.shorthand import EVERY, FORWARD_AD, Make, errors, samples
from devtest.opinfo.info import Function, OpInfo, SampleGenerator

Calls = Sequence[tuple[Any, ...]]
"""For each sample, the shape of its one tensor and then its other arguments."""
BAD_DIM = "Dimension out of range", IndexError


def mover(name: str, ref: Function, calls: Calls | SampleGenerator, **options: Any) -> OpInfo:
    """Describe such an operator. If torch has no function of that name, it is the method."""
    usual = {"dtypes": EVERY, "supports_out": False, **FORWARD_AD}
    if "op" not in options and not hasattr(torch, name):
        usual["op"] = getattr(torch.Tensor, name)
    maker = calls if callable(calls) else _samples_of(calls)
    return OpInfo(name, ref, sample_inputs_func=maker, **usual | options)


def with_copy(
    name: str,
    ref: Function,
    calls: Calls | SampleGenerator,
    twin: dict[str, Any] | None = None,
    **options: Any,
) -> list[OpInfo]:
    """Describe a view and its twin ``name_copy``, which is what a functional graph holds.

    The options in ``twin`` are for the twin alone.
    """
    shared = {key: value for key, value in options.items() if key not in ("op", "aliases")}
    return [
        mover(name, ref, calls, **options),
        mover(f"{name}_copy", ref, calls, supports_out=True, **shared | (twin or {})),
    ]


def refusals(*rows: tuple[Any, ...]) -> SampleGenerator:
    """Make error inputs of calls that each end in a pattern, and then perhaps the error's type."""

    def write(make: Make) -> Iterator[Any]:
        for shape, *rest in rows:
            error = -2 if isinstance(rest[-1], type) else -1
            yield (make(*shape), *rest[:error]), *rest[error:]

    return errors(write)


def _samples_of(calls: Calls) -> SampleGenerator:
    return samples(lambda make: ((make(*shape), *rest) for shape, *rest in calls))
