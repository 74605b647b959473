"""The commands in the README and the tutorial must print what those pages show."""

import doctest
import re
import shlex
import shutil
import textwrap
from pathlib import Path

from harness import python

ROOT = Path(__file__).parents[1]


def code_blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    found = re.findall(rf"^\.\. code-block:: {language}\n\n((?:   .*\n|\n)+)", text, re.MULTILINE)
    return [textwrap.dedent(block).strip() for block in found]


def check_commands(page, folder):
    blocks = code_blocks(page, "console")
    assert blocks
    for block in blocks:
        command, _, expected = block.partition("\n")
        _, program, *arguments = shlex.split(command)
        done = python(folder, *([] if program == "python" else ["-m", program]), *arguments)
        output = (done.stdout + done.stderr).strip()
        assert doctest.OutputChecker().check_output(expected, output, doctest.ELLIPSIS), output


def test_the_readme(tmp_path):
    [source] = code_blocks("README.rst", "python")
    (tmp_path / "test_abs.py").write_text(source, encoding="utf-8")
    check_commands("README.rst", tmp_path)


def test_the_tutorial(tmp_path):
    shutil.copy(ROOT / "examples" / "tutorial" / "test_center.py", tmp_path)
    check_commands("docs/tutorial.rst", tmp_path)
