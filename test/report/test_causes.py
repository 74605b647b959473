"""The summary groups the failed tests of OpSuite by cause."""

import re
from xml.etree import ElementTree

import pytest
from harness import devtest

from devtest import OpSuite
from devtest.report.causes import SUITE_TESTS

OPERATORS = """
import torch
from devtest import OpInfo, SampleInput, make_tensor

def samples(op, device, dtype, requires_grad, **kwargs):
    yield SampleInput(make_tensor((3, 4), device, dtype, requires_grad=requires_grad))

def info(name, op, dtypes=(torch.float32,), **fields):
    return OpInfo(name, lambda x: 2 * x, op=op, dtypes=dtypes, sample_inputs_func=samples,
                  supports_out=False, supports_tracing=False, dtypes_verified_on=None, **fields)

def two_bugs(x):
    return 2 * x + (not x.is_contiguous()) + (x.numel() > 200)

def crash(x):
    raise ZeroDivisionError("a mistake")

class Steep(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: 3 * grad)
    jvp = staticmethod(lambda ctx, tangent: 2 * tangent)

OPS = [
    info("factor", lambda x: 3 * x, [torch.float32, torch.float64], method_variant=lambda x: 2 * x),
    info("two_bugs", two_bugs, supports_autograd=False),
    info("crash", crash, method_variant=crash, supports_autograd=False),
    info("steep", lambda x: Steep.apply(x), supports_forward_ad=True),
]
"""
CAUSES = [
    "test_samples_crash",
    "test_samples_factor",
    "test_first_derivative_steep",
    "test_sizes_two_bugs",
    "test_layouts_two_bugs",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("causes")


@pytest.fixture(scope="module")
def done(folder):
    (folder / "mine.py").write_text(OPERATORS)
    options = ("--device", "cpu", "-j", 1, "-k", "not test_dtypes", "--junit", "junit.xml")
    return devtest(folder, "check", "mine:OPS", *options)


def failed_tests(done):
    return [name for name, kind in done.events.outcomes.items() if kind in ("failed", "error")]


def summary_of(done):
    return re.findall(r"^(?:failed|error) +\S+::.*\n(?: {8}.*\n)*", done.stderr, re.MULTILINE)


def printed_in_full(done):
    return re.findall(r"^(?:FAIL|ERROR): (\w+)_cpu", done.stderr, re.MULTILINE)


def test_each_cause_has_one_entry_with_its_most_basic_test(done):
    entries = summary_of(done)
    assert [re.search(r"\.(\w+)_cpu_float32", each)[1] for each in entries] == CAUSES, done.stderr
    assert "Values: sample 0 in float32" in entries[1]
    assert "test_samples in float64\n" in entries[1] and "test_variants" in entries[1]
    assert "test_forward_derivative" in entries[2]


def test_each_cause_is_printed_in_full_and_few_other_failures_are(done):
    printed = printed_in_full(done)
    assert set(CAUSES) <= set(printed) and len(printed) <= len(CAUSES) + 4


def test_every_test_stays_red(done, folder):
    count = len(failed_tests(done))
    grouped = sum(map(int, re.findall(r"(\d+) more, likely with the same cause", done.stderr)))
    assert done.returncode == 1 and count == len(CAUSES) + grouped > 20
    assert count == sum(map(int, re.findall(r"(?:failures|errors)=(\d+)", done.stderr)))
    junit = ElementTree.parse(folder / "junit.xml")
    assert count == len(junit.findall(".//failure") + junit.findall(".//error"))


def test_a_stored_run_has_the_same_groups(done, folder):
    assert summary_of(devtest(folder, "report", "events.jsonl")) == summary_of(done)


def test_a_verbose_run_prints_every_failure(tmp_path):
    (tmp_path / "mine.py").write_text(OPERATORS)
    options = ("--device", "cpu", "-j", 1, "--op", "factor", "-v")
    done = devtest(tmp_path, "check", "mine:OPS", "TestOps.test_samples", *options)
    assert len(printed_in_full(done)) == 2 and len(summary_of(done)) == 1


def test_every_test_of_the_suite_is_ranked():
    assert set(SUITE_TESTS) == {name for name in vars(OpSuite) if name.startswith("test_")}
