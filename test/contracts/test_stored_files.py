"""Files that version 0.1.0 wrote, in ``version_1/``, must open whole in every later release."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import harness
import pytest
import torch

import devtest

SHARDS = ["shard-1.jsonl", "shard-2.jsonl"]


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).with_name("version_1"), tmp_path / "stored")


def junit_cases(path):
    return {
        (case.get("classname"), case.get("name")): [(e.tag, e.attrib, e.text) for e in case]
        for case in ElementTree.parse(path).iter("testcase")
    }


def keys_by_kind(events):
    keys = {}
    for event in events:
        keys.setdefault(event["event"], set()).update(event)
        for incident in event.get("incidents", ()):
            keys.setdefault("incident", set()).update(incident)
    return keys


def test_stored_events_give_the_same_junit_timings_and_keys(stored):
    flags = ["--junit", "new.xml", "--timings", "new.json", "--events", "events.jsonl"]
    done = harness.devtest(stored, "report", *SHARDS, *flags)
    assert done.returncode == 1, done.stderr
    assert "FAILED (failures=1, errors=1, skipped=1, expected failures=1)" in done.stderr
    assert junit_cases(stored / "new.xml") == junit_cases(stored / "junit.xml")
    new, old = (json.loads((stored / name).read_text()) for name in ("new.json", "timings.json"))
    assert new == old
    lines = [line for name in SHARDS for line in (stored / name).read_text().splitlines()]
    written = keys_by_kind(done.events)
    for kind, keys in keys_by_kind(map(json.loads, lines)).items():
        assert keys <= written[kind], kind


def test_a_run_reads_stored_expectations_and_timings(stored):
    flags = ["--expectations", "expectations.toml", "--timings", "timings.json", "--shard", "1/1"]
    done = harness.devtest(stored, "run", "suite.py", *flags)
    assert done.returncode == 0 and not done.events.of("remark"), done.stderr
    assert "OK (skipped=1, expected failures=3)" in done.stderr


@pytest.mark.parametrize(("phase", "divergence"), [(1j, None), (-1j, "phase")])
def test_a_stored_recording_is_compared_with_a_new_one(stored, phase, divergence):
    with devtest.record(None, stored / "new"):
        devtest.dump("weights", torch.arange(6.0).view(2, 3).bfloat16(), layer=1)
        devtest.dump("batch", {"ids": torch.tensor([3, 1]), "text": "hello"})
        devtest.dump("phase", torch.tensor([phase, 2]))
    diff = devtest.diff_runs(stored / "recording", stored / "new")
    assert (len(diff.rows), diff.first_divergence) == (4, divergence)
