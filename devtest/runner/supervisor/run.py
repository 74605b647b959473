"""A run on workers, from the paths on the command line to the exit status."""

import contextlib
import math
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

from devtest._base import settings
from devtest._base.events import Listener
from devtest._base.fileio import TEST_FILE, display_path, find_files
from devtest._base.processes import ForkServer
from devtest._base.settings import RunConfig
from devtest.errors import UsageError, check_ops, suggestion
from devtest.runner import resources
from devtest.runner.plan import RunPlan
from devtest.runner.protocol import TestFile
from devtest.runner.session import RunSession
from devtest.runner.supervisor.history import History
from devtest.runner.supervisor.job import FileJob
from devtest.runner.supervisor.process import WORKER_MODULE
from devtest.runner.supervisor.scheduler import Interrupts, Scheduler
from devtest.runner.supervisor.watcher import FileWatcher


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
    with Supervisor(files, config) as supervisor:
        return supervisor.run(files, listeners)


class Supervisor:
    """Owns the fork server and the history, which ``devtest watch`` keeps for many runs."""

    def __init__(self, files: Sequence[TestFile], config: RunConfig) -> None:
        if settings.text("TORCHELASTIC_RUN_ID"):
            raise UsageError(
                "Under torchrun each process runs the tests itself. Use `torchrun test_foo.py` "
                "or `torchrun -m pytest`, without workers."
            )
        timeout = settings.DEFAULT_TIMEOUT if config.timeout is None else config.timeout
        self._config = config._replace(jobs=resources.worker_count(config), timeout=timeout or None)
        self._history = History()
        self.interrupts = Interrupts(lets_tests_finish=config.catch)
        self._preload = [f"{WORKER_MODULE}:preload"]
        # It is as slow to import as torch, so preloading pays only if many workers would import it.
        dynamo_users = sum(self._history[file.path].uses_dynamo for file in files)
        if config.watches or dynamo_users > self._config.jobs:
            self._preload.append("torch._dynamo")

    def __enter__(self) -> Self:
        """Start the fork server, without waiting for it to import torch."""
        # `python -m devtest` puts the current folder first, where torch has not been looked for.
        skipped = 0 if "torch" in sys.modules or sys.flags.safe_path else 1
        limits = resources.thread_limits(self._config.jobs)
        with contextlib.ExitStack() as undo:
            undo.enter_context(self.interrupts.installed())
            self._server = ForkServer(self._preload, limits, skip_path_entries=skipped)
            undo.callback(self._server.kill)
            self._server.launch()
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    def run(
        self,
        files: Sequence[TestFile],
        listeners: Iterable[Listener] = (),
        watcher: FileWatcher | None = None,
    ) -> int:
        """Run the files, and return the exit status."""
        config = self._config
        plan = RunPlan(files, config)
        if config.last_failed and not any(self._history[f.path].has_failed for f in plan.files):
            print("No failure is on record, so every test is run.", file=sys.stderr)
            config = config._replace(last_failed=False)
        scratch = tempfile.TemporaryDirectory(dir=self._server.folder, ignore_cleanup_errors=True)
        with scratch as folder, RunSession(config, plan, listeners) as session:
            jobs = list(self._make_jobs(session))
            scheduler = Scheduler(session, jobs, self._server, Path(folder), watcher)
            scheduler.run(self.interrupts)
            stats, is_complete = session.reporter.stats, not session.stop_reason()
            if not config.lists_only:
                self._save_history(jobs, is_complete=is_complete)
            # A file that failed, or that another shard has, may be the one with the operator.
            if is_complete and stats.collected and not (stats.failures or config.shard):
                check_ops(config.ops, {op for j in jobs if j.collected for op in j.collected.ops})
            return session.finish(scheduler.sample_counts, scheduler.unused_devices)

    def _make_jobs(self, session: RunSession) -> Iterator[FileJob]:
        config, plan = session.config, session.plan

        def priority(file: TestFile) -> tuple[bool, float, int]:
            """Start with the longest file. One that was never timed may be the longest."""
            history = self._history[file.path]
            goes_first = config.watches and history.has_failed
            if config.jobs == 1:
                return not goes_first, 0, 0
            timings = history.seconds or plan.timings.get(file.path, {})
            seconds = sum(timings.values()) or plan.estimates[file.path] or math.inf
            size = os.path.getsize(file.path) if os.path.isfile(file.path) else 0
            return not goes_first, -seconds, -size

        for file in sorted(plan.files, key=priority):
            if config.last_failed and not self._history[file.path].has_failed:
                continue
            for device_group in resources.device_groups(config):
                job = FileJob(file, device_group, self._history[file.path], session)
                if file.path not in plan.disabled:
                    yield job
                elif device_group.runs_plain_tests:
                    job.skip_file(f"Disabled: {plan.disabled[file.path]}")

    def _save_history(self, jobs: Sequence[FileJob], *, is_complete: bool) -> None:
        by_path: dict[str, list[FileJob]] = {}
        for job in jobs:
            by_path.setdefault(job.file.path, []).append(job)
        is_filtered = self._config.filters_tests or self._config.devices
        for path, file_jobs in by_path.items():
            history = self._history[path]
            if any(job.errors for job in file_jobs):
                history.is_broken = True
            elif is_complete and not is_filtered and not file_jobs[0].file.names:
                history.is_broken = False
                history.keep_only({n for j in file_jobs if j.collected for n in j.collected.names})
        self._history.save(by_path)
