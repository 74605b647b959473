"""A worker of ``devtest verify``: a process that runs one task, and sends back its result."""

import math
import os
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from os import _exit  # Bound here, since the candidate's calls of it are intercepted.

import torch

from devtest._base import call_journal, processes, simulation_state
from devtest.errors import UsageError
from devtest.sim.activation import enable_sim
from devtest.sim.triton import hooks as triton_hooks
from devtest.verify.instance_check import InstanceCheck, describe_error
from devtest.verify.models import reference_file
from devtest.verify.protocol import (
    CheckTask,
    DeviceChosen,
    NoVerdict,
    PlanTask,
    SizePlan,
    Stage,
    TaskFiles,
    TaskResult,
    VerifyRequest,
    format_sizes,
)
from devtest.verify.sizes import MAX_ELEMENTS, SizeSearch

# A problem that cannot be shrunk is still checked, until it is this much over the limit.
_MAX_EXCESS = 4


def main(
    request: VerifyRequest, task: PlanTask | CheckTask, files: TaskFiles, pipe: Connection
) -> None:
    output = os.open(files.output, os.O_WRONLY | os.O_APPEND)
    for descriptor in (1, 2):  # What the candidate prints must not get into the report.
        os.dup2(output, descriptor)
    processes.dump_stacks_on_death(os.open(files.stack, os.O_WRONLY | os.O_APPEND))
    processes.Watchdog()
    call_journal.open_journal(files.last_call, pipe.send)
    result = _run(request, task, pipe.send)
    processes.flush_standard_streams()
    pipe.send(result)
    _exit(0)  # The candidate's threads and exit handlers have no part in the verdict.


def _run(
    request: VerifyRequest, task: PlanTask | CheckTask, send: Callable[[object], object]
) -> TaskResult:
    sys.argv = [request.candidate]
    try:
        send(_choose_device())
        send(Stage.REFERENCE)
        if isinstance(task, PlanTask):
            return _plan(request.reference, task, lambda: send(Stage.REFERENCE))
        call_journal.begin_step(task.crashes, is_test=True)
        check = InstanceCheck(request, task, send)
    except UsageError as error:
        return NoVerdict(str(error))
    except BaseException as error:
        place = f" with {format_sizes(task.sizes)}" if isinstance(task, CheckTask) else ""
        return NoVerdict(f"The reference fails{place}.\n{describe_error(error)}")
    return check.run()


def _choose_device() -> DeviceChosen:
    triton_hooks.extend_interpreter()
    simulation_state.enable()
    if not torch.cuda.is_available():
        enable_sim("cuda")
    return DeviceChosen(torch.cuda.get_device_name(), simulation_state.enabled())


def _plan(path: str, task: PlanTask, on_progress: Callable[[], object]) -> TaskResult:
    reference = reference_file(path)
    try:
        search = SizeSearch(reference, on_progress)
    except Exception as error:
        # If the reference is simply broken, the next worker says so.
        reason = f"{type(error).__name__}: {error}".partition("\n")[0]
        text = f"The sizes were not shrunk, since the reference fails on the meta device: {reason}"
        return SizePlan({}, [{}], [], [text])
    elements = search.elements(search.smallest)
    if math.isinf(elements):  # It fails at its own small sizes, and the next worker says how.
        return SizePlan(search.original, [search.smallest], [])
    if elements > MAX_ELEMENTS * _MAX_EXCESS:
        return NoVerdict(
            f"The problem is too large. With {format_sizes(search.smallest)} it still has "
            f"{elements:,} elements. Only sizes that are integer constants in the file's "
            "assignments, get_inputs or get_init_inputs can be shrunk."
        )
    bases = [search.smallest, *search.alternatives()]
    return SizePlan(search.original, bases, search.enlarged(task.base or search.smallest))
