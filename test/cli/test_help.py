from harness import python

SCRIPT = """
import contextlib, sys
from devtest.cli import COMMANDS, main

for words in [[], *([name] for name in COMMANDS)]:
    with contextlib.suppress(SystemExit):
        main([*words, "--help"])
    assert not {"torch", "numpy"} & set(sys.modules), words
"""


def test_no_help_imports_torch(tmp_path):
    done = python(tmp_path, "-c", SCRIPT)
    assert done.returncode == 0 and "usage: devtest report" in done.stdout, done.stderr
