"""The tests that are started again because a worker died in a call of their operator."""

import dataclasses

from devtest._base.call_journal import MAX_RESTARTS, CrashedCall
from devtest._base.events import FailureInfo, TestFinished, TestParams

_NOT_REACHED = (
    "The test was started again in order to report that, and did not come to the same call. "
    "Its inputs must be the same in every run."
)


@dataclasses.dataclass(eq=False)
class RestartedTest:
    """The calls that have crashed in one test, which has no result yet."""

    params: TestParams
    crashes: list[CrashedCall] = dataclasses.field(default_factory=list)
    replayed: set[CrashedCall] = dataclasses.field(default_factory=set)
    """Those for which the latest run of the test has been given a ``ProcessCrash``."""

    @property
    def may_restart(self) -> bool:
        return len(self.crashes) < MAX_RESTARTS

    def add(self, crash: CrashedCall) -> None:
        self.crashes.append(crash)
        self.replayed.clear()

    def summary(self) -> str:
        """List the crashes, for a test whose last run did not finish either."""
        lines = "".join(f"  {crash.summary()}\n" for crash in self.crashes)
        return f"Earlier runs of this test crashed:\n{lines}"

    def account_for_crashes(self, result: TestFinished, rerun: str) -> TestFinished:
        """Add the crashes that the test has not been told of, so that none of them is lost."""
        if result.outcome == "not_run":
            failure = FailureInfo("not_run", "Crash", self.crashes[-1].summary(), self.summary())
            return result._replace(incidents=(*result.incidents, failure))
        missed = [crash for crash in self.crashes if crash not in self.replayed]
        if not missed:
            return result
        failures = (_as_failure(crash).with_rerun(rerun) for crash in missed)
        return result._replace(outcome="error", reason="", incidents=(*result.incidents, *failures))


def _as_failure(crash: CrashedCall) -> FailureInfo:
    details = crash.message.partition("\n")[2]
    text = f"{details}\nCrash: {crash.summary()}\n{_NOT_REACHED}\n".lstrip()
    return FailureInfo("error", "Crash", crash.summary(), text)
