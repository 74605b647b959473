"""A device that is asked for is on before any import, and a run that ignores it is not OK."""

import pytest
from harness import devtest, python, slow, write

RUNNERS = ["test_it.py", "-m pytest", "-m devtest run"]
PLAIN = "class P(TestCase):\n def test_plain(self): pass\n"
GENERIC = """
class G(TestCase):
    def test_generic(self, device): pass
devtest.instantiate_device_type_tests(G, globals())
"""
ASKS_EARLY = """
import project
class T(TestCase):
    @unittest.skipIf(not project.HAS_ACCELERATOR, "needs one")
    def test(self): torch.ones(1, device="sim")
"""


@pytest.mark.parametrize(
    "command",
    [
        *(f"{runner} --device=sim" for runner in RUNNERS[:2]),
        slow("-uW ignore -m test_it --device=sim"),
        slow("-m devtest run --device=sim"),
        "-m devtest run --device=cpu,sim",
    ],
)
def test_the_device_is_on_before_the_project_is_imported(tmp_path, command):
    (tmp_path / "project.py").write_text(
        "import torch\nHAS_ACCELERATOR = torch.accelerator.is_available()"
    )
    (tmp_path / "conftest.py").write_text("import project")
    path = write(tmp_path, ASKS_EARLY)
    path.write_text("import project\n" + path.read_text())
    done = python(tmp_path, *command.split())
    assert done.returncode == 0 and "skipped" not in done.stdout + done.stderr, done.stderr


@pytest.mark.parametrize("runner", [*RUNNERS, slow("-m pytest -n 2")])
def test_a_device_that_nothing_is_for_or_uses(tmp_path, runner):
    write(tmp_path, PLAIN)
    done = python(tmp_path, *runner.split(), "--device=cpu,sim")
    assert done.returncode == 5 and "no selected test is for it" in done.stdout + done.stderr


@pytest.mark.parametrize("runner", [RUNNERS[0], *map(slow, RUNNERS[1:])])
def test_a_test_that_a_keyword_leaves_out_still_counts(tmp_path, runner):
    write(tmp_path, PLAIN + GENERIC)
    assert python(tmp_path, *runner.split(), "--device=sim", "-k", "plain").returncode == 0


def test_the_variable_asks_for_no_test(tmp_path):
    write(tmp_path, PLAIN)
    assert devtest(tmp_path, "run", PYTORCH_TESTING_DEVICE_ONLY_FOR="sim").returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(("second", "status"), [slow(GENERIC, 0), (PLAIN, 5)])
def test_shards_with_files_of_their_own_are_judged_together(tmp_path, second, status):
    for name, source in (("a", PLAIN), ("b", second)):
        write(tmp_path, f"devtest.register_cpu_ci(1, 's')\n{source}", f"test_{name}.py")
    for n in "12":
        flags = f"-m devtest run --device sim --shard {n}/2 --events {n}.jsonl".split()
        assert python(tmp_path, *flags).returncode == 0
    assert devtest(tmp_path, "report", "1.jsonl", "2.jsonl").returncode == status


@pytest.mark.slow
def test_starting_again_leaves_no_temporary_folder(tmp_path):
    path = write(tmp_path, f"import tempfile\nkept = tempfile.TemporaryDirectory(dir='.'){GENERIC}")
    path.write_text("FIRST = True\n" + path.read_text())
    assert python(tmp_path, path, "--device", "sim").returncode == 0
    assert not list(tmp_path.glob("tmp*"))


def test_a_script_that_imports_devtest_first_starts_once(tmp_path):
    path = write(tmp_path, f"print(torch.accelerator.is_available()){GENERIC}")
    done = python(tmp_path, path, "-v", "--device", "SIM")
    assert done.stdout == "True\n" and "test_generic_sim" in done.stderr


def test_a_program_that_cannot_be_started_again_says_so(tmp_path):
    done = python(tmp_path, "-c", "import devtest; devtest.run_tests()", "--device", "sim")
    assert done.returncode == 2 and "PYTORCH_TESTING_DEVICE_ONLY_FOR=sim" in done.stderr


@pytest.mark.parametrize(("device", "status"), [("sim", 0), slow("cpu", 5)])
def test_ranks_have_the_device_and_their_use_of_it_counts(tmp_path, device, status):
    source = f"""
        class T(devtest.MultiProcessTestCase):
            world_size = 1
            def setUp(self): self._spawn_processes()
            @unittest.skipIf(not torch.accelerator.is_available(), "needs one")
            def test(self): torch.ones(1, device="{device}")
    """
    done = python(tmp_path, write(tmp_path, source), "--device", "sim")
    assert done.returncode == status and "skipped" not in done.stderr, done.stderr
