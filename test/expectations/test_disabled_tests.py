"""``devtest import``, and the entries that it writes."""

import json
import tomllib

import pytest
from harness import python

from devtest.cli import main

SUITE = """
class TestA(TestCase):
    def test_plain(self, device): pass

    @dtypes(torch.float32, torch.int8, torch.complex32)
    def test_typed(self, device, dtype): pass

    @dtypes((torch.int8, torch.float32))
    def test_pair(self, device, dtypes): pass

    @dtypes(torch.float32)
    @parametrize("n", [1, 2])
    def test_n(self, device, dtype, n): pass

class TestB(TestCase):
    def test_one(self): pass
    def test_two_float32(self): pass
    def test_on_cuda_int8(self): pass

class TestBig(TestB): pass

instantiate_device_type_tests(TestA, globals())
"""
CASES = [
    ("test_plain (__main__.TestA)", [], []),
    ("test_plain_cpu (__main__.TestA)", [], ["TestACPU.test_plain_cpu"]),
    ("test_plain_cpu (__main__.TestACUDA)", [], []),
    ("test_plain_cpu (__main__.ACPU)", [], []),
    (
        "test_typed (__main__.TestA)",
        [],
        ["TestACPU.test_typed_cpu_float32", "TestACPU.test_typed_cpu_int8"],
    ),
    ("test_typed_cpu (__main__.TestACPU)", [], []),
    ("test_typed_cpu_int8 (a.b.TestACPU)", [], ["TestACPU.test_typed_cpu_int8"]),
    ("test_pair (__main__.TestA)", [], []),
    ("test_pair_cpu_int8 (__main__.TestA)", [], ["TestACPU.test_pair_cpu_int8_float32"]),
    ("test_n (__main__.TestA)", [], []),
    ("test_n_n_2 (__main__.TestA)", [], ["TestACPU.test_n_n_2_cpu_float32"]),
    ("test_* (__main__.TestB)", [], []),
    ("test_one (__main__.TestB)", [], ["TestB.test_one", "TestBig.test_one"]),
    ("test_two (__main__.TestBig)", [], ["TestBig.test_two_float32"]),
    ("test_on_cuda (__main__.TestBig)", [], ["TestBig.test_on_cuda_int8"]),
    ("test_one", [], []),
    ("test_one (TestBig)", ["win", "rocm"], []),
    ("test_one (TestBig)", ["win", "linux"], ["TestBig.test_one"]),
    ("test_one (TestBig)", ["A2"], ["TestBig.test_one"]),
    ("test_one (TestBig)", ["A2", "asan"], []),
]
ONE, TWO = "test_one (__main__.TestB)", "test_two (__main__.TestB)"


@pytest.fixture
def convert(tmp_path, capsys):
    """Run the command on some JSON. Return its exit status and what it printed."""

    def convert(tests, *arguments):
        source = tmp_path / "disabled.json"
        source.write_text(tests if isinstance(tests, str) else json.dumps(tests))
        with pytest.raises(SystemExit) as stop:
            main(["import", str(source), "--expectations", str(convert.target), *arguments])
        return stop.value.code, "".join(capsys.readouterr())

    convert.target = tmp_path / "skips.toml"
    return convert


def disabled_in(path):
    skips = tomllib.loads(path.read_text(encoding="utf-8-sig")).get("skip", [])
    return [name for skip in skips for name in skip.get("disabled", [])]


@pytest.mark.parametrize(("name", "platforms", "skipped"), CASES)
def test_a_name_skips_these_tests(convert, expect, name, platforms, skipped):
    assert convert({name: ["https://issue/1", platforms]}, "--platform", "linux")[0] == 0
    imports = "from devtest import dtypes, instantiate_device_type_tests, parametrize"
    results = expect(convert.target.read_text(), source=imports + SUITE).results
    reasons = {key: each["reason"] for key, each in results.items() if each["outcome"] != "passed"}
    assert reasons == dict.fromkeys(skipped, "Disabled: https://issue/1")


@pytest.mark.slow
def test_torch_skips_the_same_tests(tmp_path):
    script = f"""
import unittest, torch
from torch.testing._internal import common_utils
from torch.testing._internal.common_device_type import dtypes, instantiate_device_type_tests
from torch.testing._internal.common_utils import TestCase, parametrize
common_utils.IS_LINUX, common_utils.IS_WINDOWS, common_utils.IS_MACOS = True, False, False
{SUITE}
for name, platforms, skipped in {CASES!r}:
    common_utils.disabled_tests_dict = {{name: ["", platforms]}}
    result = unittest.TestResult()
    for cls in (TestACPU, TestB, TestBig):
        unittest.TestLoader().loadTestsFromTestCase(cls).run(result)
    assert result.wasSuccessful() and result.testsRun == 13
    assert [test.id().removeprefix("__main__.") for test, _ in result.skipped] == skipped, name
"""
    (tmp_path / "peer.py").write_text(script)
    done = python(tmp_path, "peer.py", CUDA_VISIBLE_DEVICES="-1")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "entry", ['test = "TPRIVATEUSE1.test_npu"', 'disabled = "test_npu (__main__.TPRIVATEUSE1)"']
)
def test_both_spellings_of_a_privateuse1_class_match(expect, entry):
    source = """
    class TNPU(TestCase):
        device_type = "npu"
        def test_npu(self): pass
    class TCPU(TNPU):
        device_type = "cpu"
    """
    events = expect(f'[[skip]]\n{entry}\ndevice = "*"\nreason = "r"', source=source)
    assert events.outcomes == {"TNPU.test_npu": "skipped", "TCPU.test_npu": "passed"}


@pytest.mark.parametrize(
    ("arguments", "variable", "kept"),
    [
        (["--platform", "mac"], None, ["macos", "910A"]),
        (["--platform", "inductor,ROCm"], None, ["rocm", "dynamo_wrapped", "910A"]),
        (["--platform", "rocm", "--except-platform", "910A"], None, ["rocm"]),
        (["--except-platform", "macos"], "PYTORCH_TEST_WITH_ROCM", ["rocm", "910A"]),
    ],
)
def test_platforms(convert, monkeypatch, arguments, variable, kept):
    if variable:
        monkeypatch.setenv(variable, "1")
    platforms = ("macos", "rocm", "dynamo_wrapped", "910A")
    _, printed = convert({f"test_{name} (T)": ["", [name]] for name in platforms}, *arguments)
    assert set(disabled_in(convert.target)) == {f"test_{name} (T)" for name in kept}
    assert ("does not know the platforms '910A' (1)" in printed) == ("910A" in kept)


def test_the_users_entries_and_comments_are_kept(convert):
    own = '\ufeffdevice = "npu"  # Ours\r\n\r\n[[skip]]\r\ntest = "test_x"\r\nreason = "Hangs"\r\n'
    convert.target.write_bytes(own.encode())
    assert "1 added, 0 already there" in convert({ONE: ["", []]})[1]
    once = convert.target.read_bytes()
    assert "0 added, 1 already there" in convert({ONE: ["", []]})[1]
    assert convert.target.read_bytes() == once

    assert "no longer disabled: 1. They were kept" in convert({TWO: ["", []]})[1]
    assert disabled_in(convert.target) == [ONE, TWO]
    assert "no longer disabled: 1. They were removed" in convert({TWO: ["", []]}, "--replace")[1]
    assert disabled_in(convert.target) == [TWO]
    assert convert.target.read_bytes().startswith(own.encode())


def test_of_a_repeated_name_the_last_counts(convert):
    convert(f'{{"{ONE}": ["", []], "{ONE}": ["", ["asan"]], "{TWO}": ["", []]}}')
    assert disabled_in(convert.target) == [TWO]


@pytest.mark.parametrize(
    ("tests", "arguments", "before", "message"),
    [
        ("{", [], "", "disabled.json:1: this is not JSON"),
        ([ONE], [], "", "this is not a JSON object"),
        ({ONE: 61.5}, [], "", "has the value 61.5. Give an issue and a list of platforms"),
        ({ONE: ["", "linux"]}, [], "", "Give an issue and a list of platforms"),
        ({ONE: ["", []]}, ["--platform", "linx"], "", "Did you mean 'linux'?"),
        ({ONE: ["", []]}, ["--except-platform", "A2"], "", "No test lists the platform 'A2'"),
        ({ONE: ["", []]}, [], "Not TOML", "skips.toml:1: this is not TOML"),
        ({ONE: ["", []]}, [], 'skip = [{test = "t", reason = "r"}]', "not inline"),
    ],
)
def test_bad_input_changes_nothing(convert, tests, arguments, before, message):
    convert.target.write_text(before)
    status, printed = convert(tests, *arguments)
    assert status == 2 and message in printed
    assert convert.target.read_text() == before


def test_a_full_disk_leaves_the_file_as_it_was(convert, limit_file_size):
    convert.target.write_text(before := "# Ours\n" * 200)
    with limit_file_size(1000):
        status, printed = convert({ONE: ["", []]})
    assert status == 2 and "Cannot write" in printed
    assert convert.target.read_text() == before
