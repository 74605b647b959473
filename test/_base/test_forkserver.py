"""Workers and ranks start and exit as new interpreters would, in any folder and any TMPDIR."""

import sys

import pytest
from harness import python, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="tests the fork servers")

SOURCE = """
import logging.handlers, os, tempfile

scratch = tempfile.TemporaryDirectory()
log = logging.getLogger("buffered")
log.addHandler(logging.handlers.MemoryHandler(9, target=logging.FileHandler("log")))

class Checks:
    def test_environment(self):
        self.assertEqual(torch.ones(2).sum(), 2)
        self.assertEqual(tempfile.gettempdir(), os.environ["TMPDIR"])
        self.assertNotIn("PYTHONSAFEPATH", os.environ)
        import neighbour
        log.warning(type(self).__name__)

class Worker(Checks, TestCase):
    pass

class Ranks(Checks, devtest.MultiProcessTestCase):
    world_size = 1

    def setUp(self):
        self._spawn_processes()
"""


@pytest.mark.parametrize("command", [("-m", "devtest", "run"), ()])
def test_a_long_tmpdir_and_files_named_like_libraries(tmp_path, command):
    (tests := tmp_path / "tests").mkdir()
    (tests / "neighbour.py").touch()
    (temporary := tmp_path / ("é" * 60)).mkdir()
    for name in ("torch", "numpy", "pickletools"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('the wrong {name}')")
    done = python(tmp_path, *command, write(tests, SOURCE), TMPDIR=str(temporary))
    assert done.returncode == 0 and "Ran 2 tests" in done.stderr, done.stderr
    assert not list(temporary.iterdir())
    assert sorted((tmp_path / "log").read_text().split()) == ["Ranks", "Worker"]


def test_workers_and_ranks_import_the_copy_that_their_script_did(tmp_path):
    (tmp_path / "pickletools.py").write_text("IS_LOCAL = True")
    source = """
        import pickletools
        class T(devtest.DistributedTestBase):
            world_size = 1
            def test(self): self.assertTrue(pickletools.IS_LOCAL)
    """
    done = python(tmp_path.parent, write(tmp_path, source), "-j1")
    assert done.returncode == 0 and "Ran 1 test" in done.stderr, done.stderr
