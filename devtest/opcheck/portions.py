"""The search of ``check_op``, cut into portions that each make one test."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn
from unittest import SkipTest

import torch

from devtest._base import settings
from devtest._base.running_test import untracked_samples
from devtest.errors import UsageError
from devtest.numerics.error_models import relative_tolerance
from devtest.opcheck.api import investigate
from devtest.opcheck.checks.declarations import require_derivative
from devtest.opcheck.findings import Check, OpCheckError, Report
from devtest.opcheck.known_failures import Excuses
from devtest.opcheck.operator import OpUnderTest
from devtest.opcheck.scope import Effort, Scope
from devtest.opinfo.dtype_support import PROBED_DTYPES
from devtest.opinfo.info import OpInfo
from devtest.opinfo.ops_decorator import preferred_dtype
from devtest.opinfo.sample_input import SampleInput

__unittest = __tracebackhide__ = True

_MUTE = ", since each was empty, NaN or its own reference"
_LEADING = Effort(samples=3, is_thorough=True, growth=0.15)
# Sums in 16 bits go wrong only at length.
_SHORT_FLOAT = Effort(samples=1, is_thorough=False, growth=0.05)
_OTHER = Effort(samples=1, is_thorough=False, growth=0.015)


@dataclasses.dataclass(frozen=True)
class Portions:
    """One operator in one dtype. Each check raises ``SkipTest`` if it judged nothing."""

    op: OpInfo
    device: str
    dtype: torch.dtype
    excuses: Excuses
    depth: int
    slack: float
    tolerance: float
    """The error that the test's overrides allow in a result of ordinary size."""

    def __post_init__(self) -> None:
        if not (isinstance(self.depth, int) and self.depth >= 0 and self.slack > 0):
            raise UsageError("An OpSuite takes a depth from 0, and slack above 0.")

    def check_given(self, samples: Iterator[SampleInput]) -> None:
        """Check the results of these inputs as they are."""
        report = self._search(self._usable(samples), depth=0)
        if not report.checked[Check.VALUES]:
            self._skip(f"no result could be judged{_MUTE}", report)

    def check_derived(self, portion: str) -> None:
        """Check the results of the inputs that one portion of the plan makes of the samples."""
        if not self.depth:
            raise SkipTest("depth is 0, so no input is derived")
        samples = self._usable(self.op.sample_inputs(self.device, self.dtype))
        report = self._search(samples, portions=[portion], with_samples=False)
        if not report.inputs:
            self._skip(f"no input with other {portion} could be derived and run", report)
        if not report.checked[Check.VALUES]:
            self._skip(f"no result for other {portion} could be judged{_MUTE}", report)

    def check_derivative(self, order: int) -> None:
        """Check the first or second derivative, on the samples and on derived inputs."""
        samples = self._usable(self.op.sample_inputs(self.device, self.dtype, requires_grad=True))
        # In another layout, the same random numbers fall on other elements.
        report = self._search(samples, orders={order}, depth=0 if self.op.is_random else self.depth)
        require_derivative(self.op, samples, order, self.device)
        if not report.checked[Check.GRADIENT if order == 1 else Check.SECOND_GRADIENT]:
            self._skip("no derivative could be judged", report)

    def _usable(self, samples: Iterator[SampleInput]) -> list[SampleInput]:
        if usable := list(self.excuses.supported(samples)):
            return usable
        number = settings.run_config().sample
        wanted = "samples" if number is None else f"sample {number}"
        raise SkipTest(f"{self.op.full_name} has no {wanted}")

    def _search(self, samples: Sequence[SampleInput], **changes: Any) -> Report:
        options, unit = settings.run_config(), relative_tolerance(self.dtype, 1)
        usual = Scope(
            depth=self.depth,
            seconds=math.inf,
            orders={0},
            slack=max(self.slack, self.tolerance / unit if unit else 0),
            seed=options.seed,
            effort=self._effort(),
        )
        subject, scope = OpUnderTest.of(self.op, None, None), dataclasses.replace(usual, **changes)
        try:
            with untracked_samples():
                return investigate(
                    subject, lambda *_: samples, [self.dtype], self.device, scope, self.excuses
                )
        except OpCheckError as error:
            if options.sample:
                error.add_note(f"Only sample {options.sample} was drawn. It is number 0 above.")
            raise

    def _effort(self) -> Effort:
        """The dtypes of an operator mostly share one kernel template, so one gets the most."""
        dtype = self.dtype
        if self.depth > 1 or dtype is preferred_dtype(self.op, self.device):
            return _LEADING
        effort = _SHORT_FLOAT if dtype.is_floating_point and dtype.itemsize <= 2 else _OTHER
        return effort._replace(lap=PROBED_DTYPES.index(dtype) if dtype in PROBED_DTYPES else 0)

    def _skip(self, verdict: str, report: Report) -> NoReturn:
        reasons = [f"{what}: {why}" for what, why in report.not_checked.items()]
        raise SkipTest("; ".join([f"{self.op.full_name}: {verdict}", *reasons]))
