"""A 16-bit kernel is about as accurate on a long input as its torch reference is.

An accumulator or a state that is kept in 16 bits is rounded in every step. Each element may still
be within the tolerance, but the typical error is several times that of one rounding.
"""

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


class ErrorGrowth(Check):
    name = "accumulated error"

    def applies(self, result: CallResult) -> bool:
        is_long = result.call.longest_dim() >= _MIN_LENGTH and result.op.torch_reference is not None
        is_narrow = result.tolerance.is_low_precision and not result.derived.mixed_dtype
        values = result.derived.values
        is_ordinary = not values or values.name in _ORDINARY_VALUES
        return is_long and is_narrow and is_ordinary and not result.is_random

    def run(self, result: CallResult) -> str | None:
        pairs = enumerate(zip(result.outputs, result.oracle.expected, strict=False))
        judged = [
            (index, y, expected)
            for index, (y, expected) in pairs
            if y.is_floating_point() and y.itemsize == 2 and y.numel() >= _MIN_ELEMENTS
            if expected is not None
        ]
        for index, output, expected in judged:
            self._compare(result, index, output, expected)
        return self.name if judged else None

    def _compare(
        self, result: CallResult, index: int, output: torch.Tensor, expected: Array
    ) -> None:
        info, tolerance, error = (
            torch.finfo(output.dtype),
            result.tolerance,
            _error(output, expected),
        )
        scale = max(root_mean_square(expected), info.tiny, *tolerance.floors[index : index + 1])
        if not error > _MAX_ERROR * info.eps * scale * tolerance.slack:
            return
        native = result.oracle.in_same_dtypes or []
        if index >= len(native) or native[index].shape != output.shape:
            return
        if error > _MAX_RATIO_TO_REFERENCE * (shared := _error(native[index], expected)):
            text = (
                f"Output {index} has a typical error of {error:.3g}, where the reference has "
                f"{shared:.3g} in the same dtype. It may round a running value to that dtype."
            )
            raise CheckFailure(self.name, text)


def _error(output: torch.Tensor, expected: Array) -> float:
    difference = as_array(output) - expected
    return root_mean_square(difference) if np.isfinite(difference).all() else np.nan
