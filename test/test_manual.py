"""The commands in the README and the guides must print what those pages show."""

import doctest
import re
import shlex
import shutil
import textwrap
from pathlib import Path

import pytest
from harness import python

ROOT = Path(__file__).parents[1]


def code_blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    found = re.findall(rf"^\.\. code-block:: {language}\n\n((?:   .*\n|\n)+)", text, re.MULTILINE)
    return [textwrap.dedent(block).strip() for block in found]


def check_commands(page, folder, **variables):
    blocks = code_blocks(page, "console")
    assert blocks
    for block in blocks:
        command, _, expected = block.partition("\n")
        _, program, *arguments = shlex.split(command)
        module = [] if program == "python" else ["-m", program]
        done = python(folder, *module, *arguments, **variables)
        output = (done.stdout + done.stderr).strip()
        assert doctest.OutputChecker().check_output(expected, output, doctest.ELLIPSIS), output


GUIDES = [
    "docs/how-to/check-a-kernel.rst",
    "docs/how-to/test-without-a-gpu.rst",
    "docs/how-to/test-triton-kernels.rst",
]


@pytest.mark.parametrize("page", ["README.rst", *GUIDES])
def test_a_page_that_shows_its_files(tmp_path, page):
    for source in code_blocks(page, "python"):
        name = source.splitlines()[0].removeprefix("# ")
        (tmp_path / name).write_text(source, encoding="utf-8")
    check_commands(page, tmp_path, PYTORCH_TESTING_DEVICE_EXCEPT_FOR="")


def test_the_tutorial(tmp_path):
    shutil.copy(ROOT / "examples" / "tutorial" / "test_center.py", tmp_path)
    check_commands("docs/tutorial.rst", tmp_path)
