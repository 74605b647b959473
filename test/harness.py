"""Ways to run a test file, in this process or in a new one, and read what came of each test."""

import itertools
import json
import os
import subprocess
import sys
import textwrap
import types
import unittest

import pytest
import torch

on_torch_2_13 = pytest.mark.skipif(
    not torch.__version__.startswith("2.13."), reason="it compares with torch 2.13"
)
PRELUDE = "import unittest\nimport torch\nimport devtest\nfrom devtest import TestCase\n"
_numbers = itertools.count()


def slow(*values):
    """Leave one case of a parametrized test to ``tox -e slow``."""
    return pytest.param(*values, marks=pytest.mark.slow)


class Outcomes(unittest.TestResult):
    """Maps ``Class.test`` to its outcome in ``kinds``, and to the reported text in ``texts``."""

    def __init__(self):
        super().__init__()
        self.kinds, self.texts = {}, {}

    def _note(self, test, kind, detail=""):
        name = getattr(test, "test_case", test).id().split(".", 1)[-1]
        text = detail if isinstance(detail, str) else self._exc_info_to_string(detail, test)
        if self.kinds.get(name) not in ("fail", "error"):
            self.kinds[name] = kind
        self.texts[name] = self.texts.get(name, "") + text

    def addSuccess(self, test):
        self._note(test, "pass")

    def addSkip(self, test, reason):
        self._note(test, "skip", reason)

    def addFailure(self, test, err):
        self._note(test, "fail", err)

    def addError(self, test, err):
        self._note(test, "error", err)

    def addExpectedFailure(self, test, err):
        self._note(test, "xfail", err)

    def addUnexpectedSuccess(self, test):
        self._note(test, "xpass")

    def addSubTest(self, test, subtest, err):
        if err:
            self._note(test, "fail" if issubclass(err[0], AssertionError) else "error", err)


def load(source, **names):
    """Execute ``source`` as a module that has imported unittest, torch, devtest and TestCase."""
    module = types.ModuleType(f"suite{next(_numbers)}")
    vars(module).update(names)
    sys.modules[module.__name__] = module
    code = compile(PRELUDE + textwrap.dedent(source), f"{module.__name__}.py", "exec")
    exec(code, vars(module))
    return module


def run(source, **names):
    """Run the tests of ``source`` in this process and return their ``Outcomes``."""
    outcomes = Outcomes()
    unittest.TestLoader().loadTestsFromModule(load(source, **names)).run(outcomes)
    return outcomes


def write(folder, source, name="test_it.py"):
    """Write ``source`` as a file that ends by calling ``run_tests``, and return its path."""
    path = folder / name
    main = '\nif __name__ == "__main__":\n    devtest.run_tests()\n'
    path.write_text(PRELUDE + textwrap.dedent(source) + main, encoding="utf-8")
    return path


def python(folder, *arguments, **variables):
    """Run Python in ``folder`` with extra environment variables; return the finished process."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=folder,
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
        timeout=120,
    )


def python_on_cuda(folder, *arguments, gpus="cuda", **variables):
    """Like ``python``, with simulated CUDA and with classes generated for it."""
    simulation = {"DEVTEST_SIMULATE": gpus, "PYTORCH_TESTING_DEVICE_EXCEPT_FOR": ""}
    return python(folder, *arguments, **simulation, **variables)


def devtest(folder, *arguments, **variables):
    """Run the ``devtest`` command. The finished process has the run's ``events`` if it had any."""
    stream = folder / "events.jsonl"
    flags = ["--events", stream] if arguments[0] in ("run", "check") else []
    end = arguments.index("--") if "--" in arguments else len(arguments)
    words = [*arguments[:end], *flags, *arguments[end:]]
    done = python(folder, "-m", "devtest", *words, **variables)
    done.events = Events(stream) if stream.exists() else None
    return done


class Events(list):
    """An event stream. Reading it checks that each collected test has exactly one result."""

    def __init__(self, path):
        super().__init__(map(json.loads, path.read_text().splitlines()))
        collected = [(e["file"], name) for e in self.of("collected") for name in e["tests"]]
        if self[-1]["event"] == "ended":
            assert sorted(collected) == sorted((e["file"], e["name"]) for e in self.of("result"))
        self.results = {event["name"]: event for event in self.of("result")}
        self.outcomes = {name: event["outcome"] for name, event in self.results.items()}
        self.problems = {(event["file"], event["name"]): event for event in self.of("problem")}

    def of(self, kind):
        return [event for event in self if event["event"] == kind]

    def text(self, name):
        return "".join(incident["text"] for incident in self.results[name]["incidents"])
