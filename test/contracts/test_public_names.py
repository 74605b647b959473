"""Each line of ``public_names.txt`` is a released name, followed by its named parameters."""

import inspect
from pathlib import Path

import devtest

LINES = Path(__file__).with_name("public_names.txt").read_text(encoding="utf-8").splitlines()
RELEASED = {name: parameters for name, *parameters in map(str.split, LINES)}


def test_the_exported_names_are_the_listed_ones():
    assert set(devtest.__all__) == set(RELEASED)
    assert [name for name in RELEASED if not hasattr(devtest, name)] == []


def test_released_parameters_keep_their_names_and_their_order():
    for name, released in RELEASED.items():
        if released:
            current = inspect.signature(getattr(devtest, name)).parameters
            assert [each for each in current if each in released] == released, name
