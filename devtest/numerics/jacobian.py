"""A search for one wrong entry of a Jacobian, which needs only a few calls.

torch's fast gradient check projects the Jacobian on vectors that are all positive, with a tolerance
that grows with their length. So it passes a backward that puts the right values in the wrong
places. Vectors of mixed sign reveal that, but they also react to kinks and to noise. A disagreement
is therefore bisected down to a single entry, which is reported only if the function is smooth there
and the exhaustive check would reject it too.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from devtest.compare.host import PLAIN_TENSOR_TYPES

# A multiple of the step. A longer step has less rounding error and more error from curvature, but
# the error from a kink stays the same.
_LONG_STEP = 16
# For each attempt, its multiple of the step and whether it gives more weight to small outputs.
# One attempt may be misled by a kink or an error within tolerance, or two errors may cancel in it.
_ATTEMPTS = ((_LONG_STEP, False), (1, True), (_LONG_STEP, False))
# Up to this many rows plus columns, an unexplained disagreement leads to a check of every entry.
_MAX_EXHAUSTIVE_SIZE = 512
_PART_LABELS = {None: "", 0: " (real part)", 1: " (imaginary part)"}


class GradcheckTolerance(NamedTuple):
    """The step and the tolerances, with the names and defaults of ``torch.autograd.gradcheck``."""

    eps: float = 1e-6
    atol: float = 1e-5
    rtol: float = 1e-3
    nondet_tol: float = 0.0

    def allowed(self, numerical: Any) -> Any:
        return self.atol + self.rtol * abs(numerical) + self.nondet_tol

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


def find_wrong_entry(
    run: Callable[[], Sequence[Any]], inputs: Sequence[Any], tolerance: GradcheckTolerance
) -> str | None:
    """Describe an entry of the Jacobian of ``run()`` in ``inputs`` that autograd gets wrong.

    Return None if none was found. The inputs are perturbed in place, and restored exactly.
    """
    if not any(map(is_checkable, inputs)):
        return None
    search = _JacobianSearch(run, inputs, tolerance)
    if not search.outputs:
        return None
    unvisited = np.ones(search.width)
    for attempt, (steps, favor_small) in enumerate(_ATTEMPTS):
        u = _direction(search.width, seed=2 * attempt + 1) * unvisited
        v = _direction(len(search.center), seed=2 * attempt + 2)
        if (column := search.suspect_column(u, v, steps, favor_small)) is not None:
            if mismatch := search.confirm_entry(search.suspect_row(column, v), column):
                return mismatch
            unvisited[column] = 0
    is_small = search.width + len(search.center) <= _MAX_EXHAUSTIVE_SIZE
    return search.check_every_column() if is_small and not unvisited.all() else None


class _JacobianSearch:
    """The steps of the search. The checkable inputs and outputs are treated as flat real vectors.

    A column of the Jacobian ``J`` belongs to one input element, and a row to one output element.
    """

    def __init__(
        self, run: Callable[[], Sequence[Any]], inputs: Sequence[Any], tolerance: GradcheckTolerance
    ) -> None:
        self.run, self.tolerance = run, tolerance
        positions = {id(x): i for i, x in reversed(list(enumerate(inputs))) if is_checkable(x)}
        self.inputs = {i: inputs[i] for i in sorted(positions.values())}
        self.outputs = {i: y for i, y in enumerate(run()) if is_checkable(y)}
        self.center = _flatten(self.outputs.values())
        self.originals = [x.detach().clone() for x in self.inputs.values()]
        self.width = sum(map(_real_size, self.inputs.values()))

    def suspect_column(self, u: Any, v: Any, steps: int, favor_small: bool) -> int | None:
        """Find the input that adds most to the disagreement about ``v @ J @ u``, if any does."""
        slopes = self.slope(u, -steps, steps)
        if favor_small:
            v = v * self.tolerance.weights(slopes)
        gradient = np.where(u != 0, self.backward(v), 0)
        if (broken := ~np.isfinite(gradient)).any():
            return int(broken.argmax())
        gap = gradient @ u - v @ slopes
        if abs(gap) <= self.tolerance.atol / (8 * steps):  # One wrong entry adds at least atol / 4.
            return None
        return _bisect(u, gap, lambda part: gradient @ part - v @ self.slope(part, -steps, steps))

    def suspect_row(self, column: int, v: Any) -> int:
        """Find the output at which a column is furthest beyond its tolerance."""
        central = self.column(column)

        def gap(part: Any) -> Any:
            return self.element(self.backward(part), column) - part @ np.where(part, central, 0)

        v = v * self.tolerance.weights(central)
        return _bisect(v, gap(v), gap)

    def check_every_column(self) -> str | None:
        """Check the worst entry of each column, which errors within tolerance may have hidden."""
        analytical = np.array([self.backward(row) for row in np.eye(len(self.center))]).T
        for column in range(self.width):
            central = self.column(column)
            errors = abs(self.element(analytical, column) - central)
            excess = errors - self.tolerance.allowed(central)
            if excess.max() > 0 and (mismatch := self.confirm_entry(int(excess.argmax()), column)):
                return mismatch
        return None

    def confirm_entry(self, row: int, column: int) -> str | None:
        """Describe an entry that exceeds its tolerance, unless the function is not smooth there."""
        central = self.column(column)
        analytical = self.element(self.backward(_unit(row, len(central))), column)
        error, allowed = abs(analytical - central[row]), self.tolerance.allowed(central)
        if error <= allowed[row]:
            return None
        right, far_right, far_left = (
            self.column(column, 0, steps) for steps in (1, _LONG_STEP, -_LONG_STEP)
        )
        bend, far_central = (far_right - far_left) / (2 * _LONG_STEP), (far_right + far_left) / 2
        roughness = np.maximum(abs(right - bend - central), abs(far_central - central))
        rough = ~(roughness <= allowed)
        # At a tie, this row may be flat on both sides while another row has the kink.
        if rough[row] or (roughness[rough] > error / 4).any():
            return None
        output, part = _locate(row, self.outputs)
        return (
            f"Jacobian mismatch for output {output}{_PART_LABELS[part]} with respect to input "
            f"{_locate(column, self.inputs)[0]}: autograd gives {analytical:.6g}, "
            f"but finite differences give {central[row]:.6g}."
        )

    def column(self, column: int, start: float = -1, stop: float = 1) -> Any:
        """Return the slopes of all outputs in one input element."""
        return self._per_element(column, lambda c: self.slope(_unit(c, self.width), start, stop))

    def element(self, gradient: Any, column: int) -> Any:
        """Return a gradient's value for one input element."""
        return self._per_element(column, gradient.__getitem__)

    def _per_element(self, column: int, value_at: Callable[[int], Any]) -> Any:
        # Like torch's exhaustive check, combine the two slopes of a complex input into one number.
        _, part = _locate(column, self.inputs)
        if part is None:
            return value_at(column)
        return value_at(column - part) + 1j * value_at(column - part + 1)

    def backward(self, v: Any) -> Any:
        """Return ``v @ J`` according to autograd."""
        inputs, outputs = list(self.inputs.values()), list(self.outputs.values())
        gradients = torch.autograd.grad(
            outputs, inputs, _unflatten(v, outputs), retain_graph=True, materialize_grads=True
        )
        return _flatten(gradients)

    def slope(self, u: Any, start: float, stop: float) -> Any:
        """Return ``J @ u`` by the difference between two multiples of the step ``eps * u``."""
        # In place, because the function may reach its inputs through a module or a closure.
        stored = [x.data for x in self.inputs.values()]
        moves = list(zip(stored, self.originals, _unflatten(u, stored), strict=True))
        values = []
        try:
            for steps in (start, stop):
                for x, original, shift in moves:
                    x.copy_(original.add(shift, alpha=self.tolerance.eps * steps))
                values.append(self._value())
        finally:
            for x, original, _ in moves:
                x.copy_(original)
        return (values[1] - values[0]) / ((stop - start) * self.tolerance.eps)

    def _value(self) -> Any:
        """Return the outputs, or NaNs if the step has left the function's domain."""
        with contextlib.suppress(RuntimeError, ValueError):
            results = self.run()
            if len(value := _flatten(results[i] for i in self.outputs)) == len(self.center):
                return value
        return np.full_like(self.center, math.nan)


def _bisect(vector: Any, total: complex, gap: Callable[[Any], complex]) -> int:
    """Narrow ``vector`` to one position, keeping the half whose linear ``gap`` is larger.

    ``total`` is the gap of the whole. A NaN counts as the largest.
    """
    start, stop = 0, len(vector)
    while stop - start > 1:
        middle, first_half = (start + stop) // 2, np.zeros(len(vector))
        first_half[start:middle] = vector[start:middle]
        first = gap(first_half)
        if not np.isfinite(first) or abs(first) >= abs(total - first):
            stop, total = middle, first
        else:
            start, total = middle, total - first
    return start


def _direction(size: int, seed: int) -> Any:
    """Return random values of either sign, with magnitudes from 0.5 to 1."""
    values = np.random.default_rng(seed).uniform(-0.5, 0.5, size)
    return values + np.copysign(0.5, values)


def _unit(position: int, size: int) -> Any:
    return np.eye(1, size, position)[0]


def _real_size(tensor: torch.Tensor) -> int:
    return tensor.numel() * (2 if tensor.is_complex() else 1)


def _flatten(tensors: Iterable[torch.Tensor]) -> Any:
    arrays = [np.ravel(t.detach().to_dense().numpy(force=True)).view(np.float64) for t in tensors]
    return np.concatenate([np.empty(0), *arrays])


def _unflatten(vector: Any, like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    tensors, start = [], 0
    for tensor in like:
        # Copied while real: torch crashes on a complex128 array that is not aligned to 16 bytes.
        piece = torch.tensor(vector[start : start + _real_size(tensor)], device=tensor.device)
        tensors.append(piece.view(tensor.dtype).view(tensor.shape))
        start += _real_size(tensor)
    return tensors


def _locate(position: int, tensors: dict[int, torch.Tensor]) -> tuple[str, int | None]:
    """Describe a position in the flat vector by the number of its tensor and its index there.

    Also return which part of a complex number it is: 0 or 1, or None in a real tensor.
    """
    for number, tensor in tensors.items():
        if position < _real_size(tensor):
            offset, part = divmod(position, 2) if tensor.is_complex() else (position, None)
            index = tuple(map(int, np.unravel_index(offset, tuple(tensor.shape))))
            return f"{number} at index {index}", part
        position -= _real_size(tensor)
    raise IndexError(position)
