"""What a run on simulated CUDA reports and stores, and the GPU that each of its workers gets."""

import json
import sys
import tomllib
from xml.etree import ElementTree

import pytest
from harness import Events, devtest, python, slow, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="simulated CUDA needs Linux")

SUMMARY = "CUDA was simulated (2 GPUs, capability 8.0, 16GB)."
TESTS = """
import os, threading

def needs_a_gpu(): torch.cuda.ExternalStream(1)

class T(TestCase):
    def test_passes(self, device): pass
    def test_fails(self, device): self.fail()
    def test_crashes(self, device): os.abort()
    def test_needs_a_gpu(self, device): needs_a_gpu()
    def test_in_thread(self, device):
        done = []
        thread = threading.Thread(target=lambda: done.append(needs_a_gpu()))
        thread.start()
        thread.join()
        self.assertTrue(done)
devtest.instantiate_device_type_tests(T, globals(), only_for="cuda")
"""
REAL_ENTRIES = """device = "cuda"

[[xfail]]
test = "TCUDA.test_passes_cuda"
reason = "fails on a real GPU"

[[skip]]
file = "test_it.py"
test = "TCUDA.test_only_on_a_real_gpu"
reason = "matches no test here"
"""


@pytest.fixture(scope="module", autouse=True)
def allow_cuda_classes():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTORCH_TESTING_DEVICE_EXCEPT_FOR")
        yield


@pytest.fixture(scope="module", params=["flag", slow("call")])
def run(request, tmp_path_factory, allow_cuda_classes):
    """One run that writes every report, simulated through the flag or by the file itself."""
    folder, by_flag = tmp_path_factory.mktemp("run"), request.param == "flag"
    write(folder, TESTS if by_flag else f"devtest.enable_sim('cuda')\n{TESTS}")
    (folder / "known.toml").write_text(REAL_ENTRIES)
    words = ["run", "-j1", "--expectations=known.toml", *["--simulate=cuda"] * by_flag]
    done = devtest(folder, *words, "--junit=j.xml", "--html=page.html", "--update-expectations")
    done.folder, done.words, done.by_flag = folder, words, by_flag
    return done


def test_every_report_says_so(run):
    assert run.stderr.splitlines()[-5].startswith(SUMMARY), run.stderr
    assert run.stderr.endswith("FAILED (failures=1, errors=1, skipped=2)\n")
    assert SUMMARY in (run.folder / "page.html").read_text()
    assert SUMMARY in ElementTree.parse(run.folder / "j.xml").find(".//property").get("value")
    assert {result["simulation"] for result in run.events.of("result")} == {"cuda"}
    assert SUMMARY in devtest(run.folder, "report", "events.jsonl").stderr


@pytest.mark.parametrize("name", ["TCUDA.test_needs_a_gpu_cuda", "TCUDA.test_in_thread_cuda"])
def test_what_needs_a_real_gpu_is_skipped_as_unsupported(run, name):
    result = run.events.results[name]
    assert result["unsupported"] and "ExternalStream needs a real GPU" in result["reason"]


def test_the_entries_for_real_cuda_are_left_alone(run):
    text = (run.folder / "known.toml").read_text()
    assert text.startswith(REAL_ENTRIES) and "matches no test" not in run.stderr
    added = tomllib.loads(text.removeprefix(REAL_ENTRIES))
    assert [entry["device"] for entry in added["xfail"] + added["skip"]] == ["simulated_cuda"] * 2


@pytest.mark.slow
def test_the_added_entries_apply_to_the_next_simulated_run(run):
    assert python(run.folder, "-m", "devtest", *run.words).returncode == 0


def write_real_events(run):
    """Write the events that a real GPU would have given."""
    lines = [json.dumps({**event, "simulation": ""}) + "\n" for event in run.events]
    (run.folder / "real.jsonl").write_text("".join(lines))


def test_simulated_and_real_runs_are_not_merged(run):
    write_real_events(run)
    done = devtest(run.folder, "report", "real.jsonl", "events.jsonl")
    assert done.returncode == 1 and "real.jsonl simulated nothing" in done.stderr
    assert SUMMARY in done.stderr


def test_timings_are_kept_apart(run):
    if not run.by_flag:
        pytest.skip("such a file is simulated in every run")
    stored = [path.name for path in (run.folder / ".devtest_cache").glob("*.json")]
    assert len(stored) == 1 and stored[0].endswith(".simulated.json")
    write_real_events(run)
    devtest(run.folder, "report", "real.jsonl", "--timings=real.json")
    done = devtest(run.folder, "report", "events.jsonl", "--timings=real.json")
    assert done.returncode == 2 and "timings of a run without simulated CUDA" in done.stderr
    devtest(run.folder, "report", "events.jsonl", "--timings=simulated.json")
    (run.folder / "empty").mkdir()
    for timings in ("simulated.json", "events.jsonl"):
        done = python(run.folder, "-m", "devtest", "run", "empty", f"--timings={timings}")
        assert "timings of a run with simulated CUDA, so it is not used" in done.stderr


ELSEWHERE = """
import threading

def needs_a_gpu(): torch.cuda.ExternalStream(1)

class Ranks(devtest.DistributedTestBase):
    world_size = 2
    def test(self): self.rank and needs_a_gpu()

class Fixture(TestCase):
    @classmethod
    def setUpClass(cls): needs_a_gpu()
    def test(self): pass

class Plain(unittest.TestCase):
    def test(self):
        thread = threading.Thread(target=needs_a_gpu)
        thread.start()
        thread.join()
"""


@pytest.mark.slow
def test_a_rank_a_fixture_and_an_import_skip_too(tmp_path):
    write(tmp_path, ELSEWHERE)
    write(tmp_path, "torch.cuda.ExternalStream(1)", "test_import.py")
    (tmp_path / "test_plain.py").write_text(
        "import torch\ndef test(): torch.cuda.ExternalStream(1)"
    )
    results = devtest(tmp_path, "run", "--simulate=cuda").events.results
    assert {name: result["unsupported"] for name, result in results.items()} == dict.fromkeys(
        ["Ranks.test", "Fixture.test", "Plain.test", "import", "test"], True
    )


OPERATORS = """
def kernel(x):
    if x.is_cuda:
        torch.cuda.ExternalStream(1)
    return x + 1

def samples(op, device, dtype, requires_grad=False, **options):
    x = torch.ones(3, device=device, dtype=dtype, requires_grad=requires_grad)
    yield devtest.SampleInput(x)

fields = dict(op=kernel, dtypes=[torch.float32], sample_inputs_func=samples)
OPS = [devtest.OpInfo("mine", lambda x: x + 1, **fields)]
"""


@pytest.mark.slow
def test_check_shows_it_as_unsupported(tmp_path):
    write(tmp_path, OPERATORS, "mine.py")
    done = devtest(tmp_path, "check", "mine:OPS", "--simulate=cuda", "--device=cuda")
    assert done.returncode == 0, done.stderr
    assert ["mine", "none"] in [line.split()[:2] for line in done.stdout.splitlines()], done.stdout
    assert SUMMARY in done.stdout


@pytest.mark.slow
def test_one_process_writes_the_same_events(tmp_path):
    write(tmp_path, f"devtest.enable_sim('cuda')\n{TESTS}")
    done = python(tmp_path, "test_it.py", "-k", "passes or thread", "--events=e.jsonl")
    assert SUMMARY in done.stderr and done.stderr.endswith("OK (skipped=1)\n")
    assert [event.get("simulation") for event in Events(tmp_path / "e.jsonl")].count("cuda") == 3


OWN_GPU = """
ON_IMPORT = torch.ones(1, device="cuda")

class T(TestCase):
    def test(self, device):
        ON_IMPORT + torch.ones(1, device=device)
        gpus = range(torch.cuda.device_count())
        print(device, [torch.cuda.get_device_properties(gpu).pci_bus_id for gpu in gpus])
devtest.instantiate_device_type_tests(T, globals(), only_for="cuda")
"""


@pytest.mark.parametrize(
    ("visible", "orders"),
    [
        (None, ["[0, 1, 2]", "[1, 2, 0]"]),
        slow("2,0", ["[0, 2]", "[2, 0]"]),
        slow("1,2,7,0", ["[1, 2]", "[2, 1]"]),
        slow("-1", ["[0, 1, 2]", "[0, 1, 2]"]),
    ],
)
def test_the_gpu_of_each_worker_is_its_first(tmp_path, monkeypatch, visible, orders):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    variables = {"CUDA_VISIBLE_DEVICES": visible} if visible else {}
    write(tmp_path, OWN_GPU, "test_a.py")
    write(tmp_path, OWN_GPU, "test_b.py")
    done = devtest(tmp_path, "run", "-j2", "--simulate=cuda:gpus=3", **variables)
    outputs = sorted(result["output"] for result in done.events.of("result"))
    assert outputs == [f"cuda:0 {order}\n" for order in orders], done.stderr
