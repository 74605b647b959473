"""The ``TestResult`` that turns what one test reports into a ``Result``."""

import unittest
from typing import Any

from devtest._base.events import ExpectationUse, FailureInfo, Outcome, worst_outcome
from devtest.errors import KnownFailure

_UNEXPECTED = "The test passed, though it is expected to fail. Remove the expectation."
_SILENT = "The test's `run` reported no outcome. Call `super().run(result)`, or raise SkipTest."


class Recorder(unittest.TestResult):
    """unittest's own lists are kept too, since tests and their ``run`` methods read them."""

    def __init__(self) -> None:
        super().__init__()
        self._verdict: tuple[Outcome, str] | None = None
        self._incidents: list[FailureInfo] = []
        self._expectations: tuple[ExpectationUse, ...] = ()
        self._account = ""

    def note_expectations(self, uses: tuple[ExpectationUse, ...], account: str) -> None:
        """Learn, before its verdict, which entries applied to the test and what they did."""
        self._expectations, self._account = uses, account

    def take_expectations(self) -> tuple[ExpectationUse, ...]:
        uses, self._expectations, self._account = self._expectations, (), ""
        return uses

    def take(self) -> tuple[Outcome, str, tuple[FailureInfo, ...]]:
        """Return the outcome, its reason and the incidents of all that ran since the last call."""
        verdict, self._verdict = self._verdict, None
        if verdict and not self._incidents:
            return *verdict, ()
        incidents = tuple(self._incidents) or (
            FailureInfo("error", "UsageError", _SILENT, _SILENT),
        )
        self._incidents.clear()
        if red := worst_outcome(incidents):
            return red, "", incidents
        return *(verdict or ("skipped", incidents[0].message)), incidents

    def incident(self, outcome: Outcome, info: Any, text: str | None = None) -> FailureInfo:
        """Describe an exception, given as ``sys.exc_info()`` does."""
        if text is None:
            text = self._exc_info_to_string(info, _NO_TEST)  # type: ignore[attr-defined]
        return FailureInfo(outcome, info[0].__name__, text_of(info[1]), text)

    def addSuccess(self, test: unittest.TestCase) -> None:
        self._verdict = "passed", self._account

    def addSkip(self, test: unittest.TestCase, reason: str) -> None:
        super().addSkip(test, reason)
        if hasattr(test, "test_case"):
            self._incidents.append(
                FailureInfo("skipped", "SkipTest", str(reason), "", _label(test))
            )
        else:
            self._verdict = "skipped", str(reason)

    def addExpectedFailure(self, test: unittest.TestCase, err: Any) -> None:
        self.expectedFailures.append((test, ""))
        self._verdict = "expected_failure", str(err[1]) if isinstance(err[1], KnownFailure) else ""

    def addUnexpectedSuccess(self, test: unittest.TestCase) -> None:
        super().addUnexpectedSuccess(test)
        text = self._account or _UNEXPECTED
        self._incidents.append(FailureInfo("unexpected_success", "", text, text))

    def addFailure(self, test: unittest.TestCase, err: Any) -> None:
        self._note_red("failed", test, err)

    def addError(self, test: unittest.TestCase, err: Any) -> None:
        self._note_red("error", test, err)

    def addSubTest(self, test: unittest.TestCase, subtest: unittest.TestCase, err: Any) -> None:
        if err is None:
            self._verdict = "passed", ""
        else:
            self._note_red(
                "failed" if issubclass(err[0], test.failureException) else "error", subtest, err
            )

    def _note_red(self, outcome: Outcome, test: unittest.TestCase, info: Any) -> None:
        text = self._exc_info_to_string(info, test)  # type: ignore[attr-defined]
        (self.failures if outcome == "failed" else self.errors).append((test, text))
        self._incidents.append(self.incident(outcome, info, text)._replace(subtest=_label(test)))
        if self.failfast:
            self.stop()


_NO_TEST = unittest.TestCase()


def _label(test: Any) -> str:
    """Return ``"(i=3)"`` for a subtest."""
    return test._subDescription() if hasattr(test, "_subDescription") else ""


def text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:  # The failure that is being reported matters more.
        return f"<{type(error).__name__} cannot be shown>"
