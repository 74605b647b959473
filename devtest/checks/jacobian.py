"""A search for one wrong entry of a Jacobian, at the cost of a few calls.

torch's fast gradient check projects the Jacobian on vectors that are all positive, under a
tolerance that grows with their length, so it passes a backward that puts the right values in the
wrong places. Vectors of mixed sign show that. But they also react to kinks and to noise, so a
disagreement is only a lead: it is halved down to a single entry, and that entry is reported if the
function is smooth there and the exhaustive check would reject it too.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

_SEED = 0
_NOISE = 1e-6  # A relative gap that finite differences in float64 stay below.


class Limits(NamedTuple):
    """The step and the tolerances, with the names and defaults of ``torch.autograd.gradcheck``."""

    eps: float = 1e-6
    atol: float = 1e-5
    rtol: float = 1e-3
    nondet_tol: float = 0.0

    def agree(self, value: float, numerical: float) -> bool:
        return abs(value - numerical) <= self.atol + self.rtol * abs(numerical) + self.nondet_tol


def is_checkable(value: Any) -> bool:
    """Say whether this is a plain dense tensor in double precision that requires grad."""
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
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
    u = _direction(sum(map(_width, jacobian.inputs.values())), _SEED + 1)
    v = _direction(len(jacobian.centre), _SEED + 2)
    gradient = jacobian.backward(v)
    numerical = v @ jacobian.slope(u)
    if not abs(gradient @ u - numerical) > limits.atol + _NOISE * abs(numerical):
        return None

    column = _worst_position(u, lambda part: gradient @ part - v @ jacobian.slope(part))
    step = _unit(column, len(u))
    slopes = jacobian.slope(step)
    row = _worst_position(v, lambda part: jacobian.backward(part)[column] - part @ slopes)
    claimed, measured = jacobian.backward(_unit(row, len(v)))[column], slopes[row]
    one_sided = (jacobian.slope(step, 0, reach)[row] for reach in (1, -1, 16, -16))
    if limits.agree(claimed, measured) or not all(limits.agree(s, measured) for s in one_sided):
        return None
    return (
        f"Jacobian mismatch for output {_locate(row, jacobian.outputs)} with respect to input "
        f"{_locate(column, jacobian.inputs)}: autograd gives {claimed:.6g}, "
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

    def backward(self, v: Any) -> Any:
        """Return ``v @ J`` according to autograd."""
        inputs, outputs = list(self.inputs.values()), list(self.outputs.values())
        cotangents = _unflatten(v, outputs)
        return _flatten(
            torch.autograd.grad(
                outputs, inputs, cotangents, retain_graph=True, materialize_grads=True
            )
        )

    def slope(self, u: Any, start: float = -1, stop: float = 1) -> Any:
        """Return ``J @ u`` by the difference between two multiples of the step ``eps * u``."""
        first, last = (self._value_at(u * (self.eps * reach)) for reach in (start, stop))
        return (last - first) / ((stop - start) * self.eps)

    def _value_at(self, offset: Any) -> Any:
        # In place, because the function may reach its inputs through a module or a closure.
        stored = [x.data for x in self.inputs.values()]
        saved = [x.clone() for x in stored]
        try:
            for x, original, shift in zip(stored, saved, _unflatten(offset, stored), strict=True):
                x.copy_(original + shift)
            results = self.run()
            value = _flatten([results[i] for i in self.outputs])
        except (RuntimeError, ValueError):  # The step left the function's domain.
            value = None
        finally:
            for x, original in zip(stored, saved, strict=True):
                x.copy_(original)
        usable = value is not None and value.shape == self.centre.shape
        return value if usable else np.full_like(self.centre, math.nan)


def _worst_position(vector: Any, gap: Callable[[Any], float]) -> int:
    """Narrow ``vector`` to one position, keeping the half whose linear ``gap`` is larger."""
    start, stop = 0, len(vector)
    while stop - start > 1:
        middle = (start + stop) // 2
        halves = np.zeros((2, len(vector)))
        halves[0, start:middle], halves[1, middle:stop] = vector[start:middle], vector[middle:stop]
        in_first = abs(gap(halves[0])) >= abs(gap(halves[1]))
        start, stop = (start, middle) if in_first else (middle, stop)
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


def _locate(position: int, tensors: dict[int, torch.Tensor]) -> str:
    """Word a position in the flat vector as a tensor's number and an index."""
    remaining = iter(tensors.items())
    number, tensor = next(remaining)
    while position >= _width(tensor):
        position -= _width(tensor)
        number, tensor = next(remaining)
    part = ""
    if tensor.is_complex():
        position, is_imaginary = divmod(position, 2)
        part = " (imaginary part)" if is_imaginary else " (real part)"
    index = tuple(map(int, np.unravel_index(position, tuple(tensor.shape))))
    return f"{number} at index {index}{part}"
