"""The fields that say what a failure's text or a skip's reason also says."""

import json
import sys

import pytest
from harness import load

from devtest import run_tests
from devtest.report.reader import read_events

SUITE = """
from devtest._base.events import DeviceFaultNote, UnsupportedReason

class T(TestCase):
    def test_no_kernel(self): self.skipTest(UnsupportedReason.because("no kernel"))
    def test_own_reason(self): self.skipTest("Unsupported: by us")
    def test_own_message(self): self.fail("It is unusable in this process")
    def test_fault(self):
        error = OSError()
        error.add_note(DeviceFaultNote("It left cpu unusable in this process"))
        raise error
"""


@pytest.fixture
def stream(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", load(SUITE, __file__="test_it.py"))
    with pytest.raises(SystemExit):
        run_tests(["test_it.py", "--events", str(tmp_path / "events")])
    return tmp_path / "events"


def fields_in(stream):
    """Return the tests that lack a kernel, those with a device fault, and the rerun commands."""
    results = [event for event in read_events(stream) if hasattr(event, "incidents")]
    return (
        {result.name for result in results if result.unsupported},
        {result.name for result in results for each in result.incidents if each.device_fault},
        {each.rerun.split()[-1] for result in results for each in result.incidents},
    )


def test_the_fields_do_not_depend_on_wording(stream):
    failed = {"T.test_fault", "T.test_own_message"}
    assert fields_in(stream) == ({"T.test_no_kernel"}, {"T.test_fault"}, failed)


def test_a_stream_without_the_fields_gets_them_from_its_text(stream):
    def drop_fields(fields):
        return {
            k: v for k, v in fields.items() if k not in ("unsupported", "rerun", "device_fault")
        }

    events = [json.loads(line, object_hook=drop_fields) for line in stream.read_text().splitlines()]
    stream.write_text("".join(f"{json.dumps(event)}\n" for event in events))
    failed = {"T.test_fault", "T.test_own_message"}
    assert fields_in(stream) == ({"T.test_no_kernel", "T.test_own_reason"}, failed, failed)
