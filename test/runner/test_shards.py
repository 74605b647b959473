import json
import random
import shutil
import sys
from collections import Counter

import pytest
from harness import devtest, load, python, write

from devtest import run_tests
from devtest.cli import main
from devtest.runner.plan import divide


def fleet(chance, tests, files, skew):
    """Files of very different sizes, whose tests have lengths that are skewed and alike by file."""
    sizes = Counter(chance.choices(range(files), [1 / (n + 1) for n in range(files)], k=tests))
    scales = {number: chance.lognormvariate(0, 1) for number in sizes}
    return {
        f"test_{number}.py": {
            f"T.test_{n}": scales[number] * chance.lognormvariate(-4, skew) for n in range(size)
        }
        for number, size in sizes.items()
    }


def loads(truth, divisions, count):
    """Return each shard's seconds, having checked that each test is in exactly one."""
    sums = [0.0] * count
    for file, tests in truth.items():
        division, taken = divisions[file], []
        for shard in filter(division.has_tests_for, range(1, count + 1)):
            part = division.tests_of(tests, shard)
            taken += part
            sums[shard - 1] += sum(tests[name] for name in part)
        assert sorted(taken) == sorted(tests)
    return sums


def test_the_slowest_of_64_shards_is_near_the_ideal():
    truth = fleet(random.Random(0), 100_000, 400, skew=1.8)
    sums = loads(truth, divide(dict.fromkeys(truth), truth, 64), 64)
    longest = max(max(tests.values()) for tests in truth.values())
    assert max(sums) <= 1.05 * max(sum(sums) / 64, longest)


@pytest.mark.parametrize("seed", range(40))
def test_each_test_is_in_one_shard_whatever_is_known(seed):
    chance = random.Random(seed)
    truth = fleet(chance, chance.choice([1, 10, 300]), chance.choice([1, 5, 40]), skew=3)
    estimates = {file: chance.choice([None, 0, 1, 1000]) for file in truth}
    timings = {
        file: {name: chance.choice([0, s]) for name, s in [*tests.items(), ("T.gone", 5)][::2]}
        for file, tests in truth.items()
        if chance.random() < 0.5
    }
    count = chance.choice([1, 2, 7, 64])
    divisions = divide(estimates, timings, count)
    loads(truth, divisions, count)
    assert divisions == divide(dict(reversed(estimates.items())), timings, count)


SOURCE = """
devtest.register_cpu_ci({seconds}, "all")
open("imported", "a").write(__file__[-4])

@devtest.instantiate_parametrized_tests
class {name}(TestCase):
    @devtest.parametrize("n", range({count}))
    def test(self, n): pass
"""


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """A folder with the streams 1, 2 and 3 of three shards."""
    folder = tmp_path_factory.mktemp("shards")
    for name, seconds in (("A", 10), ("B", 20)):
        source = SOURCE.format(name=name, seconds=seconds, count=seconds)
        write(folder, source, f"test_{name.lower()}.py")
    for shard, imported in (("1", "a"), ("2", "b"), ("3", "b")):
        done = devtest(folder, "run", "--shard", f"{shard}/3", "-j", 1, PYTHONHASHSEED=shard)
        assert len(done.events.outcomes) == 10 and (folder / "imported").read_text() == imported
        (folder / "imported").unlink()
        (folder / "events.jsonl").rename(folder / shard)
    return folder


@pytest.fixture
def report(shards, tmp_path, monkeypatch, capsys):
    shutil.copytree(shards, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def call(*words):
        with pytest.raises(SystemExit) as stop:
            main(["report", *words])
        return stop.value.code, capsys.readouterr().err

    return call


def test_shards_merge_and_give_timings_for_the_next_run(report, tmp_path):
    status, printed = report(
        "3", "1", "2", "--timings", "t.json", "--junit", "x", "--events", "all"
    )
    assert status == 0 and "Ran 30 tests" in printed
    assert (tmp_path / "x").read_text().count("<testcase") == 30
    assert report("all")[0] == 0
    timings = json.loads((tmp_path / "t.json").read_text())
    timings["files"]["test_b.py"]["B.test_n_7"] = 100
    (tmp_path / "t.json").write_text(json.dumps(timings))
    done = python(tmp_path, "test_b.py", "--shard", "1/2", "--timings", "t.json", "-v")
    assert "Ran 1 test" in done.stderr and "B.test_n_7" in done.stderr


def rewritten(change):
    return lambda lines: [json.dumps(change(json.loads(line))) + "\n" for line in lines]


def replaced(old, new):
    return lambda lines: [line.replace(old, new) for line in lines]


FAILURE = {"outcome": "failed", "type": "AssertionError", "message": "", "text": "No."}


@pytest.mark.parametrize(
    ("edit", "streams", "status", "text"),
    [
        (list, "1 3", 1, "Missing shard: 2/3"),
        (list, "1 2 3 2", 1, "Doubled shard: 2/3"),
        (list, "1 2 3 4", 2, "Cannot read 4"),
        (list, "1 2 3 --events 2", 2, "would be overwritten"),
        (lambda lines: [], "1 2 3", 1, "The run died"),
        (lambda lines: [*lines[:5], lines[5][:20]], "1 2 3", 1, "not run: its run died"),
        (lambda lines: lines[:3] + lines[4:], "1 2 3", 1, "never reported"),
        (lambda lines: lines[:4] + lines[3:], "1 2 3", 1, "reported twice"),
        (lambda lines: [*lines[:2], "nonsense\n", *lines[2:]], "1 2 3", 2, "2:3: this is not an"),
        (lambda lines: ["\ufeff", *(line[:-1] + "\r\n\r\n" for line in lines)], "1 2 3", 0, "OK"),
        (rewritten(lambda e: e | {"new": 1}), "1 2 3", 0, "OK"),
        (rewritten(lambda e: e | {"plan": "other"}), "1 2 3", 1, "not shards of one run"),
        (rewritten(lambda e: e | {"digest": "other"}), "1 2 3", 1, "did not find the same tests"),
        (rewritten(lambda e: e | {"outcome": "failed"}), "1 2 3", 1, "FAILED (failures=10)"),
        (rewritten(lambda e: e | {"outcome": "fine"}), "1 2 3", 2, "`outcome` cannot be 'fine'"),
        (rewritten(lambda e: e | {"status": 2}), "1 2 3", 1, "ended with status 2"),
        (rewritten(lambda e: e | {"version": 2}), "1 2 3", 2, "version 2 is newer"),
        (rewritten(lambda e: e | {"shards": 10**10}), "2", 2, "a run has at most 10000"),
        (rewritten(lambda e: e | {"shard": 4}), "1 2 3", 2, "no shard 4 of 3"),
        (rewritten(lambda e: e | {"shards": 0}), "2", 2, "no shard 2 of 0"),
        (rewritten(lambda e: e | {"seconds": 10**400}), "1 2 3", 2, "`seconds` cannot be 1000"),
        (rewritten(lambda e: e | {"seconds": float("nan")}), "1 2 3", 2, "cannot be nan"),
        (rewritten(lambda e: e | {"tests": "abc"}), "1 2 3", 2, "`tests` cannot be 'abc'"),
        (rewritten(lambda e: e | {"file": "x" * 10**5}), "1 2 3", 2, "`file` cannot be"),
        (rewritten(lambda e: e | {"incidents": [FAILURE]}), "1 2 3", 1, "FAILED (failures=10)"),
        (replaced('"shards"', '"Shards"'), "1 2 3", 2, "`Shards` should be `shards`"),
        (replaced('"result"', '"Result"'), "1 2 3", 2, "`event` cannot be 'Result'"),
        (lambda lines: ["\0" * 2**21], "2", 2, "2:1: this is not an event"),
        (lambda lines: [lines[0], lines[-1]], "1 2 3", 1, "its results are missing"),
        (lambda lines: [*lines, lines[0][:30]], "1 2 3", 2, "this is not an event"),
        (lambda lines: lines[1:], "2", 2, "the first event must be `began`"),
    ],
)
def test_streams_that_do_not_fit_do_not_pass(report, tmp_path, edit, streams, status, text):
    stream = tmp_path / "2"
    stream.write_bytes("".join(edit(stream.read_text().splitlines(keepends=True))).encode())
    found, printed = report(*streams.split())
    assert found == status and text in printed


def test_each_run_in_a_joined_file_counts(report, tmp_path):
    joined = "".join((tmp_path / name).read_text() for name in "123")
    (tmp_path / "joined").write_text(joined.replace('"status": 0', '"status": 1', 1))
    status, printed = report("joined")
    assert status == 1 and "ended with status 1" in printed


def test_a_failure_without_an_incident_is_no_skip_in_junit(report, tmp_path):
    stream = tmp_path / "2"
    stream.write_text(stream.read_text().replace('"passed"', '"failed"', 1))
    assert report("1", "2", "3", "--junit", "x")[0] == 1
    assert (tmp_path / "x").read_text().count("<failure") == 1


def test_the_first_run_needs_no_timings_but_all_shards_must_agree(report, tmp_path, monkeypatch):
    def run_shard(index):
        module = load(SOURCE.format(name="B", seconds=20, count=20), __file__="test_b.py")
        monkeypatch.setitem(sys.modules, "__main__", module)
        flags = f"--timings ci/timings.json --shard {index}/2 --events s{index}"
        with pytest.raises(SystemExit) as stop:
            run_tests(["test_b.py", *flags.split()])
        assert stop.value.code == 0

    run_shard(1)
    run_shard(2)
    status, printed = report("s1", "s2", "--timings", "ci/timings.json")
    assert status == 0 and "Ran 20 tests" in printed
    assert printed.count("ci/timings.json does not exist") == 3  # Each shard, and the merge.
    run_shard(2)
    status, printed = report("s1", "s2")
    assert status == 1 and "not shards of one run" in printed


def test_a_misspelt_timings_file_is_named(report, tmp_path):
    report("1", "2", "3", "--timings", "timings.json")
    done = devtest(tmp_path, "run", "test_a.py", "--timings", "timing.json", "-q", "-j", 1)
    assert "timing.json does not exist" in done.stderr and "mean 'timings.json'?" in done.stderr


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('{"version": 1, "files": {"a": {"b": 1e308}}}', "b takes 1e+308 seconds"),
        ('{"version": 1, "Files": {}}', "the keys `version` and `files`"),
        ('{"version": 1, "files": {"a": 3}}', "`files` must be"),
        ('{"version": 2, "files": {}}', "it has version 2"),
        ("[" * 10**6, "is not a timings file"),
    ],
    ids=range(5),
)
def test_bad_timings_are_refused(tmp_path, text, complaint):
    (tmp_path / "t.json").write_text(text)
    done = devtest(tmp_path, "run", "--timings", "t.json")
    assert done.returncode == 2 and complaint in done.stderr
