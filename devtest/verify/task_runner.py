"""Running one task in a worker, and in further ones if the candidate kills it."""

import dataclasses
import itertools
import os
import time
from multiprocessing.connection import wait
from pathlib import Path

from devtest._base import call_journal, processes, settings
from devtest._base.call_journal import MAX_RESTARTS, CrashedCall, LastCall
from devtest.verify.protocol import (
    WORKER_MODULE,
    CandidateFinding,
    CheckTask,
    DeviceChosen,
    FallbacksFound,
    InstanceReport,
    NoVerdict,
    PlanTask,
    Stage,
    TaskFiles,
    TaskResult,
    VerifyRequest,
)

_POLL_SECONDS = 0.1
_STARTUP_TIMEOUT = 600.0  # Importing torch is not what --timeout is meant to limit.
_MAX_TIMEOUTS = 2  # Each one takes the whole limit.
_KEPT_OUTPUT_BYTES = 2000
_MAX_OUTPUT_BYTES = 2**24


@dataclasses.dataclass(frozen=True)
class _Death:
    """How a worker ended without a result."""

    cause: str
    """It completes the sentence "The process ..."."""
    is_timeout: bool
    stage: Stage
    call: LastCall | None
    stack: str
    output: str

    def __str__(self) -> str:
        lines = [f"The process {self.cause} while {self.stage}."]
        lines += [self.call.summary() if self.call else "", self.stack.rstrip()]
        lines += ["Its last output:", self.output] if self.output else []
        return "\n".join(filter(None, lines))


class TaskRunner:
    """Runs tasks one at a time, and keeps what their workers say about the whole run."""

    def __init__(self, request: VerifyRequest, server: processes.ForkServer) -> None:
        self._request, self._server = request, server
        self._numbers = itertools.count()
        self._replayed: set[CrashedCall] = set()
        self.device: DeviceChosen | None = None
        self.fallbacks: dict[str, int] | None = None
        """The most calls of each operator in one forward pass, or None if no pass has ended."""

    def plan(self, task: PlanTask) -> TaskResult:
        result = self._run_worker(task)
        return NoVerdict(str(result)) if isinstance(result, _Death) else result

    def check(self, task: CheckTask) -> TaskResult:
        """Return the task's result. If any of its workers crashed, that has a finding for it."""
        timeouts = 0
        while isinstance(result := self._run_worker(task), _Death):
            call, timeouts = result.call, timeouts + result.is_timeout
            if not (call and call.is_unfinished):
                return self._report_death(task, result)
            crash = call.as_crash(result.cause, result.stack, result.output)
            task = task._replace(crashes=(*task.crashes, crash))
            if len(task.crashes) > MAX_RESTARTS or timeouts > _MAX_TIMEOUTS:
                text = f"The search was given up after {len(task.crashes)} crashes."
                return InstanceReport(task.sizes, _findings_for(task.crashes), warnings=[text])
        if not task.crashes:
            return result
        if not isinstance(result, InstanceReport):
            return InstanceReport(task.sizes, _findings_for(task.crashes))
        missed = tuple(crash for crash in task.crashes if crash not in self._replayed)
        if not (result.findings or result.accepted):
            missed = task.crashes
        return result._replace(findings=[*result.findings, *_findings_for(missed)])

    def _report_death(self, task: CheckTask, death: _Death) -> TaskResult:
        """Explain a worker that died outside a call of the candidate."""
        findings = _findings_for(task.crashes)
        is_in_reference = f'"{os.path.abspath(self._request.reference)}"' in death.stack
        is_in_search = death.stage is Stage.CHECK
        if death.stage.runs_candidate and not (is_in_search and is_in_reference):
            findings.append(CandidateFinding("crashes", f"while {death.stage}", str(death)))
        return InstanceReport(task.sizes, findings) if findings else NoVerdict(str(death))

    def _run_worker(self, task: PlanTask | CheckTask) -> TaskResult | _Death:
        number = next(self._numbers)
        files = TaskFiles(*(self._server.folder / f"{number}.{kind}" for kind in TaskFiles._fields))
        for path in files:
            path.touch()
        self._replayed.clear()
        arguments = f"{WORKER_MODULE}:main", self._request, task, files
        environment = settings.child_environment(PYTHONDONTWRITEBYTECODE="1")
        try:
            child = processes.ChildProcess(self._server, *arguments, environment=environment)
        except (EOFError, OSError) as error:
            return NoVerdict(f"No worker could be started: {error!r}. Can Python import torch?")
        try:
            return self._follow(child, files)
        finally:
            processes.stop([child])
            child.close()

    def _follow(self, child: processes.ChildProcess, files: TaskFiles) -> TaskResult | _Death:
        """Read a worker's messages until it has a result, dies, or makes no progress."""
        stage, stage_start = Stage.STARTING, time.monotonic()
        while True:
            wait(child.waitables, _POLL_SECONDS)
            exit_code = child.exit_code  # Read first, so that no earlier message is missed.
            while (message := child.receive()) is not None:
                if isinstance(message, TaskResult):
                    return message
                if isinstance(message, Stage):
                    stage, stage_start = message, time.monotonic()
                self._record(message)
            call = call_journal.read_last_call(files.last_call)
            idle = time.monotonic() - stage_start
            limit = _STARTUP_TIMEOUT if stage is Stage.STARTING else self._request.timeout
            if exit_code is not None:
                cause = processes.describe_exit(exit_code)
            elif limit and min(idle, call.seconds if call else idle) > limit:
                cause = f"timed out after {limit:g} s"
                processes.stop([child])
            else:
                if files.output.stat().st_size > _MAX_OUTPUT_BYTES:
                    os.truncate(files.output, 0)
                continue
            stack = processes.format_stacks(files.stack.read_text(errors="replace"))
            return _Death(cause, exit_code is None, stage, call, stack, _tail_of(files.output))

    def _record(self, message: object) -> None:
        match message:
            case DeviceChosen():
                self.device = message
            case CrashedCall():
                self._replayed.add(message)
            case FallbacksFound(calls):
                known = self.fallbacks or {}
                self.fallbacks = known | {op: max(n, known.get(op, 0)) for op, n in calls.items()}


def _findings_for(crashes: tuple[CrashedCall, ...]) -> list[CandidateFinding]:
    """Describe the crashes that no search has reported, with one finding for each kind of end."""
    by_cause: dict[str, list[CrashedCall]] = {}
    for crash in crashes:
        by_cause.setdefault(crash.message.partition("\n")[0], []).append(crash)
    findings = []
    for first, *others in by_cause.values():
        lines = [f"The process {first.message}", *(f"Also in: {c.description}" for c in others)]
        detail = "\n".join(lines)
        findings.append(CandidateFinding("crashes", "in a call", detail, input=first.description))
    return findings


def _tail_of(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _KEPT_OUTPUT_BYTES))
        return file.read(_KEPT_OUTPUT_BYTES).decode(errors="replace").strip()
