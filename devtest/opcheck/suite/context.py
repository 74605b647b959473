"""What each test of ``OpSuite`` passes to its check: the operator, and its known failures."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import SkipTest

from devtest._base.running_test import RunningTest
from devtest.core.testcase import TestCase
from devtest.errors import KnownFailure, UsageError
from devtest.opcheck.call import Arguments
from devtest.opcheck.findings import CheckFailure
from devtest.opcheck.inputs.derived import DerivedInput
from devtest.opcheck.memory import materialize
from devtest.opinfo.dtype_support import KernelProbe
from devtest.opinfo.info import OpInfo
from devtest.opinfo.sample_input import SampleInput
from devtest.tensors.tree import tensor_leaves

__unittest = __tracebackhide__ = True


class OpTestContext:
    """One running test of an operator. Its ``dtype`` is None if the test takes none.

    A known failure is a declared defect of the operator, or a kernel that the device lacks. The
    context records it, so that the test can go on to check the other inputs.
    """

    def __init__(self, case: TestCase, name: str, op: OpInfo, device: str, dtype: Any) -> None:
        self.case, self.op, self.device, self.dtype = case, op, device, dtype
        self.comparisons: list[bool] = []
        """For each comparison of two calls, whether the results held anything but NaN."""
        self._defects = [each for each in op.defects if each.concerns(name, device, dtype)]
        self._probe = KernelProbe(op, device)
        self._seen: dict[str, str] = {}
        """The text to report for each defect that occurred, by the defect's reason."""

    @property
    def minimum_tolerance(self) -> float:
        """The error that the test's overrides and an expectations file allow in any case."""
        # An override replaces the minimum that an expectations file set, so that is applied again.
        floor = RunningTest.current.tolerance_floor
        floors = (floor.atol, floor.rtol) if floor else ()
        return max(self.case.precision, self.case.rel_tol, *floors)

    def samples(self, grad: bool = False) -> Iterator[SampleInput]:
        """Yield the supported samples. They require grad if ``grad`` is set and they can."""
        grad = grad and self.dtype in self.op.supported_backward_dtypes(self.device)
        return self.supported(self.op.sample_inputs(self.device, self.dtype, requires_grad=grad))

    def supported(self, samples: Iterable[SampleInput]) -> Iterator[SampleInput]:
        """Leave out the samples for which an unverified device says that it has no kernel."""
        return filter(self._probe.supports, samples)

    def check_each_sample(self, check: Callable[[SampleInput], None], grad: bool = False) -> None:
        """Run a check on each of ``samples(grad)``, and go on after a known failure."""
        for sample in self.samples(grad):
            with self.allowing_known_failures(sample):
                check(sample)

    @contextlib.contextmanager
    def allowing_known_failures(self, sample: SampleInput, order: int = 0) -> Iterator[None]:
        """Record and suppress an error in the check of a sample, if it is a known failure.

        ``order`` is that of the derivative that is checked. It is at least 1 if the sample
        requires grad.
        """
        try:
            yield
        except Exception as error:
            if self._probe.note_if_missing_kernel(error.__cause__ or error):
                return
            arguments = (sample.input, *sample.args), sample.kwargs
            order = order or int(any(x.requires_grad for x in tensor_leaves(arguments)))
            if isinstance(error, UsageError) or not self._accept(str(error), arguments, order):
                raise

    def is_known_defect(self, derived: DerivedInput, failure: CheckFailure, *leading: Any) -> bool:
        """Return whether a failure that the search found is a declared defect, and record it.

        A defect's ``when`` gets ``leading``, such as a module, before the call's arguments.
        """
        call = derived.build()
        text = f"{failure.check.capitalize()}: {derived}.\nInput: {call}\n{failure.text}"
        args, kwargs = materialize(call)
        return self._accept(text, ((*leading, *args), kwargs), failure.order)

    def _accept(self, text: str, arguments: Arguments, order: int) -> bool:
        for defect in self._defects:
            if order >= defect.derivative and defect.explains(text, *arguments):
                lines = [defect.reason, *text.splitlines()[:6]]
                self._seen.setdefault(defect.reason, "\n   ".join(lines))
                return True
        return False

    def skip_if_nothing_compared(self, why_untried: str) -> None:
        """Skip the test if no number was compared. ``why_untried`` is for when no call ran."""
        if not any(self.comparisons):
            reason = "every output is empty or NaN" if self.comparisons else why_untried
            raise SkipTest(f"{self.op.full_name}: {reason}")

    def finish(self) -> None:
        """End the test as an expected failure or a skip, if a known failure was recorded."""
        if self._seen:
            raise KnownFailure("\n\n".join(self._seen.values()))
        self._probe.skip_if_missing()
