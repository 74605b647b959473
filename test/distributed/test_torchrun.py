"""Real launches on the loopback interface. Two launchers stand for two machines."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import harness
import pytest

import devtest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and loopback")

LAUNCHED = Path(__file__).with_name("launched.py")


def torchrun(folder, *arguments, machines=1, each=2, **variables):
    """Return the exit status and the output of each launcher."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={each}"]
    if machines == 1:
        command += ["--standalone", "--local-addr=127.0.0.1"]
    else:
        command += [f"--nnodes={machines}", "--master-addr=127.0.0.1"]
        command += [f"--master-port={devtest.find_free_port()}"]
    env = {**os.environ, "TMPDIR": str(folder), **variables}
    env["PYTHONPATH"] = str(Path(harness.__file__).parent)
    logs = [folder / f"machine-{number}.log" for number in range(machines)]
    with contextlib.ExitStack() as stack:
        launchers = []
        for number, log in enumerate(logs):
            words = [*command, f"--node-rank={number}", *map(str, arguments)]
            output = stack.enter_context(log.open("w"))
            launcher = subprocess.Popen(words, cwd=folder, env=env, stdout=output, stderr=output)
            stack.enter_context(launcher)
            stack.callback(launcher.terminate)
            launchers.append(launcher)
        statuses = [launcher.wait(200) for launcher in launchers]
    return statuses, [log.read_text() for log in logs]


def outcomes(folder, rank):
    return json.loads((folder / f"outcomes-{rank}.json").read_text())


SHARED = {
    "Endings.test_abort": ["error", "Rank 1 was killed by SIGABRT", "Rank 0 was stopped because"],
    "Endings.test_failure": ["fail", "Rank 0 failed", "wrong rank", "Rank 1 was stopped because"],
    "Endings.test_expected_failure": ["xfail"],
    "Endings.test_skip": ["skip", "not today"],
    "Endings.test_skip_by_decorator": ["skip", "not on this machine"],
    "Hang.test": ["error", "Rank 0 timed out after 3 s", "Rank 1 timed out", "Stack (most"],
    "Meetings.test_env": ["pass"],
    "Meetings.test_env_again": ["pass"],
    "Meetings.test_file_store": ["pass"],
    "Meetings.test_file_url": ["pass"],
    "SetUps.test_after": ["error", "after the start"],
    "SetUps.test_before": ["error", "before the start"],
    "Sizes.test_large": ["skip", "Needs 64 ranks; torchrun started 2"],
    "Sizes.test_small": ["pass"],
    "Sizes.test_uneven": ["error", "UsageError", "differs from rank to rank: [1, 2]"],
    "Stray.test_b_everywhere": ["pass"],
    "Together.test_a": ["pass"],
    "Together.test_b": ["fail", "Rank 1 failed"],
    "Together.test_c": ["pass"],
    "Together.test_d": ["pass"],
}
RANK_0_ALONE = {
    "Stray.test_a_on_rank_0": ["error", "is at __main__.Stray.test_b", "Select the same tests"],
    "Unplugged.test_a": ["error", "Rank 1 is lost", "Rank 0 was stopped because"],
    "Unplugged.test_b": ["error", "Rank 1 is lost"],
}


@pytest.mark.slow
def test_two_machines_report_the_same_outcomes(tmp_path):
    statuses, logs = torchrun(tmp_path, LAUNCHED, machines=2, each=1)
    assert statuses == [1, 1]
    for rank, expected in enumerate([SHARED | RANK_0_ALONE, SHARED]):
        seen = outcomes(tmp_path, rank)
        assert seen.keys() == expected.keys(), logs
        for name, (kind, *phrases) in expected.items():
            assert seen[name][0] == kind, (name, seen[name][1])
            assert all(phrase in seen[name][1] for phrase in phrases), seen[name][1]


@pytest.mark.launchers
@pytest.mark.parametrize(("machines", "each"), [(1, 3), (2, 2)])
def test_every_kind_of_rendezvous(tmp_path, machines, each):
    names = ("Meetings", "Sizes.test_small")
    statuses, logs = torchrun(tmp_path, LAUNCHED, *names, machines=machines, each=each)
    assert statuses == [0] * machines, logs
    for rank in range(machines * each):
        assert list(outcomes(tmp_path, rank).values()) == [["pass", ""]] * 5
    assert not list(tmp_path.glob("**/devtest-*"))


@pytest.mark.launchers
def test_a_launch_without_a_store_of_its_own(tmp_path):
    variables = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    statuses, logs = torchrun(tmp_path, LAUNCHED, "Meetings.test_env", **variables)
    assert statuses == [0] and outcomes(tmp_path, 1) == {"Meetings.test_env": ["pass", ""]}, logs


MIXED = """
    import os

    os.environ["MASTER_PORT"] = str(devtest.find_free_port())

    class Plain(TestCase):
        def test_local(self):
            self.assertEqual(os.environ["RANK"], "0", "red on one machine")

    class Ranked(devtest.DistributedTestBase):
        def test_sum(self, device):
            self.create_pg(device)
            total = torch.ones(())
            torch.distributed.all_reduce(total)
            self.assertEqual(total, 2)

        def test_wrong(self, device):
            print("printed by", self.rank)
            self.assertEqual(self.rank, 0)

    devtest.instantiate_device_type_tests(Ranked, globals(), only_for="cpu")
"""
RUNNERS = {"python": ((), "--junit"), "pytest": (("-m", "pytest"), "--junitxml")}


@pytest.mark.launchers
@pytest.mark.parametrize("runner", RUNNERS)
def test_only_rank_0_reports(tmp_path, runner):
    words, junit = RUNNERS[runner]
    file = harness.write(tmp_path, MIXED)
    statuses, logs = torchrun(tmp_path, *words, file, f"{junit}=out.xml", machines=2, each=1)
    assert statuses == [1, 1], logs
    assert "red on one machine" in logs[0] and "Rank 1 failed" in logs[0]
    assert "test_wrong" not in logs[1]
    assert "printed by 1" in "".join(logs)
    report = ElementTree.parse(tmp_path / "out.xml")
    assert len([*report.iter("failure"), *report.iter("error")]) == 2


@pytest.mark.launchers
@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize(("chosen", "status"), [("test_sum", 0), ("test_local", 1)])
def test_all_machines_exit_alike(tmp_path, runner, chosen, status):
    words, junit = RUNNERS[runner]
    arguments = (*words, harness.write(tmp_path, MIXED), "-k", chosen, f"{junit}=out.xml")
    statuses, logs = torchrun(tmp_path, *arguments, machines=2, each=1)
    assert statuses == [status] * 2, logs


@pytest.mark.launchers
@pytest.mark.parametrize("runner", RUNNERS)
def test_a_rank_that_selects_nothing_is_not_waited_for(tmp_path, runner):
    command = " ".join([sys.executable, *RUNNERS[runner][0], str(harness.write(tmp_path, MIXED))])
    script = f'{command} -k "$([ $RANK = 0 ] && echo test_sum || echo nothing)"'
    statuses, logs = torchrun(tmp_path, "--no-python", "sh", "-c", script, machines=2, each=1)
    assert statuses == [1, 1] and "Select the same tests on every rank" in logs[0], logs


@pytest.mark.launchers
def test_workers_under_torchrun_are_refused(tmp_path):
    arguments = ("-m", "pytest", "-n1", harness.write(tmp_path, MIXED), "-k", "test_sum")
    statuses, [log] = torchrun(tmp_path, *arguments, each=1)
    assert statuses == [1] and "without workers" in log, log
