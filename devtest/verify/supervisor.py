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
    unused = [instance.unused_kernels for instance in verdict.instances]
    if verdict.status == "passed" and verdict.fallbacks and all(unused):
        verdict.reason = (
            f"The candidate launched none of its Triton kernels ({', '.join(unused[0])}) at the "
            "sizes that were checked, so only its torch fallback was compared."
        )
    return verdict


def _check_instances(runner: TaskRunner, verdict: CandidateVerdict) -> None:
    plan = runner.plan(PlanTask())
    if not isinstance(plan, SizePlan):
        _record(verdict, plan)
        return
    verdict.original_sizes = plan.original
    tasks = [CheckTask(sizes) for sizes in plan.bases]
    should_continue = _check_first_accepted(runner, verdict, tasks)
    if verdict.instances:  # Otherwise the reason says more.
        verdict.warnings += plan.warnings
    if not should_continue:
        return
    if (base := verdict.instances[0].sizes) != plan.bases[0]:
        plan = runner.plan(PlanTask(base))
        if not isinstance(plan, SizePlan):
            _record(verdict, plan)
            return
    for ways in plan.enlarged:
        tasks = [CheckTask(sizes, is_enlarged=True) for sizes in ways]
        if not _check_first_accepted(runner, verdict, tasks):
            return


def _check_first_accepted(
    runner: TaskRunner, verdict: CandidateVerdict, tasks: list[CheckTask]
) -> bool:
    """Record the first instance that is not refused, and return whether to check further ones."""
    reasons: list[str] = []
    for task in tasks:
        result = runner.check(task)
        if not isinstance(result, SizesRefused):
            if reasons:
                why = reasons[0].rpartition("\n")[2]
                verdict.warnings.append(
                    f"The candidate refuses {format_sizes(tasks[0].sizes)}: {why}"
                )
            return _record(verdict, result)
        reasons.append(result.reason)
    what = "every instance that is small enough to check"
    if tasks[-1].is_enlarged:
        what = "a size that is no larger than the problem's own"
    text = f"The candidate refuses {what}. With {format_sizes(tasks[-1].sizes)}:\n{reasons[-1]}"
    return _record(verdict, NoVerdict(text))


def _record(verdict: CandidateVerdict, result: TaskResult) -> bool:
    """Add a task's result, and return whether to check further instances."""
    if isinstance(result, NoVerdict):
        verdict.reason = result.reason
        return False
    assert isinstance(result, InstanceReport)
    verdict.instances.append(result)
    if result.unmet and not result.findings:
        gaps = (f"{what}: {why}" for what, why in result.unmet.items())
        verdict.reason = f"The search could not check {'; '.join(gaps)}."
    return not (result.findings or result.unmet)
