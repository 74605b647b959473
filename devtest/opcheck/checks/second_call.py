"""A second call on the same input is right too, also when its fresh memory holds other values."""

from devtest.opcheck import memory
from devtest.opcheck.checks.interface import UNWRITTEN, UNWRITTEN_TEXT, CallResult, Check, all_same
from devtest.opcheck.findings import CheckFailure


class UnwrittenOutput(Check):
    name = UNWRITTEN
    orders = (0, 1)

    def run(self, result: CallResult) -> str | None:
        if not (rerun := result.guarded_rerun):
            return None
        if not all_same(rerun.outputs, result.outputs):
            mismatch = result.oracle.find_mismatch(rerun.outputs)
            pairs = zip(result.outputs, rerun.outputs, strict=False)
            has_more_nans = any((y != y).sum() > (x != x).sum() for x, y in pairs)
            if (mismatch or has_more_nans) and result.reads_unwritten_memory():
                raise CheckFailure(self.name, UNWRITTEN_TEXT + (mismatch or ""))
        return self.name if result.oracle.has_compared and not result.order else None


class SecondCall(Check):
    name = "second call"
    orders = (0, 1)

    def run(self, result: CallResult) -> str | None:
        if not (rerun := result.guarded_rerun):
            return None
        for index, pair in enumerate(zip(result.run.outputs, rerun.run.outputs, strict=False)):
            if memory.shares_memory(*pair):
                text = f"Output {index} is the same buffer that the previous call returned."
                raise CheckFailure(self.name, text)
        if mismatch := result.find_mismatch(rerun.outputs):
            text = f"The first call is right, and the second is not. {mismatch}"
            raise CheckFailure(self.name, text)
        return self.name if result.oracle.has_compared and not result.order else None
