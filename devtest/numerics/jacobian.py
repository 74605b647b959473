"""A search for one wrong entry of a Jacobian, at the cost of a few calls.

torch's fast gradient check projects the Jacobian on vectors that are all positive, under a
tolerance that grows with their length, so it passes a backward that puts the right values in the
wrong places. Vectors of mixed sign show that. But they also react to kinks and to noise, so a
disagreement is only a lead: it is halved down to a single entry, and that entry is reported if the
function is smooth there and the exhaustive check would reject it too.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from devtest.compare.host import PLAIN_TENSOR_TYPES

_SEED = 0
_FAR = 16  # A longer step, in which rounding fades, curvature shows and a kink does not grow.
# The step of each attempt, and whether it favours small outputs. There are several because a kink,
# or an error within tolerance, may draw one away, and two wrong entries may cancel along one.
_ATTEMPTS = ((_FAR, False), (1, True), (_FAR, False))
_SMALL = 512  # Rows and columns together, up to which an unexplained lead gets every entry checked.


class Limits(NamedTuple):
    """The step and the tolerances, with the names and defaults of ``torch.autograd.gradcheck``."""

    eps: float = 1e-6
    atol: float = 1e-5
    rtol: float = 1e-3
    nondet_tol: float = 0.0

    def allowed(self, numerical: Any) -> Any:
        return self.atol + self.rtol * abs(numerical) + self.nondet_tol

    def agree(self, value: complex, numerical: complex) -> bool:
        return bool(abs(value - numerical) <= self.allowed(numerical))

    def weights(self, slopes: Any) -> Any:
        """Return factors of at most 1, under which errors at their limits are equally large."""
        allowed = np.nan_to_num(self.allowed(slopes), nan=math.inf) + np.finfo(float).tiny
        return allowed.min() / allowed


def is_checkable(value: Any) -> bool:
    """Say whether this is a plain dense tensor in double precision that requires grad."""
    return (
        type(value) in PLAIN_TENSOR_TYPES
        and value.requires_grad
        and value.dtype in (torch.float64, torch.complex128)
        and value.layout is torch.strided
        and not (value.is_nested or value.is_meta)
        and value.numel() > 0
    )


def random_like(tensors: Sequence[torch.Tensor], seed: int = _SEED) -> list[torch.Tensor]:
    """Return tensors of mixed sign, drawn from a private generator."""
    return _unflatten(_direction(sum(map(_width, tensors)), seed), tensors)


def find_wrong_entry(
    run: Callable[[], Sequence[Any]], inputs: Sequence[Any], limits: Limits
) -> str | None:
    """Describe an entry of the Jacobian of ``run()`` in ``inputs`` that autograd gets wrong.

    Return None if none was found. The inputs are moved in place, and put back exactly.
    """
    if not any(map(is_checkable, inputs)):
        return None
    jacobian = _Jacobian(run, inputs, limits.eps)
    if not jacobian.outputs:
        return None
    unvisited = np.ones(jacobian.width)
    for attempt, (reach, favour_small) in enumerate(_ATTEMPTS):
        u = _direction(jacobian.width, _SEED + 2 * attempt + 1) * unvisited
        v = _direction(len(jacobian.centre), _SEED + 2 * attempt + 2)
        column = _suspect_column(jacobian, u, v, limits, reach, favour_small)
        if column is None:
            continue
        row = _suspect_row(jacobian, column, v, limits)
        if mismatch := _judge_entry(jacobian, row, column, limits):
            return mismatch
        unvisited[column] = 0
    is_small = jacobian.width + len(jacobian.centre) <= _SMALL
    return _sweep(jacobian, limits) if is_small and not unvisited.all() else None


def _suspect_column(
    jacobian: "_Jacobian", u: Any, v: Any, limits: Limits, reach: int, favour_small: bool
) -> int | None:
    """Find the input that adds most to the disagreement about ``v @ J @ u``, if there is any."""
    slope = partial(jacobian.slope, start=-reach, stop=reach)
    slopes = slope(u)
    if favour_small:
        v = v * limits.weights(slopes)
    gradient = jacobian.backward(v)
    if (broken := ~np.isfinite(gradient) & (u != 0)).any():
        return int(broken.argmax())
    gradient = np.where(u != 0, gradient, 0)
    gap = gradient @ u - v @ slopes
    if abs(gap) <= limits.atol / (8 * reach):  # One wrong entry adds at least atol / 4.
        return None
    return _worst_position(u, gap, lambda part: gradient @ part - v @ slope(part))


def _suspect_row(jacobian: "_Jacobian", column: int, v: Any, limits: Limits) -> int:
    """Find the output at which a column is furthest beyond its tolerance."""
    central = jacobian.column(column)

    def gap(part: Any) -> Any:
        return jacobian.pick(jacobian.backward(part), column) - part @ np.where(part, central, 0)

    v = v * limits.weights(central)
    return _worst_position(v, gap(v), gap)


def _sweep(jacobian: "_Jacobian", limits: Limits) -> str | None:
    """Judge the worst entry of every column, which errors within tolerance may have drowned."""
    claims = np.array([jacobian.backward(row) for row in np.eye(len(jacobian.centre))]).T
    for column in range(jacobian.width):
        central = jacobian.column(column)
        excess = abs(jacobian.pick(claims, column) - central) - limits.allowed(central)
        row = int(excess.argmax())
        if excess[row] > 0 and (mismatch := _judge_entry(jacobian, row, column, limits)):
            return mismatch
    return None


def _judge_entry(jacobian: "_Jacobian", row: int, column: int, limits: Limits) -> str | None:
    """Word an entry that is beyond its tolerance, unless the function is not smooth there."""
    central = jacobian.column(column)
    claimed = jacobian.pick(jacobian.backward(_unit(row, len(central))), column)
    if limits.agree(claimed, measured := central[row]):
        return None
    right, far_right, far_left = (jacobian.column(column, 0, reach) for reach in (1, _FAR, -_FAR))
    bend = (far_right - far_left) / (2 * _FAR)
    roughness = np.maximum(abs(right - bend - central), abs((far_right + far_left) / 2 - central))
    rough = ~(roughness <= limits.allowed(central))
    # In the middle of a tie an entry is flat on both sides, and the kink is in other rows.
    if rough[row] or (roughness[rough] > abs(claimed - measured) / 4).any():
        return None
    output, part = _locate(row, jacobian.outputs)
    return (
        f"Jacobian mismatch for output {output}{part} with respect to input "
        f"{_locate(column, jacobian.inputs)[0]}: autograd gives {claimed:.6g}, "
        f"but finite differences give {measured:.6g}."
    )


class _Jacobian:
    """Products with the Jacobian, over the checkable inputs and outputs as flat real vectors."""

    def __init__(self, run: Callable[[], Sequence[Any]], inputs: Sequence[Any], eps: float) -> None:
        self.run, self.eps = run, eps
        positions = {id(x): i for i, x in reversed(list(enumerate(inputs))) if is_checkable(x)}
        self.inputs = {i: inputs[i] for i in sorted(positions.values())}
        self.outputs = {i: y for i, y in enumerate(run()) if is_checkable(y)}
        self.centre = _flatten(list(self.outputs.values()))
        self.originals = [x.detach().clone() for x in self.inputs.values()]
        self.width = sum(map(_width, self.inputs.values()))

    def column(self, column: int, start: float = -1, stop: float = 1) -> Any:
        """Return the slopes of all outputs in one input element."""
        return self._joined(column, lambda c: self.slope(_unit(c, self.width), start, stop))

    def pick(self, gradient: Any, column: int) -> Any:
        """Return a gradient's value for one input element."""
        return self._joined(column, gradient.__getitem__)

    def _joined(self, column: int, value_at: Callable[[int], Any]) -> Any:
        # The exhaustive check takes the slopes in both parts of a complex input as one number.
        _, tensor, offset = _owner(column, self.inputs)
        if not tensor.is_complex():
            return value_at(column)
        real = column - offset % 2
        return value_at(real) + 1j * value_at(real + 1)

    def backward(self, v: Any) -> Any:
        """Return ``v @ J`` according to autograd."""
        inputs, outputs = list(self.inputs.values()), list(self.outputs.values())
        cotangents = _unflatten(v, outputs)
        return _flatten(
            torch.autograd.grad(
                outputs, inputs, cotangents, retain_graph=True, materialize_grads=True
            )
        )

    def slope(self, u: Any, start: float, stop: float) -> Any:
        """Return ``J @ u`` by the difference between two multiples of the step ``eps * u``."""
        # In place, because the function may reach its inputs through a module or a closure.
        stored = [x.data for x in self.inputs.values()]
        moves = list(zip(stored, self.originals, _unflatten(u, stored), strict=True))
        values = []
        try:
            for reach in (start, stop):
                for x, original, shift in moves:
                    x.copy_(original.add(shift, alpha=self.eps * reach))
                values.append(self._value())
        finally:
            for x, original, _ in moves:
                x.copy_(original)
        return (values[1] - values[0]) / ((stop - start) * self.eps)

    def _value(self) -> Any:
        try:
            results = self.run()
            value = _flatten([results[i] for i in self.outputs])
        except (RuntimeError, ValueError):  # The step left the function's domain.
            value = None
        usable = value is not None and value.shape == self.centre.shape
        return value if usable else np.full_like(self.centre, math.nan)


def _worst_position(vector: Any, total: complex, gap: Callable[[Any], complex]) -> int:
    """Narrow ``vector`` to one position, keeping the half whose linear ``gap`` is larger.

    ``total`` is the gap of the whole. A NaN counts as the largest.
    """

    def gap_in(start: int, stop: int) -> complex:
        part = np.zeros(len(vector))
        part[start:stop] = vector[start:stop]
        return gap(part)

    start, stop = 0, len(vector)
    while stop - start > 1:
        middle = (start + stop) // 2
        first = gap_in(start, middle)
        second = total - first
        if not np.isfinite(first) or abs(first) >= abs(second):
            stop, total = middle, first
        else:
            start, total = middle, second
    return start


def _direction(size: int, seed: int) -> Any:
    """Return values of either sign, none so near zero as to hide its position."""
    values = np.random.default_rng(seed).uniform(-0.5, 0.5, size)
    return values + np.copysign(0.5, values)


def _unit(position: int, size: int) -> Any:
    return np.eye(1, size, position)[0]


def _width(tensor: torch.Tensor) -> int:
    return tensor.numel() * (2 if tensor.is_complex() else 1)


def _flatten(tensors: Sequence[torch.Tensor]) -> Any:
    arrays = [np.ravel(t.detach().to_dense().numpy(force=True)).view(np.float64) for t in tensors]
    return np.concatenate([np.empty(0), *arrays])


def _unflatten(vector: Any, like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    tensors, start = [], 0
    for model in like:
        # Copied while real: torch crashes on a complex128 array that is not aligned to 16 bytes.
        piece = torch.tensor(vector[start : start + _width(model)], device=model.device)
        tensors.append(piece.view(model.dtype).view(model.shape))
        start += _width(model)
    return tensors


def _owner(position: int, tensors: dict[int, torch.Tensor]) -> tuple[int, torch.Tensor, int]:
    """Return the numbered tensor that holds a position of the flat vector, and the offset in it."""
    for number, tensor in tensors.items():
        if position < _width(tensor):
            return number, tensor, position
        position -= _width(tensor)
    raise IndexError(position)


def _locate(position: int, tensors: dict[int, torch.Tensor]) -> tuple[str, str]:
    """Word a position in the flat vector: a tensor's number and an index, then the part."""
    number, tensor, offset = _owner(position, tensors)
    part = ""
    if tensor.is_complex():
        offset, is_imaginary = divmod(offset, 2)
        part = " (imaginary part)" if is_imaginary else " (real part)"
    index = tuple(map(int, np.unravel_index(offset, tuple(tensor.shape))))
    return f"{number} at index {index}", part
