"""A run on workers, from the paths on the command line to the exit status.

``Supervisor`` turns the files into jobs. ``Scheduler`` is the loop that keeps the workers busy with
those jobs, and notices when one of them dies or hangs.
"""

import contextlib
import dataclasses
import itertools
import math
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Protocol

from devtest._base import processes, settings, simulation_state
from devtest._base.call_journal import LastCall
from devtest._base.events import CUT_SHORT, INTERRUPTED, Listener
from devtest._base.fileio import TEST_FILE, display_path, find_files
from devtest._base.processes import ForkServer
from devtest._base.settings import RunConfig
from devtest.errors import BadOption, UsageError, require_known_ops, suggestion
from devtest.runner import protocol
from devtest.runner.plan import RunPlan
from devtest.runner.protocol import DeviceGroup, Phase, TestFile, WorkerFiles, WorkerSpec
from devtest.runner.session import RunSession
from devtest.runner.supervisor import gpus
from devtest.runner.supervisor.history import History
from devtest.runner.supervisor.job import FileJob, WorkerState
from devtest.runner.supervisor.process import WorkerProcess, thread_limits, usable_cores

_POLL_SECONDS = 0.05
# The limit where no GPU is known. Each worker takes host memory, and may use another accelerator.
_MAX_DEFAULT_JOBS = 8
# Before its first step a worker may have to import torch, which --timeout is not meant to limit.
_STARTUP_TIMEOUT = 600.0
_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]
_worker_numbers = itertools.count(1)


def discover(targets: Sequence[str]) -> list[TestFile]:
    """Find the files that targets such as ``tests`` or ``test_foo.py::TestFoo`` name, each once."""
    found: dict[str, tuple[str, list[str]]] = {}
    for target in targets:
        path, _, name = target.partition("::")
        for file in _files_at(path, has_name=bool(name)):
            _, names = found.setdefault(os.path.realpath(file), (display_path(file), []))
            names.append(_dotted(name))
    named = {os.path.realpath(target.partition("::")[0]) for target in targets}
    return [
        TestFile(
            path,
            tuple(names) if all(names) else (),
            command=("devtest", "run", f"{path}::"),
            was_named=real_path in named,
        )
        for real_path, (path, names) in found.items()
    ]


def _dotted(name: str) -> str:
    """Turn ``Class::test`` into ``Class.test``. A later ``::`` is part of a parameter's label."""
    first, _, rest = name.partition("::")
    return f"{first}.{rest}" if rest and first.isidentifier() else name


def _files_at(path: str, has_name: bool) -> Iterable[str]:
    if os.path.isdir(path):
        if has_name:
            raise UsageError(f"{path} is a folder. Put the test's name after its file.")
        return find_files(path, TEST_FILE)
    if not os.path.exists(path):
        folder, name = os.path.split(path)
        near = suggestion(name, os.listdir(folder or ".") if os.path.isdir(folder or ".") else ())
        hint = near or " To pick a test, write test_foo.py::TestFoo.test_foo, or use -k."
        raise UsageError(f"There is no file or folder {path!r}.{hint}")
    if not path.endswith(".py"):
        raise UsageError(f"{path} is not a Python file. Give .py files, or folders to search.")
    return [path]


def run_on_workers(
    files: Sequence[TestFile], config: RunConfig, listeners: Iterable[Listener] = ()
) -> int:
    """Run the files once, and return the exit status."""
    with start_supervisor(files, config) as supervisor:
        return supervisor.run(files, listeners)


@contextlib.contextmanager
def start_supervisor(files: Sequence[TestFile], config: RunConfig) -> Iterator["Supervisor"]:
    """Handle signals and start the fork server, without waiting for it to import torch."""
    if settings.env_text("TORCHELASTIC_RUN_ID"):
        raise UsageError(
            "Under torchrun each process runs the tests itself. Use `torchrun test_foo.py` "
            "or `torchrun -m pytest`, without workers."
        )
    if config.simulate:
        simulation_state.export(config.simulate)
    timeout = settings.DEFAULT_TIMEOUT if config.timeout is None else config.timeout
    config = config._replace(jobs=_worker_count(config), timeout=timeout or None)
    history = History(is_simulated=bool(config.simulate))
    preload = [f"{protocol.WORKER_MODULE}:preload"]
    # Dynamo is as slow to import as torch, so preloading pays only if many workers would import it.
    if config.watches or sum(history[file.path].uses_dynamo for file in files) > config.jobs:
        preload.append("torch._dynamo")
    # `python -m devtest` puts the current folder on sys.path. The server leaves it out, so that it
    # does not import a local torch/ folder.
    skipped = 0 if "torch" in sys.modules or sys.flags.safe_path else 1
    server = ForkServer(preload, thread_limits(config.jobs), skip_path_entries=skipped)
    supervisor = Supervisor(config, history, server)
    with contextlib.ExitStack() as undo:
        is_main_thread = threading.current_thread() is threading.main_thread()
        for number in _SIGNALS:
            # A signal that is ignored, as under nohup, must stay ignored.
            if is_main_thread and signal.getsignal(number) is not signal.SIG_IGN:
                previous = signal.signal(number, supervisor.on_signal)
                undo.callback(signal.signal, number, previous)
        undo.callback(server.kill)
        server.launch()
        yield supervisor


def _worker_count(config: RunConfig) -> int:
    if settings.env_flag("EXPECTTEST_ACCEPT"):  # Workers would rewrite one file at the same time.
        return 1
    if config.jobs > 0:
        return config.jobs
    wants_cuda = "cuda" in (config.requested_devices or ["cuda"])
    uses_real_gpus = wants_cuda and not (config.simulate or config.lists_only)
    limit = gpus.worker_limit() if uses_real_gpus else None
    return min(usable_cores(), limit or _MAX_DEFAULT_JOBS)


def _device_groups(config: RunConfig) -> list[DeviceGroup]:
    """Separate sim, which cannot share a process with an accelerator, from the other devices."""
    if settings.SIM not in config.requested_devices:
        return [DeviceGroup(config.devices, {})]
    key = settings.PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY
    # On Windows, an empty value would unset the variable, and so hide no GPU.
    sim_variables = {key: settings.SIM, settings.CUDA_VISIBLE_KEY: "-1"}
    others = tuple(name for name in config.requested_devices if name != settings.SIM)
    if not others:
        return [DeviceGroup((), sim_variables)]
    # A test without a device type runs where there is an accelerator for it to find.
    has_accelerator = set(others) != {"cpu"}
    names = ",".join(others)
    # The variable is overridden, since it may name sim. With --device, it is not needed.
    devices = others if config.devices else ()
    variables = {key: "" if config.devices else names}
    return [
        DeviceGroup(devices, variables, has_accelerator, names),
        DeviceGroup((), sim_variables, not has_accelerator, settings.SIM),
    ]


class Watcher(Protocol):
    """What ``devtest watch`` adds to a run."""

    def add(self, path: str) -> None:
        """Watch a file that a test has read."""

    def code_changed(self) -> bool:
        """Return whether the run is out of date, and should be interrupted."""


@dataclasses.dataclass
class Supervisor:
    """Holds the fork server and the history, which ``devtest watch`` keeps for many runs."""

    config: RunConfig
    history: History
    server: ForkServer
    watcher: Watcher | None = None
    is_interrupted: bool = False
    """Whether a signal has arrived, so that no more tests may be started."""
    must_stop_workers: bool = False
    """Whether the running tests must be stopped too. With ``--catch``, one Ctrl-C lets them end."""

    def on_signal(self, number: int, frame: object) -> None:
        """Only record the signal. The scheduler acts on it when its state is consistent."""
        lets_tests_end = self.config.catch and number == signal.SIGINT and not self.is_interrupted
        self.is_interrupted, self.must_stop_workers = True, not lets_tests_end

    def run(self, files: Sequence[TestFile], listeners: Iterable[Listener] = ()) -> int:
        """Run the files, and return the exit status."""
        config = self.config
        plan = RunPlan(files, config)
        if config.last_failed and not any(self.history[f.path].has_failed for f in plan.files):
            print("No failure is on record, so every test is run.", file=sys.stderr)
            config = config._replace(last_failed=False)
        scratch = tempfile.TemporaryDirectory(dir=self.server.folder, ignore_cleanup_errors=True)
        session = RunSession(config, plan, listeners)
        with scratch as folder, session.reporter:
            jobs = list(self._make_jobs(session))
            Scheduler(self, session, jobs, Path(folder)).run()
            stats, is_complete = session.reporter.stats, not session.stop_reason()
            if not config.lists_only:
                self._save_history(jobs, is_complete=is_complete)
            # A file that failed, or that another shard has, may be the one with the operator.
            if is_complete and stats.collected and not (stats.failures or config.shard):
                require_known_ops(
                    config.ops, {op for j in jobs if j.collected for op in j.collected.ops}
                )
            return session.finish()

    def _make_jobs(self, session: RunSession) -> Iterator[FileJob]:
        config, plan = session.config, session.plan

        def priority(file: TestFile) -> tuple[bool, float, int]:
            """Start with the longest file. One that was never timed may be the longest."""
            history = self.history[file.path]
            goes_first = config.watches and history.has_failed
            if config.jobs == 1:
                return not goes_first, 0, 0
            timings = history.seconds or plan.timings.get(file.path, {})
            seconds = sum(timings.values()) or plan.estimates[file.path] or math.inf
            size = os.path.getsize(file.path) if os.path.isfile(file.path) else 0
            return not goes_first, -seconds, -size

        for file in sorted(plan.files, key=priority):
            if config.last_failed and not self.history[file.path].has_failed:
                continue
            for device_group in _device_groups(config):
                job = FileJob(file, device_group, self.history[file.path], session)
                if file.path not in plan.disabled:
                    yield job
                elif device_group.runs_plain_tests:
                    job.skip_file(f"Disabled: {plan.disabled[file.path]}")

    def _save_history(self, jobs: Sequence[FileJob], *, is_complete: bool) -> None:
        is_filtered = self.config.filters_tests or self.config.devices
        for path, group in itertools.groupby(jobs, lambda job: job.file.path):
            history, file_jobs = self.history[path], list(group)
            if any(job.errors for job in file_jobs):
                history.had_session_error = True
            elif is_complete and not is_filtered and not file_jobs[0].file.names:
                history.had_session_error = False
                history.keep_only({n for j in file_jobs if j.collected for n in j.collected.names})
        self.history.save({job.file.path for job in jobs})


class Scheduler:
    """Runs jobs in order, on up to ``config.jobs`` workers at a time."""

    def __init__(
        self, supervisor: Supervisor, session: RunSession, jobs: Sequence[FileJob], folder: Path
    ) -> None:
        """The workers' files are created in ``folder``."""
        self._supervisor, self._session = supervisor, session
        self._config = session.config._replace(shared_folder=str(folder))
        self._jobs, self._unfinished, self._folder = jobs, list(jobs), folder
        self._workers: dict[int, WorkerState] = {}
        """The running workers, by slot."""

    def run(self) -> None:
        supervisor, watcher = self._supervisor, self._supervisor.watcher
        try:
            while self._start_workers():
                workers = list(self._workers.values())
                wait([each for w in workers for each in w.process.child.waitables], _POLL_SECONDS)
                for worker in workers:
                    self._poll(worker)
                self._session.reporter.console.refresh(self._running_steps())
                if supervisor.is_interrupted:
                    self._session.stop(INTERRUPTED)
                if supervisor.must_stop_workers or (watcher and watcher.code_changed()):
                    self._interrupt()
            if reason := self._session.stop_reason():
                for job in self._jobs:
                    job.report_cancelled_restarts(reason)
        finally:
            for worker in self._workers.values():
                worker.process.stop()
                worker.process.close()

    def _start_workers(self) -> bool:
        """Fill the free slots. Return whether any worker is running."""
        while not self._session.stop_reason() and len(self._workers) < self._config.jobs:
            if any(worker.process.spec.is_alone for worker in self._workers.values()):
                break
            if job := self._next_job():
                self._start_worker(job, is_alone=self._config.jobs == 1)
            elif not self._workers and (job := self._next_serial_job()):
                self._start_worker(job, is_alone=True)
            else:
                break
        return bool(self._workers)

    def _next_job(self) -> FileJob | None:
        """Choose a job for a free slot. Prefer one with no worker, to save a second import."""
        self._unfinished = [job for job in self._unfinished if job.workers or job.needs_worker]
        if waiting := next((job for job in self._unfinished if job.needs_worker), None):
            return waiting
        busiest = max(self._unfinished, key=FileJob.estimated_saving, default=None)
        return busiest if busiest and busiest.estimated_saving() > 0 else None

    def _next_serial_job(self) -> FileJob | None:
        return next((job for job in self._jobs if job.queue_serial_tests()), None)

    def _start_worker(self, job: FileJob, *, is_alone: bool) -> None:
        slot = next(slot for slot in itertools.count() if slot not in self._workers)
        files = WorkerFiles.create(self._folder, next(_worker_numbers))
        spec = WorkerSpec(job.file, self._config, job.device_group, slot, is_alone, files)
        try:
            self._workers[slot] = job.add_worker(WorkerProcess(self._supervisor.server, spec))
        except (EOFError, OSError) as error:
            self._session.stop("no worker could be started")
            text = f"No worker could be started: {error!r}\nCheck that Python can import torch."
            self._session.reporter.report_error(job.file.path, Phase.STARTING.value, text)

    def _poll(self, worker: WorkerState) -> None:
        """Read what a worker has reported, then deal with its exit, request or timeout."""
        process, job = worker.process, worker.job
        # Check for an exit or a request before reading the journal, so no earlier entry is missed.
        exit_code, wants_batch = process.child.exit_code, process.child.receive()
        if exit_code is not None:
            process.child.kill_group()
        self._read_journal(worker)
        limit = _STARTUP_TIMEOUT if process.step.phase == Phase.STARTING else self._config.timeout
        if exit_code is not None:
            if exit_code or not worker.has_finished:
                self._handle_crash(worker, exit_code)
            self._remove(worker)
        elif wants_batch and self._session.stop_reason():
            process.child.send(None)
        elif wants_batch:
            is_ending = self._config.jobs > 1 and not any(j.needs_worker for j in self._unfinished)
            process.child.send(job.next_batch(worker, is_ending=is_ending))
        elif limit and process.step_seconds > limit:
            self._handle_timeout(worker, limit)
            self._remove(worker)

    def _handle_crash(self, worker: WorkerState, exit_code: int) -> None:
        call = worker.process.last_call()
        if not (call and self._restart_test(worker, call, processes.describe_exit(exit_code))):
            worker.job.report_unfinished_step(worker, "error", "Crash", _crash_message(exit_code))

    def _handle_timeout(self, worker: WorkerState, limit: float) -> None:
        process, job = worker.process, worker.job
        cause = f"timed out after {limit:g} s"
        message = f"{process.step.name} {cause} (--timeout)."
        call = process.last_call()
        process.stop()
        # Report the timeout first, since the journal may hold a result written during the stop.
        if not (call and call.used_most_of(limit) and self._restart_test(worker, call, cause)):
            job.report_unfinished_step(worker, "error", "Timeout", message)
        self._read_journal(worker)
        if process.step.name in worker.pending:
            message = f"Its worker was stopped, since {message}"
            job.report_unfinished_step(worker, "error", "Timeout", message)

    def _restart_test(self, worker: WorkerState, call: LastCall, cause: str) -> bool:
        """Queue a dead worker's test again if ``call`` is to blame. Return whether it is queued."""
        if not call.is_unfinished or self._session.stop_reason():
            return False
        return worker.job.restart_test(worker, call, cause)

    def _read_journal(self, worker: WorkerState) -> None:
        job = worker.job
        for entry in worker.process.read_journal():
            job.handle(worker, entry)
            if type(entry) is protocol.WorkerFinished:
                worker.has_finished = True
                self._session.record_usage(entry.sample_counters, entry.unused_devices)
                if entry.used_dynamo is not None:
                    job.history.uses_dynamo = entry.used_dynamo
            elif type(entry) is protocol.FileOpened and self._supervisor.watcher:
                self._supervisor.watcher.add(entry.path)
            elif type(entry) is BadOption:
                raise entry
            elif type(entry) is protocol.CollectionDone and entry.unmatched:
                self._check_names(job.file.path, entry.unmatched)

    def _check_names(self, path: str, unmatched: dict[str, str]) -> None:
        """Raise for a requested name that matches no test in any device group."""
        collections = [job.collected for job in self._jobs if job.file.path == path]
        for name, message in unmatched.items():
            if all(collected and name in collected.unmatched for collected in collections):
                raise UsageError(f"{path}: {message}")

    def _remove(self, worker: WorkerState) -> None:
        del self._workers[worker.process.spec.slot]
        worker.job.remove_worker(worker)
        worker.process.close()

    def _interrupt(self) -> None:
        self._session.stop(INTERRUPTED)
        for worker in list(self._workers.values()):
            worker.process.stop()
            self._read_journal(worker)
            worker.job.report_unfinished_step(worker, "not_run", "Interrupted", CUT_SHORT)
            self._remove(worker)

    def _running_steps(self) -> dict[str, float]:
        return {
            f"{worker.job.file.path}::{worker.process.step.name}": worker.process.step_seconds
            for worker in self._workers.values()
        }


def _crash_message(exit_code: int) -> str:
    cause = f"The worker {processes.describe_exit(exit_code)}"
    if -exit_code == getattr(signal, "SIGKILL", None):
        return f"{cause}, which is what the system does when memory runs out."
    return f"{cause}."
