"""The order of the work: choose sizes, search one small instance, then try the enlarged ones."""

import sys

from devtest._base.processes import ForkServer
from devtest.verify.protocol import (
    WORKER_MODULE,
    CheckTask,
    InstanceReport,
    NoVerdict,
    PlanTask,
    SizePlan,
    SizesRefused,
    TaskResult,
    VerifyRequest,
    format_sizes,
)
from devtest.verify.task_runner import TaskRunner
from devtest.verify.verdict import CandidateVerdict


def verify_candidate(request: VerifyRequest) -> CandidateVerdict:
    """Check a candidate in worker processes. This process runs none of its code."""
    # `python -m devtest` puts the current folder on sys.path, where it could shadow torch.
    skipped = 0 if "torch" in sys.modules or sys.flags.safe_path else 1
    server = ForkServer([WORKER_MODULE], skip_path_entries=skipped)
    runner, verdict = TaskRunner(request, server), CandidateVerdict(request)
    try:
        _check_instances(runner, verdict)
    finally:
        server.kill()
    verdict.device, verdict.fallbacks = runner.device, runner.fallbacks
    return verdict


def _check_instances(runner: TaskRunner, verdict: CandidateVerdict) -> None:
    plan = runner.plan(PlanTask())
    if not isinstance(plan, SizePlan):
        _record(verdict, plan)
        return
    verdict.original_sizes = plan.original
    base = _search_first_accepted(runner, plan, verdict)
    is_open = _record(verdict, base)
    if not isinstance(base, InstanceReport):
        return
    verdict.warnings += plan.warnings
    if not is_open:
        return
    if base.sizes != plan.bases[0]:
        plan = runner.plan(PlanTask(base.sizes))
        if not isinstance(plan, SizePlan):
            _record(verdict, plan)
            return
    for sizes in plan.enlarged:
        result = runner.check(CheckTask(sizes, is_enlarged=True))
        if isinstance(result, SizesRefused):
            verdict.warnings.append(f"The candidate refuses {format_sizes(sizes)}: {_why(result)}")
        elif not _record(verdict, result):
            return


def _search_first_accepted(
    runner: TaskRunner, plan: SizePlan, verdict: CandidateVerdict
) -> TaskResult:
    refusals: list[SizesRefused] = []
    for sizes in plan.bases:
        result = runner.check(CheckTask(sizes))
        if not isinstance(result, SizesRefused):
            if refusals:
                smallest = format_sizes(plan.bases[0])
                verdict.warnings.append(f"The candidate refuses {smallest}: {_why(refusals[0])}")
            return result
        refusals.append(result)
    return NoVerdict(
        f"The candidate refuses every instance that is small enough to check ({len(refusals)} "
        f"tried). With {format_sizes(plan.bases[-1])}:\n{refusals[-1].reason}"
    )


def _why(refusal: SizesRefused) -> str:
    return refusal.reason.rpartition("\n")[2]


def _record(verdict: CandidateVerdict, result: TaskResult) -> bool:
    """Add a task's result, and return whether the verdict is still open."""
    if isinstance(result, InstanceReport):
        verdict.instances.append(result)
        return not (result.findings or result.unmet)
    assert isinstance(result, NoVerdict)
    verdict.reason = result.reason
    return False
