from pathlib import Path

import pytest
from harness import python

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_an_example_passes_as_a_script(path):
    done = python(EXAMPLES, path.name)
    assert done.returncode == 0 and "\nOK" in done.stderr, done.stderr
