"""The table in rules/ holds on simulated CUDA, on sim, and on a real GPU if there is one."""

import functools
import inspect
import multiprocessing
import pathlib
import re

import pytest
import torch
from sim.rules import load_rules
from sim.rules.processes import PreparedProcess

pytestmark = pytest.mark.skipif(
    "fork" not in multiprocessing.get_all_start_methods(), reason="needs fork"
)

RULES = load_rules()
REAL_GPUS = torch.cuda.device_count()


def targets(rule, program):
    """Return the devices on which a rule's ``"wrong"`` or ``"right"`` program has one outcome."""
    if getattr(rule, program) is None:
        return []
    if not torch.accelerator.is_available():
        return ["simulated_cuda"] if rule.cuda_only else ["simulated_cuda", "sim"]
    if rule.gpus <= REAL_GPUS and (program == "right" or rule.deterministic):
        return ["real_cuda"]
    return []


def cases(program):
    return [(target, name) for name, rule in RULES.items() for target in targets(rule, program)]


@pytest.fixture(scope="module")
def process_for(request):
    @functools.cache
    def start(target):
        device = "sim" if target == "sim" else "cuda"
        process = PreparedProcess(device, simulated=target != "real_cuda")
        request.addfinalizer(process.close)
        return process

    return start


def run_program(process, name, program):
    failure = process.run(name, program)
    if failure and "needs torch 2.13" in failure.message and torch.__version__ < "2.13":
        pytest.skip(failure.message)
    return failure


def names_line(message, rule, line):
    file = re.escape(pathlib.Path(inspect.getfile(rule.wrong)).name)
    return re.search(rf'{file}(:|", line ){line}\b', message) is not None


@pytest.mark.parametrize(("target", "name"), cases("wrong"))
def test_a_wrong_program_stops_at_the_faulty_line(process_for, target, name):
    rule, process = RULES[name], process_for(target)
    failure = run_program(process, name, "wrong")
    assert failure is not None, f"The program was not stopped. Source: {rule.source}"
    details = failure.traceback or failure.message
    assert re.search(rule.message, failure.message), details

    fault, earlier, reported = map(rule.marked_line, ("fault", "earlier access", "reported here"))
    if not process.simulated and reported:
        # A GPU reports a deferred error at any later call, and does not say where it came from.
        assert fault <= failure.line <= reported, details
        return
    assert failure.line == (reported or fault), details
    if earlier or reported:
        assert names_line(failure.message, rule, fault), details
    if earlier:
        assert names_line(failure.message, rule, earlier), details


@pytest.mark.parametrize(("target", "name"), cases("right"))
def test_a_right_program_runs(process_for, target, name):
    failure = run_program(process_for(target), name, "right")
    if failure is not None:
        pytest.fail(failure.traceback or failure.message, pytrace=False)


def test_every_wrong_program_has_a_twin_and_a_faulty_line():
    for name, rule in RULES.items():
        assert rule.right is not None, name
        assert rule.wrong is None or rule.marked_line("fault"), name
