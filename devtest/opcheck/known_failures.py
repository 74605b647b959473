"""The failures of one test that are not the verdict: known defects, and what a device lacks."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import SkipTest

import torch
from torch.utils._pytree import tree_leaves

from devtest._base.events import UnsupportedReason
from devtest.errors import KnownFailure, UsageError
from devtest.opinfo.dtype_support import headline, is_missing_kernel_error, lack_of_support
from devtest.opinfo.info import OpInfo
from devtest.opinfo.sample_input import SampleInput

__unittest = __tracebackhide__ = True


class Excuses:
    """What one test of one operator sets aside, so that it can go on and judge the rest."""

    def __init__(self, op: OpInfo, test: str, device: str, dtype: torch.dtype | None) -> None:
        self._op, self._device = op, device
        self._defects = [each for each in op.defects if each.concerns(test, device, dtype)]
        self._shown: dict[str, str] = {}
        self._lacking: str | None = None

    @property
    def has_defects(self) -> bool:
        return bool(self._defects)

    def cover(self, text: str, args: Sequence[Any], kwargs: Mapping[str, Any], order: int) -> bool:
        """Say whether a failure in this derivative is a known defect, and if so note it."""
        for defect in self._defects:
            if order >= defect.derivative and defect.explains(text, args, kwargs):
                self._shown.setdefault(defect.reason, text)
                return True
        return False

    def cover_error(self, error: Exception, sample: SampleInput) -> bool:
        """The same for what a check of one sample raised. A missing kernel is covered too."""
        cause = error.__cause__ or error
        if not self._op.has_verified_dtypes(self._device) and is_missing_kernel_error(cause):
            self._lacking = self._lacking or headline(cause)
            return True
        arguments = (sample.input, *sample.args), sample.kwargs
        order = int(any(getattr(x, "requires_grad", False) for x in tree_leaves(arguments)))
        return not isinstance(error, UsageError) and self.cover(str(error), *arguments, order)

    def supported(self, samples: Iterator[SampleInput]) -> Iterator[SampleInput]:
        """Leave out the samples for which an unverified device says that it has no kernel."""
        is_trusted = self._op.has_verified_dtypes(self._device)
        for sample in samples:
            if not is_trusted and (lacking := lack_of_support(self._op, sample)):
                self._lacking = self._lacking or lacking
            else:
                yield sample

    def conclude(self) -> None:
        """End a test that has not failed, if it cannot count as passed."""
        if self._shown:
            parts = (f"{reason}\n{_first_lines(text)}" for reason, text in self._shown.items())
            raise KnownFailure("\n\n".join(parts))
        if self._lacking:
            raise SkipTest(UnsupportedReason.because(self._lacking))


def _first_lines(text: str) -> str:
    return re.sub(r"(?m)^", "   ", "\n".join(text.splitlines()[:6]))
