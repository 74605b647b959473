"""The failures that do not fail a test of ``OpSuite``: known defects and missing kernels."""

import re
from collections.abc import Iterable, Iterator

import torch

from devtest.errors import KnownFailure, UsageError
from devtest.opcheck.call import Arguments
from devtest.opinfo.dtype_support import KernelProbe
from devtest.opinfo.info import OpInfo
from devtest.opinfo.sample_input import SampleInput
from devtest.tensors.tree import tensor_leaves

__unittest = __tracebackhide__ = True


class KnownFailures:
    """Collects the known failures of one test, so that it can go on to check the other inputs."""

    def __init__(self, op: OpInfo, test: str, device: str, dtype: torch.dtype | None) -> None:
        self.defects = [each for each in op.defects if each.concerns(test, device, dtype)]
        self._probe = KernelProbe(op, device)
        self._seen: dict[str, str] = {}
        """The text of the first failure that each defect explained, by the defect's reason."""

    def accept(self, text: str, arguments: Arguments, order: int) -> bool:
        """Return whether a failure in derivative ``order`` is a known defect, and record it."""
        for defect in self.defects:
            if order >= defect.derivative and defect.explains(text, *arguments):
                self._seen.setdefault(defect.reason, text)
                return True
        return False

    def accept_error(self, error: Exception, sample: SampleInput) -> bool:
        """Like ``accept``, for an error in the check of a sample. It may be a missing kernel."""
        if self._probe.explains(error.__cause__ or error):
            return True
        arguments = (sample.input, *sample.args), sample.kwargs
        order = int(any(x.requires_grad for x in tensor_leaves(arguments)))
        return not isinstance(error, UsageError) and self.accept(str(error), arguments, order)

    def supported(self, samples: Iterable[SampleInput]) -> Iterator[SampleInput]:
        """Leave out the samples for which an unverified device says that it has no kernel."""
        return filter(self._probe.supports, samples)

    def finish(self) -> None:
        """End the test as an expected failure or a skip, if a known failure was recorded."""
        if self._seen:
            parts = (f"{reason}\n{_first_lines(text)}" for reason, text in self._seen.items())
            raise KnownFailure("\n\n".join(parts))
        self._probe.skip_if_missing()


def _first_lines(text: str) -> str:
    return re.sub(r"(?m)^", "   ", "\n".join(text.splitlines()[:6]))
