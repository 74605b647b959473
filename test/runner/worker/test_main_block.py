"""Tests that a file makes in its main block, under the runners that import it."""

import pytest
from harness import PRELUDE, devtest, python

HELPERS = """
def add(cls): setattr(cls, "test_added", lambda self: self.fail())
def run_tests(cls):
    add(cls)
    import unittest; unittest.main()
def benchmark():
    class Model: pass
    setattr(Model, "ran", open("ran", "w"))
class Maker:
    @staticmethod
    def make(scope, base): scope["TestMade"] = type("TestMade", (base,), {"test": lambda s: 1 / 0})
"""
START = "import helpers\nclass TestA(TestCase):\n def test(self): pass\n"
BLOCKS = {
    "helper": "helpers.add(TestA); devtest.run_tests()",
    "method": "helpers.Maker.make(globals(), TestCase); unittest.main()",
    "imported": "from helpers import add; add(TestA); raise SystemExit(unittest.main())",
    "nested": "main()",
    "guarded": "TestA.test_added = lambda self: self.fail()\n if not torch: devtest.run_tests()",
    "typed": "Made = type('Made', (TestCase,), {'test': lambda s: 1 / 0}); devtest.run_tests()",
    "own_runner": "from helpers import run_tests; run_tests(TestA)",
    "cleanup": "try: helpers.add(TestA); devtest.run_tests()\n finally: del TestA.test_added",
    "no_gpu": "import sys\n if torch: sys.exit(0)\n helpers.add(TestA); devtest.run_tests()",
    "imports": "import absent; from helpers import benchmark; benchmark(); devtest.run_tests()",
    "demo": "helpers.add(TestA); open('ran', 'w')",
    "settings": "open('ran', 'w'); torch.set_num_threads(1); devtest.run_tests()",
}
MAIN = "def main():\n helpers.add(TestA)\n devtest.run_tests()\n"


@pytest.fixture
def project(tmp_path):
    (tmp_path / "helpers.py").write_text(HELPERS)
    for name, block in BLOCKS.items():
        text = f'"""Not `if __name__ == "__main__":`."""\n{PRELUDE}{START}{MAIN}'
        (tmp_path / f"test_{name}.py").write_text(f"{text}if __name__ == '__main__':\n {block}\n")
    return tmp_path


def test_a_block_is_run_only_if_it_makes_tests(project):
    results = devtest(project, "run").events.of("result")
    failed = {result["file"] for result in results if result["outcome"] != "passed"}
    assert failed == {f"test_{name}.py" for name in list(BLOCKS)[:8]} and len(results) == 20
    assert "8 failed, 12 passed" in python(project, "-m", "pytest").stdout
    assert not (project / "ran").exists()
