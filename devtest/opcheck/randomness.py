"""Noticing that an operator draws random numbers, and comparing two distributions of outputs."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from devtest.compare.host import Array
from devtest.numerics.error_models import root_mean_square
from devtest.opcheck.call import OpCall

_MAX_STANDARD_ERRORS = 6.0


class GeneratorStates:
    """The states of torch's generators for the CPU and for the devices of some calls."""

    def __init__(self, calls: Sequence[OpCall]) -> None:
        devices = {x.device for call in calls for x in call.tensors.values()}
        modules = {device: getattr(torch, device.type, None) for device in devices}
        self._modules = {key: x for key, x in modules.items() if hasattr(x, "get_rng_state")}
        self._before = self._read()

    def _read(self) -> list[torch.Tensor]:
        states = [module.get_rng_state(device) for device, module in self._modules.items()]  # type: ignore[union-attr]
        return [torch.get_rng_state(), *states]

    def have_changed(self) -> bool:
        return not all(map(torch.equal, self._before, self._read()))


def find_difference(actual: Array, expected: Array, rtol: float) -> str | None:
    """Describe a statistic in which two stacks of random draws differ by more than chance.

    The first dim of each array is the draw. ``rtol`` allows for rounding.
    """
    is_finite = np.isfinite(expected).all(0)
    if not is_finite.any():
        return None
    if not np.isfinite(actual[:, is_finite]).all():
        return "It gives NaN or an infinity where the reference never does."
    actual, expected = np.where(is_finite, actual, 0), np.where(is_finite, expected, 0)
    # Both sides are measured against the same pooled moments, so neither is favoured.
    center, scale = (actual.mean(0) + expected.mean(0)) / 2, root_mean_square(expected) or 1.0
    statistics = zip(
        _statistics(actual, center, scale), _statistics(expected, center, scale), strict=True
    )
    for (name, degree, first), (_, _, second) in statistics:
        error = np.sqrt((first.var(0, ddof=1) + second.var(0, ddof=1)) / len(first))
        gap = np.abs(first.mean(0) - second.mean(0))
        if gap > _MAX_STANDARD_ERRORS * error + 2 * rtol:
            values = (float(each.mean(0)) * scale**degree for each in (first, second))
            text = "is {:.4g}, and the reference's is {:.4g}".format(*values)
            return f"Over {len(actual)} calls, {name} {text}."
    return None


def _statistics(draws: Array, center: Array, scale: float) -> Iterator[tuple[str, int, Array]]:
    """Yield a name, the power of ``scale`` that was divided out, and a value for each draw."""

    def mean(values: Array) -> Array:
        return np.asarray(values.reshape(len(values), -1).mean(1))

    values, deviations = draws / scale, (draws - center) / scale
    yield "its mean", 1, mean(values)
    yield "its mean magnitude", 1, mean(np.abs(values))
    yield "its mean square", 2, mean(values**2)
    yield "its product with the mean result", 2, mean(values * center / scale)
    yield "its variance between calls", 2, mean((values[::2] - values[1::2]) ** 2) / 2
    yield "its product with its own mean", 2, mean(deviations[::2] * deviations[1::2])
    # The signs make the products of neighbours add up, if they have the same mask or noise.
    oriented = deviations * np.where(center < 0, -1, 1)
    for dim, size in enumerate(center.shape):
        rows = np.moveaxis(oriented, dim + 1, 1)
        for lag in (2**power for power in range(12) if 2**power < size):
            name = f"the covariance of elements that are {lag} apart in dim {dim}"
            yield name, 2, mean(rows[:, lag:] * rows[:, :-lag])
