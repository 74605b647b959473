"""A search for one wrong entry of a Jacobian, which needs only a few calls.

torch's fast gradient check projects the Jacobian on vectors that are all positive, with a tolerance
that grows with their length. So it passes a backward that puts the right values in the wrong
places. Vectors of mixed sign reveal that, but they also react to kinks and to noise. A disagreement
is therefore bisected down to a single entry, which is reported only if the function is smooth there
and the exhaustive check would reject it too.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from devtest.compare.host import PLAIN_TENSOR_TYPES

_SEED = 0
# A multiple of the step, at which rounding matters less, curvature more, and a kink the same.
_LONG_STEP = 16
# For each attempt, its multiple of the step and whether it gives more weight to small outputs.
# One attempt may be misled by a kink or an error within tolerance, or two errors may cancel in it.
_ATTEMPTS = ((_LONG_STEP, False), (1, True), (_LONG_STEP, False))
# Up to this many rows plus columns, an unexplained disagreement leads to a check of every entry.
_MAX_EXHAUSTIVE_SIZE = 512


class GradcheckTolerance(NamedTuple):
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
        """Return factors of at most 1 that make the allowed error the same for every slope."""
        allowed = np.nan_to_num(self.allowed(slopes), nan=math.inf) + np.finfo(float).tiny
        return allowed.min() / allowed


def is_checkable(value: Any) -> bool:
    """Return whether this is a plain dense tensor in double precision that requires grad."""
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
    run: Callable[[], Sequence[Any]], inputs: Sequence[Any], tolerance: GradcheckTolerance
) -> str | None:
    """Describe an entry of the Jacobian of ``run()`` in ``inputs`` that autograd gets wrong.

    Return None if none was found. The inputs are perturbed in place, and restored exactly.
    """
    if not any(map(is_checkable, inputs)):
        return None
    jacobian = _Jacobian(run, inputs, tolerance.eps)
    if not jacobian.outputs:
        return None
    unvisited = np.ones(jacobian.width)
    for attempt, (steps, favor_small) in enumerate(_ATTEMPTS):
        u = _direction(jacobian.width, _SEED + 2 * attempt + 1) * unvisited
        v = _direction(len(jacobian.center), _SEED + 2 * attempt + 2)
        column = _suspect_column(jacobian, u, v, tolerance, steps, favor_small)
        if column is None:
            continue
        row = _suspect_row(jacobian, column, v, tolerance)
        if mismatch := _confirm_entry(jacobian, row, column, tolerance):
            return mismatch
        unvisited[column] = 0
    is_small = jacobian.width + len(jacobian.center) <= _MAX_EXHAUSTIVE_SIZE
    return _check_every_column(jacobian, tolerance) if is_small and not unvisited.all() else None


def _suspect_column(
    jacobian: "_Jacobian",
    u: Any,
    v: Any,
    tolerance: GradcheckTolerance,
    steps: int,
    favor_small: bool,
) -> int | None:
    """Find the input that adds most to the disagreement about ``v @ J @ u``, if there is any."""
    slope = partial(jacobian.slope, start=-steps, stop=steps)
    slopes = slope(u)
    if favor_small:
        v = v * tolerance.weights(slopes)
    gradient = jacobian.backward(v)
    if (broken := ~np.isfinite(gradient) & (u != 0)).any():
        return int(broken.argmax())
    gradient = np.where(u != 0, gradient, 0)
    gap = gradient @ u - v @ slopes
    if abs(gap) <= tolerance.atol / (8 * steps):  # One wrong entry adds at least atol / 4.
        return None
    return _worst_position(u, gap, lambda part: gradient @ part - v @ slope(part))


def _suspect_row(jacobian: "_Jacobian", column: int, v: Any, tolerance: GradcheckTolerance) -> int:
    """Find the output at which a column is furthest beyond its tolerance."""
    central = jacobian.column(column)

    def gap(part: Any) -> Any:
        return jacobian.pick(jacobian.backward(part), column) - part @ np.where(part, central, 0)

    v = v * tolerance.weights(central)
    return _worst_position(v, gap(v), gap)


def _check_every_column(jacobian: "_Jacobian", tolerance: GradcheckTolerance) -> str | None:
    """Check the worst entry of each column, which errors within tolerance may have hidden."""
    analytical = np.array([jacobian.backward(row) for row in np.eye(len(jacobian.center))]).T
    for column in range(jacobian.width):
        central = jacobian.column(column)
        excess = abs(jacobian.pick(analytical, column) - central) - tolerance.allowed(central)
        row = int(excess.argmax())
        if excess[row] > 0 and (mismatch := _confirm_entry(jacobian, row, column, tolerance)):
            return mismatch
    return None


def _confirm_entry(
    jacobian: "_Jacobian", row: int, column: int, tolerance: GradcheckTolerance
) -> str | None:
    """Describe an entry that exceeds its tolerance, unless the function is not smooth there."""
    central = jacobian.column(column)
    analytical = jacobian.pick(jacobian.backward(_unit(row, len(central))), column)
    if tolerance.agree(analytical, numerical := central[row]):
        return None
    right, far_right, far_left = (
        jacobian.column(column, 0, steps) for steps in (1, _LONG_STEP, -_LONG_STEP)
    )
    bend = (far_right - far_left) / (2 * _LONG_STEP)
    roughness = np.maximum(abs(right - bend - central), abs((far_right + far_left) / 2 - central))
    rough = ~(roughness <= tolerance.allowed(central))
    # In the middle of a tie an entry is flat on both sides, and the kink is in other rows.
    if rough[row] or (roughness[rough] > abs(analytical - numerical) / 4).any():
        return None
    output, part = _locate(row, jacobian.outputs)
    return (
        f"Jacobian mismatch for output {output}{part} with respect to input "
        f"{_locate(column, jacobian.inputs)[0]}: autograd gives {analytical:.6g}, "
        f"but finite differences give {numerical:.6g}."
    )


class _Jacobian:
    """Products with the Jacobian, over the checkable inputs and outputs as flat real vectors."""

    def __init__(self, run: Callable[[], Sequence[Any]], inputs: Sequence[Any], eps: float) -> None:
        self.run, self.eps = run, eps
        positions = {id(x): i for i, x in reversed(list(enumerate(inputs))) if is_checkable(x)}
        self.inputs = {i: inputs[i] for i in sorted(positions.values())}
        self.outputs = {i: y for i, y in enumerate(run()) if is_checkable(y)}
        self.center = _flatten(list(self.outputs.values()))
        self.originals = [x.detach().clone() for x in self.inputs.values()]
        self.width = sum(map(_width, self.inputs.values()))

    def column(self, column: int, start: float = -1, stop: float = 1) -> Any:
        """Return the slopes of all outputs in one input element."""
        return self._per_element(column, lambda c: self.slope(_unit(c, self.width), start, stop))

    def pick(self, gradient: Any, column: int) -> Any:
        """Return a gradient's value for one input element."""
        return self._per_element(column, gradient.__getitem__)

    def _per_element(self, column: int, value_at: Callable[[int], Any]) -> Any:
        # The exhaustive check takes the slopes in both parts of a complex input as one number.
        _, tensor, offset = _tensor_at(column, self.inputs)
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
        # In place, because the function may steps its inputs through a module or a closure.
        stored = [x.data for x in self.inputs.values()]
        moves = list(zip(stored, self.originals, _unflatten(u, stored), strict=True))
        values = []
        try:
            for steps in (start, stop):
                for x, original, shift in moves:
                    x.copy_(original.add(shift, alpha=self.eps * steps))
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
        usable = value is not None and value.shape == self.center.shape
        return value if usable else np.full_like(self.center, math.nan)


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
    """Return random values of either sign, none so small that its position would not count."""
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


def _tensor_at(position: int, tensors: dict[int, torch.Tensor]) -> tuple[int, torch.Tensor, int]:
    """Return the numbered tensor that holds a position of the flat vector, and the offset in it."""
    for number, tensor in tensors.items():
        if position < _width(tensor):
            return number, tensor, position
        position -= _width(tensor)
    raise IndexError(position)


def _locate(position: int, tensors: dict[int, torch.Tensor]) -> tuple[str, str]:
    """Describe a position in the flat vector: the tensor and index, and the complex part."""
    number, tensor, offset = _tensor_at(position, tensors)
    part = ""
    if tensor.is_complex():
        offset, is_imaginary = divmod(offset, 2)
        part = " (imaginary part)" if is_imaginary else " (real part)"
    index = tuple(map(int, np.unravel_index(offset, tuple(tensor.shape))))
    return f"{number} at index {index}", part
