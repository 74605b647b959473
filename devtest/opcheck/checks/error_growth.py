"""A 16-bit kernel is about as accurate on a long input as its torch reference is.

An accumulator or a state that is kept in 16 bits is rounded in every step. Each element may still
be within the tolerance, but the typical error is several times that of one rounding. And positions
that are rounded to 16 bits spoil the small outputs, which the large ones elsewhere would hide.
"""

from typing import Any

import numpy as np
import torch

from devtest.compare.host import Array
from devtest.numerics.error_models import root_mean_square
from devtest.opcheck.checks.interface import CallResult, Check
from devtest.opcheck.findings import CheckFailure
from devtest.opcheck.reference import as_array
from devtest.tensors.edge_cases import SCALED_DOWN

_ORDINARY_VALUES = ("all positive", SCALED_DOWN)
_MIN_LENGTH = 256
_MIN_ELEMENTS = 8
# In units of the dtype's eps. One rounding gives about 0.2, and a chain of five about 0.5.
_MAX_ERROR = 0.8
_MAX_RATIO_TO_REFERENCE = 4
_WINDOW = 32
_MAX_ERROR_IN_WINDOW = 8


class ErrorGrowth(Check):
    name = "accumulated error"
    orders = (0, 1)

    def applies(self, result: CallResult) -> bool:
        derived = result.derived
        is_long = result.call.longest_dim() >= _MIN_LENGTH and result.op.torch_reference is not None
        is_narrow = result.tolerance.is_low_precision and not derived.mixed_dtype
        is_ordinary = not derived.values or derived.values.name in _ORDINARY_VALUES
        # With cotangents of both signs, a gradient may be small by cancellation.
        is_stable = not result.order or derived.positive_cotangent
        return is_long and is_narrow and is_ordinary and is_stable and not result.is_random

    def run(self, result: CallResult) -> str | None:
        pairs = enumerate(zip(result.outputs, result.oracle.expected, strict=False))
        judged = [
            (index, y, expected)
            for index, (y, expected) in pairs
            if y.is_floating_point() and y.itemsize == 2 and expected is not None
            if (_is_long_sum(result, expected) if result.order else y.numel() >= _MIN_ELEMENTS)
        ]
        for index, output, expected in judged:
            self._compare(result, index, output, expected)
        return self.name if judged else None

    def _compare(
        self, result: CallResult, index: int, output: torch.Tensor, expected: Array
    ) -> None:
        info, tolerance = torch.finfo(output.dtype), result.tolerance
        floor = max([info.tiny, *tolerance.floors[index : index + 1]])
        unit, error = info.eps * tolerance.slack, as_array(output) - expected
        if not np.isfinite(error).all():
            return
        if root_mean_square(error) > _MAX_ERROR * unit * max(root_mean_square(expected), floor):
            self._blame(result, index, (...,), "It may round a running value to that dtype.")
        if result.order or expected.ndim == 0 or expected.shape[-1] < _MIN_LENGTH:
            return
        inputs = (result.call.tensors[slot].magnitude for slot in result.call.inexact_slots())
        scales = _by_window(expected) + max(min(floor, max(inputs)), info.tiny)
        if (ratios := _by_window(error) / scales).max() > _MAX_ERROR_IN_WINDOW * unit:
            *row, window = np.unravel_index(ratios.argmax(), ratios.shape)
            end = expected.shape[-1] % _WINDOW + (int(window) + 1) * _WINDOW
            cause = f"That is in elements {end - _WINDOW} to {end - 1} of a row, which are small."
            self._blame(result, index, (*row, slice(end - _WINDOW, end)), cause)

    def _blame(self, result: CallResult, index: int, part: tuple[Any, ...], cause: str) -> None:
        """Fail, unless the reference has a similar error in that part of the output."""
        oracle, output = result.oracle, result.outputs[index]
        native = oracle.in_same_dtypes or []
        if index >= len(native) or native[index].shape != output.shape:
            return
        error, shared = (
            (as_array(y) - oracle.expected[index])[part] for y in (output, native[index])
        )
        size, shared_size = root_mean_square(error), root_mean_square(shared)
        if np.isfinite(shared).all() and size > _MAX_RATIO_TO_REFERENCE * shared_size:
            text = (
                f"{oracle.name_of(index)} has a typical error of {size:.3g}, where the reference "
                f"has {shared_size:.3g} in the same dtype. {cause}"
            )
            raise CheckFailure(self.name, text)


def _is_long_sum(result: CallResult, gradient: Array) -> bool:
    """Return whether a gradient, such as that of a bias, adds up many terms of one sign."""
    terms = max(shape.numel() for shape in result.call.shapes()) // max(gradient.size, 1)
    return terms >= _MIN_LENGTH and gradient.size > 1 and bool((gradient > 0).all())


def _by_window(values: Array) -> Array:
    """Return the root mean square of each window of a row. The last ends where the row does."""
    whole = values[..., values.shape[-1] % _WINDOW :]
    windows = whole.reshape(*values.shape[:-1], -1, _WINDOW)
    return np.asarray(np.linalg.norm(windows, axis=-1) / _WINDOW**0.5)
