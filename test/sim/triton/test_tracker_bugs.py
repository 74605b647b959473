"""Bugs from other projects' trackers. Each is reported at its line, and its correction is not."""

import inspect
import linecache
import re

import pytest
from sim.triton.tracker_bugs import bounds, races

import devtest

CASES = [
    pytest.param(case, heading, id=name)
    for module, heading in ((bounds, "Out-of-bounds"), (races, "Race between programs"))
    for name, case in vars(module).items()
    if inspect.isfunction(case) and case.__module__ == module.__name__ and name[0] != "_"
]


@pytest.mark.parametrize(("case", "heading"), CASES)
def test_the_bug_is_reported_at_its_lines(device, case, heading):
    with pytest.raises(devtest.SanitizerError, match=heading) as caught:
        case(device, fixed=False)
    places = re.findall(r", at (\S+):(\d+)", str(caught.value))
    assert places
    for path, number in places:
        assert "# BUG" in linecache.getline(path, int(number)), caught.value


@pytest.mark.parametrize(("case", "heading"), CASES)
def test_the_correction_is_quiet_and_right(device, case, heading):
    devtest.assert_close(*case(device, fixed=True))
