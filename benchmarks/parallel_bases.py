"""Run real files of DTensor and FSDP tests on torch's framework and on devtest, and compare.

Only the import lines differ between the two runs. Exits with 1 if a test is missing or ends
differently, if none passes, or if the speed-up misses its target. Put the files' project on
PYTHONPATH. To run a part of a file, write ``FILE::TEXT``, which selects the names that have TEXT.
"""

import argparse
import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import unittest
from collections import Counter
from pathlib import Path

from targets import check

FRAMEWORK_IMPORT = re.compile(r"from torch\.testing\._internal\.[\w.]+ import")


def record(file: str, keyword: str, report: str) -> None:
    """In a child: run a file's tests, and write the outcome and the message of each."""
    sys.argv[:], sys.path[:0] = [file], [os.path.dirname(file)]
    loader, result = unittest.TestLoader(), unittest.TestResult()
    loader.testNamePatterns = [f"*{each}*" for each in keyword.split(",")]
    suite = loader.loadTestsFromModule(importlib.import_module(Path(file).stem))
    outcomes = {test.id(): ("pass", "") for tests in suite for test in tests}
    suite.run(result)
    for outcome, tests in (
        ("skip", result.skipped),
        ("xfail", result.expectedFailures),
        ("fail", [(test, "unexpected success") for test in result.unexpectedSuccesses]),
        ("fail", result.errors + result.failures),
    ):
        outcomes |= {getattr(test, "test_case", test).id(): (outcome, why) for test, why in tests}
    Path(report).write_text(json.dumps(outcomes))


def run(file: Path, source: str, keyword: str, simulate: str) -> tuple[dict[str, list[str]], float]:
    """Run ``source`` in place of ``file``, and return its outcomes and the seconds that it took."""
    search_path = os.pathsep.join([str(file.resolve().parent), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": search_path, "GLOO_SOCKET_IFNAME": "lo"}
    python = [sys.executable]
    if simulate:
        python += ["-m", "devtest", "simulate", "--simulate", simulate]
    with tempfile.TemporaryDirectory() as folder:
        copy, report = Path(folder, file.name), Path(folder, "outcomes.json")
        copy.write_text(source)
        command = [*python, os.path.abspath(__file__), "--record", copy, keyword, report]
        start = time.perf_counter()
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        seconds = time.perf_counter() - start
        if not report.exists():
            sys.exit(f"{file} did not run:\n{done.stderr[-2000:]}")
        return json.loads(report.read_text()), seconds


def compare(argument: str, simulate: str) -> tuple[bool, float, float]:
    """Return whether a file's tests end alike, and the seconds on torch's framework and devtest."""
    name, _, keyword = argument.partition("::")
    file = Path(name)
    source = file.read_text()
    theirs, their_seconds = run(file, source, keyword, simulate)
    migrated = FRAMEWORK_IMPORT.sub("from devtest import", source)
    ours, our_seconds = run(file, migrated, keyword, simulate)
    counts = Counter(outcome for outcome, _ in theirs.values())
    print(
        f"{file.name} {dict(counts)}: devtest {our_seconds:.1f} s, "
        f"torch's framework {their_seconds:.1f} s, {their_seconds / our_seconds:.1f}x"
    )
    is_alike = True
    for test in sorted(theirs.keys() | ours.keys()):
        expected, actual = (each.get(test, ["absent", ""]) for each in (theirs, ours))
        if expected[0] != actual[0]:
            is_alike = False
            print(f"  {test}: {expected[0]} on torch's framework, {actual[0]} on devtest")
            print(f"{expected[1][-1000:]}\n{actual[1][-1000:]}".strip())
    if not counts["pass"]:
        print("  No test passed, so the times say nothing.")
    return is_alike and counts["pass"] > 0, their_seconds, our_seconds


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", metavar="FILE[::TEXT[,TEXT...]]")
    parser.add_argument("--simulate", default="", help="a device for both runs, such as cuda")
    arguments = parser.parse_args()
    results = [compare(each, arguments.simulate) for each in arguments.files]
    are_alike, theirs, ours = zip(*results, strict=True)
    return check("speed-up", sum(theirs) / sum(ours), at_least=5) and all(are_alike)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--record"]:
        record(*sys.argv[2:])
    else:
        sys.exit(not main())
