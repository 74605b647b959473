"""What each kind of entry does to a test, and to which tests."""

import fnmatch
import random

import pytest
from harness import devtest, python, write

CPU = 'device = "cpu"\n'
RAISES = ["TCPU.test_raises_cpu_float16", "TCPU.test_raises_cpu_int64"]
NEG = "TCPU.test_op_neg_cpu_float32"


def entry(kind, *lines):
    return "\n".join([f"[[{kind}]]", *lines, 'reason = "because"', ""])


@pytest.mark.parametrize(
    ("conditions", "names"),
    [
        *(([f'test = "{name}"'], RAISES) for name in ("T.test_raises", "test_raises", "*.*_rai*")),
        (['test = "TCPU.test_raises_cpu_int64"'], RAISES[1:]),
        (['test = ["test_raises_*"]', 'dtype = "Torch.Half"'], RAISES[:1]),
        (['test = "T.test_raises"', 'unless = "*int64"'], RAISES[:1]),
        (['op = "neg"', 'file = "test_it.py"'], [NEG]),
        (['op = "n*"', 'test = "T"'], [NEG]),
        (['op = "neg"', 'file = "test_other.py"'], []),
        (['test = "test_rais"'], []),
        (['test = "T"', 'device = "cuda"'], []),
    ],
)
def test_which_tests_an_entry_is_about(expect, conditions, names):
    results = expect(CPU + entry("skip", *conditions)).results
    assert [name for name in results if results[name]["reason"] == "because"] == names
    assert all(results[name]["outcome"] == "skipped" for name in names)


@pytest.mark.parametrize(
    ("name", "entries", "outcome"),
    [
        (RAISES[0], [["xfail"]], "expected_failure"),
        (RAISES[0], [["xfail", 'error = "NotImplementedError"']], "expected_failure"),
        (RAISES[0], [["xfail", 'error = "no kernel for .*16"']], "expected_failure"),
        (RAISES[0], [["xfail", 'error = "AssertionError"']], "error"),
        ("TCPU.test_fine_cpu", [["xfail"]], "unexpected_success"),
        ("TCPU.test_fine_cpu", [["xfail", "strict = false"]], "passed"),
        ("TCPU.test_fine_cpu", [["skip", "sample = 0"], ["xfail", "sample = 1"]], "passed"),
        ("TCPU.test_gpu_cpu", [["xfail"]], "skipped"),
        ("TCPU.test_misused_cpu", [["xfail"]], "error"),
        ("TCPU.test_parts_cpu", [["xfail", 'error = "KeyError"']], "error"),
        ("TCPU.test_parts_cpu", [["xfail", 'error = "KeyError|OSError"']], "expected_failure"),
        ("TCPU.test_off_cpu_float32", [["tolerance", "rtol = 2e-3"]], "passed"),
        ("TCPU.test_off_cpu_float32", [["tolerance", "atol = 0.5"]], "failed"),
        ("TCPU.test_off_cpu_int64", [["tolerance", "atol = 5"]], "failed"),
        (NEG, [["skip", "sample = [1, 2]"]], "passed"),
        (NEG, [["skip", "sample = [0, 1, 2]"]], "skipped"),
        (NEG, [["xfail", "sample = 1"]], "failed"),
        (NEG, [["xfail", "sample = [1, 2]"]], "expected_failure"),
        (NEG, [["xfail", "sample = [1, 2]"], ["xfail", "sample = 0"]], "unexpected_success"),
        (NEG, [["tolerance", "sample = 2", "atol = 9"]], "failed"),
        (NEG, [["tolerance", "sample = 2", "atol = 9"], ["skip", "sample = 1"]], "passed"),
    ],
)
def test_outcomes(expect, name, entries, outcome):
    text = CPU + "".join(entry(*lines, f'test = "{name}"') for lines in entries)
    run = expect(text, f"{name} -v")
    assert run.outcomes == {name: outcome}
    assert run.status == (outcome in ("failed", "error", "unexpected_success"))
    if outcome in ("expected_failure", "unexpected_success") or (
        "tolerance" in text and not run.status
    ):
        assert "because" in run.printed


def test_a_tolerance_ends_with_its_test(expect):
    run = expect(CPU + entry("tolerance", 'test = "test_fine"', "atol = 9"))
    assert run.outcomes["TCPU.test_off_cpu_float32"] == "failed"


@pytest.mark.filterwarnings("ignore:`also_runs`")
def test_a_device_opts_in_to_the_tests_of_another(expect):
    for text, outcome in ((CPU, "skipped"), (CPU + 'also_runs = "cuda"', "passed")):
        assert set(expect(text, "G T.test_gpu").outcomes.values()) == {outcome}


def test_entries_that_are_out_of_date_are_reported(expect):
    entries = [
        entry("skip", 'test = "test_gone"'),
        entry("xfail", 'test = "test_fine"', "strict = false"),
        entry("xfail", 'op = "neg"', "sample = 7"),
        entry("skip", 'test = "test_gone"', 'device = "cuda"'),
        entry("skip", 'test = "test_gone"', 'file = "test_other.py"'),
    ]
    notices = [event["text"] for event in expect(CPU + "".join(entries)).of("remark")]
    assert [notice.split(".toml:")[1] for notice in notices] == [
        "2: the skip for 'test_gone' matches no test of this run.",
        "9: the xfail for 'neg' matches no test of this run.",
        "5: the xfail for 'test_fine' now passes.",
    ]
    assert not expect(CPU + entries[0], "-k fine").of("remark")


def test_patterns_match_as_fnmatch_does(expect):
    chance = random.Random(0)
    words = sorted({"".join(chance.choices("ab_", k=chance.randint(6, 14))) for _ in range(150)})
    source = f"""
        class T(TestCase):
            @devtest.parametrize("w", {words})
            def test(self, device, w): pass
        devtest.instantiate_device_type_tests(T, globals())
    """
    names = [f"TCPU.test_w_{word}_cpu" for word in words]
    patterns = []
    for name in chance.sample(names, 60):
        for _ in range(chance.randint(0, 3)):
            at = chance.randrange(len(name))
            name = name[:at] + "*" + name[at + chance.randint(0, 9) :]
        patterns.append(name)
    run = expect(CPU + "".join(entry("skip", f'test = "{p}"') for p in patterns), source=source)
    for name in names:
        method = name.removeprefix("TCPU.")
        spellings = (name, method, f"T.{method}", "TCPU.test", "T.test", "test", "T", "TCPU")
        expected = [n for n, p in enumerate(patterns) if fnmatch.filter(spellings, p)]
        assert [use["number"] for use in run.results[name]["expectations"]] == expected


PLUGGED = """
import os

class Toy(devtest.DeviceType):
    name = "toy"
    expectations = "toy.toml"
devtest.register_device_type(Toy())

class T(TestCase):
    def test_a(self, device): self.assertEqual(device, "cpu")
    def test_b(self, device): self.assertEqual(device, "cpu")
devtest.instantiate_device_type_tests(T, globals())
"""


@pytest.mark.slow
def test_a_plug_ins_file_and_a_named_one_hold_under_every_runner(tmp_path):
    write(tmp_path, PLUGGED)
    (tmp_path / "toy.toml").write_text(entry("xfail", 'test = "test_a"'))
    (tmp_path / "own.toml").write_text(entry("skip", 'test = "test_b"', 'device = "toy"'))
    flag = ("--expectations", "own.toml")
    summary = "OK (skipped=1, expected failures=1)\n"
    assert devtest(tmp_path, "run", *flag).stderr.endswith(summary)
    by_variable = python(tmp_path, "-m", "unittest", DEVTEST_EXPECTATIONS="own.toml")
    assert by_variable.stderr.endswith(summary)
    printed = python(tmp_path, "-m", "pytest", "-rxs", *flag).stdout
    assert "2 passed, 1 skipped, 1 xfailed" in printed and printed.count("because") == 2
    listing = devtest(tmp_path, "list", *flag).stdout
    assert "[expected failure: because]" in listing and "[skipped: because]" in listing

    (tmp_path / "toy.toml").write_text("\n[[skip]]\n")
    refused = devtest(tmp_path, "run")
    assert refused.returncode == 2 and "toy.toml:2: this [[skip]] has no reason" in refused.stderr


def test_pytest_names_the_entry_of_a_test_that_now_passes(tmp_path):
    write(tmp_path, PLUGGED)
    (tmp_path / "toy.toml").write_text("")
    (tmp_path / "own.toml").write_text(entry("xfail", 'test = "test_b"', 'device = "cpu"'))
    printed = python(tmp_path, "-m", "pytest", "--expectations", "own.toml").stdout
    assert "Unexpected success: It passed, though" in printed and "AttributeError" not in printed
