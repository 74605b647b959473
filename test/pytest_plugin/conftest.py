"""Runs pytest in a forked process, which spares each run the import of torch."""

import collections
import gc
import multiprocessing
import os
import sys
import textwrap
from typing import NamedTuple

import pytest
from harness import write


class Run(NamedTuple):
    status: int
    output: str
    outcomes: dict
    """Maps ``Class::test`` to its outcomes, joined by ``+`` if it was reported more than once."""
    locations: dict


class Recorder:
    def __init__(self):
        self.outcomes, self.locations = collections.defaultdict(list), {}

    def pytest_runtest_logreport(self, report):
        name = report.nodeid.partition("::")[2]
        self.locations[name] = report.location
        if hasattr(report, "wasxfail"):
            self.outcomes[name].append("xfailed" if report.skipped else "xpassed")
        elif report.when == "call" or not report.passed:
            is_error = report.failed and report.when != "call"
            self.outcomes[name].append("error" if is_error else report.outcome)


def _main(folder, arguments, pipe):
    gc.freeze()  # pytest collects garbage several times, which would copy the parent's memory.
    os.chdir(folder)
    sys.stdout = sys.stderr = log = (folder / "output.txt").open("w", buffering=1)
    os.dup2(log.fileno(), 1)
    os.dup2(log.fileno(), 2)
    recorder = Recorder()
    status = pytest.main(["--basetemp=temp", "-p", "no:hypothesispytest", *arguments], [recorder])
    outcomes = {name: "+".join(each) for name, each in recorder.outcomes.items()}
    pipe.send((int(status), outcomes, recorder.locations))


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.add("pytest.ini", "[pytest]\nmarkers = heavy\n")

    def add(self, name, text):
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(textwrap.dedent(text))

    def tests(self, source, name="test_it.py"):
        write(self.folder, "import pytest\n" + textwrap.dedent(source), name)

    def run(self, *arguments):
        import devtest.pytest_plugin.hooks  # noqa: F401  Once, and not in each child.

        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        child = context.Process(target=_main, args=(self.folder, arguments, theirs))
        child.start()
        theirs.close()
        try:
            assert ours.poll(180), "pytest hangs"
            status, *recorded = ours.recv()
        finally:
            child.kill()
            child.join()
        output = (self.folder / "output.txt").read_text()
        print(output)
        return Run(status, output, *recorded)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
