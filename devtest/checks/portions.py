"""The search of ``check_op``, cut into portions that each make one test."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import NoReturn
from unittest import SkipTest

import torch

from devtest import settings
from devtest.case.samples import untracked
from devtest.checks.declarations import require_derivative
from devtest.checks.derive.recipe import FAMILIES
from devtest.checks.findings import Check, OpCheckError, Report
from devtest.checks.judge.precision import unit_of
from devtest.checks.op_check import investigate
from devtest.checks.search import Scope
from devtest.checks.subject import Subject
from devtest.errors import UsageError
from devtest.opinfo.info import OpInfo
from devtest.opinfo.inputs import SampleInput

__unittest = __tracebackhide__ = True

_SECONDS = 60.0
_MUTE = ", since each was empty, NaN or its own reference"


@dataclasses.dataclass(frozen=True)
class Portions:
    """One operator in one dtype. Each check raises ``SkipTest`` if it judged nothing."""

    op: OpInfo
    device: str
    dtype: torch.dtype
    depth: int
    slack: float
    tolerance: float
    """The error that the test's overrides allow in a result of ordinary size."""

    def __post_init__(self) -> None:
        if not (isinstance(self.depth, int) and self.depth >= 0 and self.slack > 0):
            raise UsageError("An OpSuite takes a depth from 0, and slack above 0.")
        if self.op.has_nondeterministic_output:
            raise SkipTest(f"{self.op.full_name} declares has_nondeterministic_output")

    def check_given(self, samples: Iterable[SampleInput]) -> None:
        """Check the results of these inputs as they are."""
        report = self._search(list(samples), families=(), order=0)
        if not report.checked[Check.VALUES]:
            self._skip(f"no result could be judged{_MUTE}", report)

    def check_derived(self, *families: str) -> None:
        """Check the results of the inputs that these kinds of change make of the samples."""
        if not self.depth:
            raise SkipTest("depth is 0, so no input is derived")
        samples = list(self.op.sample_inputs(self.device, self.dtype))
        # Every search starts with the samples, which must not be taken for derived inputs.
        on_samples = self._search(samples, families=(), order=0).checked[Check.VALUES]
        report, kinds = self._search(samples, families, order=0), " or ".join(families)
        if not any(report.inputs[family] for family in families):
            self._skip(f"no input with other {kinds} could be derived and run", report)
        if report.checked[Check.VALUES] <= on_samples:
            self._skip(f"no result for other {kinds} could be judged{_MUTE}", report)

    def check_derivative(self, order: int) -> None:
        """Check the first or second derivative, on the samples and on derived inputs."""
        op, name = self.op, self.op.full_name
        for flag in ("supports_autograd", "supports_gradgrad")[:order]:
            if not getattr(op, flag):
                raise SkipTest(f"{name} declares {flag}=False")
        if self.dtype not in op.supported_backward_dtypes(self.device):
            raise SkipTest(f"{self.dtype} is not among the backward_dtypes of {name}")
        samples = list(op.sample_inputs(self.device, self.dtype, requires_grad=True))
        report = self._search(samples, FAMILIES, order)
        require_derivative(op, samples, order)
        if not report.checked[Check.GRADIENT if order == 1 else Check.SECOND_GRADIENT]:
            self._skip("no derivative could be judged", report)

    def _search(
        self, samples: Sequence[SampleInput], families: Collection[str], order: int
    ) -> Report:
        options = settings.run_options()
        if not samples:
            wanted = "samples" if options.sample is None else f"sample {options.sample}"
            raise SkipTest(f"{self.op.full_name} has no {wanted}")
        unit = unit_of(self.dtype, 1)
        scope = Scope(
            depth=self.depth if families else 0,
            seconds=_SECONDS * max(self.depth, 1),
            families=families,
            orders={order},
            slack=max(self.slack, self.tolerance / unit if unit else 0),
            seed=options.seed,
        )
        subject = Subject.of(self.op, None, None)
        try:
            with untracked():
                return investigate(subject, lambda *_: samples, [self.dtype], self.device, scope)
        except OpCheckError as error:
            if options.sample:
                error.add_note(f"Only sample {options.sample} was drawn. It is number 0 above.")
            raise

    def _skip(self, verdict: str, report: Report) -> NoReturn:
        reasons = [f"{what}: {why}" for what, why in report.not_checked.items()]
        raise SkipTest("; ".join([f"{self.op.full_name}: {verdict}", *reasons]))
