"""Running a suite in this process, with unittest's output and a truthful last line."""

import argparse
import sys
import time
import unittest
import warnings
from typing import Any
from unittest.runner import _WritelnDecorator

from devtest import settings
from devtest.case.samples import SampleLog

PASSED, FAILED, BAD_USAGE, NO_TESTS = 0, 1, 2, 5


class _TimedResult(unittest.TextTestResult):
    """Python 3.11's result keeps no durations."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.seconds: dict[str, float] = {}

    def startTest(self, test: unittest.TestCase) -> None:
        self.seconds[test.id()] = -time.perf_counter()
        super().startTest(test)

    def stopTest(self, test: unittest.TestCase) -> None:
        super().stopTest(test)
        if test.id() in self.seconds:
            self.seconds[test.id()] += time.perf_counter()


def run_suite(suite: unittest.TestSuite, arguments: argparse.Namespace) -> int:
    """Run the suite, print the summary to stderr, and return the exit status."""
    stream = _WritelnDecorator(sys.stderr)
    kind = unittest.TextTestResult if arguments.durations is None else _TimedResult
    result = kind(stream, True, arguments.verbosity)
    result.failfast, result.buffer = arguments.failfast, arguments.buffer
    result.tb_locals = arguments.locals
    if arguments.catch:
        unittest.installHandler()
    unittest.registerResult(result)
    selected, before, start = suite.countTestCases(), SampleLog.totals.copy(), time.perf_counter()
    with warnings.catch_warnings(action=None if sys.warnoptions else "default"):
        result.startTestRun()
        try:
            suite(result)
        except (KeyboardInterrupt, SystemExit):  # unittest lets the latter out of a fixture.
            result.stop()
        result.stopTestRun()
    seconds = time.perf_counter() - start

    result.printErrors()
    if isinstance(result, _TimedResult):
        slowest = sorted(result.seconds.items(), key=lambda entry: -entry[1])
        stream.writeln("Slowest test durations")
        for name, duration in slowest[: arguments.durations or None]:
            stream.writeln(f"{duration:.3f}s  {name}")
    samples = SampleLog.totals - before
    unsampled = settings.run_options().sample is not None and samples.keys() == {"unmet"}
    status, verdict = _verdict(result, checked_nothing=unsampled or not selected)
    stream.writeln(result.separator2)
    stream.writeln(f"Ran {result.testsRun} test{'s' * (result.testsRun != 1)} in {seconds:.3f}s")
    stream.writeln(f"\n{verdict}")
    stream.flush()
    return status


def _verdict(result: unittest.TestResult, checked_nothing: bool) -> tuple[int, str]:
    counts = {
        "failures": len(result.failures),
        "errors": len(result.errors),
        "skipped": len(result.skipped),
        "expected failures": len(result.expectedFailures),
        "unexpected successes": len(result.unexpectedSuccesses),
    }
    notes = [f"{name}={count}" for name, count in counts.items() if count]
    if not result.wasSuccessful():
        status, word = FAILED, "FAILED"
    elif result.shouldStop:  # What was cut short has not passed.
        status, word, notes = FAILED, "FAILED", ["interrupted", *notes]
    elif checked_nothing:
        status, word = NO_TESTS, "NO TESTS RAN"
    else:
        status, word = PASSED, "OK"
    return status, f"{word} ({', '.join(notes)})" if notes else word
