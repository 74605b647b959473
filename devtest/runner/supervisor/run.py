"""A run on workers, from the selected files to the exit status.

``Supervisor`` turns the files into jobs, and prepares the templates from which their workers are
forked. ``scheduler.py`` runs those jobs.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
import signal
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from multiprocessing.connection import wait

from devtest._base import forking, settings, simulation_state
from devtest._base.events import Listener, Notice, SessionError
from devtest._base.processes import ForkServer
from devtest._base.settings import RunConfig
from devtest.errors import BadOption, UsageError, require_known_ops
from devtest.runner import coverage_data, protocol
from devtest.runner.plan import RunPlan
from devtest.runner.protocol import (
    DeviceGroup,
    Loader,
    PytestSelection,
    SharedImports,
    TestFile,
    WorkerFiles,
    WorkerSpec,
    file_at,
)
from devtest.runner.session import RunSession
from devtest.runner.supervisor import gpus
from devtest.runner.supervisor.discovery import TestSelection
from devtest.runner.supervisor.history import History
from devtest.runner.supervisor.job import FileJob
from devtest.runner.supervisor.process import WorkerProcess, thread_limits, usable_cores
from devtest.runner.supervisor.project import PROJECT, ProjectJob
from devtest.runner.supervisor.scheduler import Job, Scheduler, Watcher
from devtest.runner.supervisor.shared_imports import (
    choose_lazy_imports,
    group_by_imports,
    may_set_variables,
)
from devtest.runner.supervisor.templates import ImportTemplate, ImportTemplates

_POLL_SECONDS = 0.05
# The limit where no GPU is known. Each worker takes host memory, and may use another accelerator.
_MAX_DEFAULT_JOBS = 8
_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]
_IMPORTS = file_at("shared imports", loader=Loader.IMPORTS)
_worker_numbers = itertools.count(1)


def run_on_workers(
    selection: TestSelection, config: RunConfig, listeners: Iterable[Listener] = ()
) -> int:
    """Run the tests once, and return the exit status."""
    with start_supervisor(selection, config) as supervisor:
        return supervisor.run(selection, listeners)


@contextlib.contextmanager
def start_supervisor(selection: TestSelection, config: RunConfig) -> Iterator["Supervisor"]:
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
    if selection.uses_pytest:
        preload.append(Loader.PYTEST.partition(":")[0])
    elif config.watches:  # A pytest project keeps them loaded after conftest.py has set variables.
        preload += protocol.LAZY_IMPORTS
    # `python -m devtest` puts the current folder on sys.path. The server leaves it out, so that it
    # does not import a local torch/ folder.
    skipped = 0 if "torch" in sys.modules or sys.flags.safe_path else 1
    server = ForkServer(preload, thread_limits(config.jobs), skip_path_entries=skipped)
    supervisor = Supervisor(config, history, server, ImportTemplates(server))
    with contextlib.ExitStack() as undo:
        is_main_thread = threading.current_thread() is threading.main_thread()
        for number in _SIGNALS:
            # A signal that is ignored, as under nohup, must stay ignored.
            if is_main_thread and signal.getsignal(number) is not signal.SIG_IGN:
                previous = signal.signal(number, supervisor.on_signal)
                undo.callback(signal.signal, number, previous)
        undo.callback(server.kill)
        undo.callback(supervisor.templates.keep_only, ())
        server.launch()
        yield supervisor


def _worker_count(config: RunConfig) -> int:
    # Workers would rewrite one file at the same time, or share the terminal.
    if settings.env_flag("EXPECTTEST_ACCEPT") or config.debugs:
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


@dataclasses.dataclass
class Supervisor:
    """Holds the processes and the history that ``devtest watch`` keeps for many runs."""

    config: RunConfig
    history: History
    server: ForkServer
    templates: ImportTemplates
    watcher: Watcher | None = None
    is_interrupted: bool = False
    """Whether a signal has arrived, so that no more tests may be started."""
    must_stop_workers: bool = False
    """Whether the running tests must be stopped too. With ``--catch``, one Ctrl-C lets them end."""
    _project_imports: dict[str, tuple[SharedImports, ...]] = dataclasses.field(default_factory=dict)
    """What the last collection by pytest has imported, by the name of the device group."""
    _has_edited_project: bool = False
    _raises_on_signal: bool = False

    def on_signal(self, number: int, frame: object) -> None:
        """Only record the signal. The scheduler acts on it when its state is consistent."""
        lets_tests_end = self.config.catch and number == signal.SIGINT and not self.is_interrupted
        self.is_interrupted, self.must_stop_workers = True, not lets_tests_end
        if self._raises_on_signal:
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def raising_on_signals(self) -> Iterator[None]:
        """Let a signal end a wait for the user's input."""
        self._raises_on_signal = True
        try:
            yield
        finally:
            self._raises_on_signal = False

    def make_spec(self, file: TestFile, group: DeviceGroup, config: RunConfig) -> WorkerSpec:
        files = WorkerFiles.create(self.server.folder, next(_worker_numbers))
        coverage = coverage_data.settings_for_workers(self.server.folder)
        return WorkerSpec(file, config, group, 0, False, files, coverage=coverage)

    def run(self, selection: TestSelection, listeners: Iterable[Listener] = ()) -> int:
        """Run the tests, and return the exit status."""
        config, files = self.config, selection.files
        chooses_files = bool(config.suite is not None or config.shard or config.last_failed)
        if selection.uses_pytest and chooses_files:
            files = self._files_found_by_pytest(selection)
        plan = RunPlan(files, config)
        if config.last_failed and not any(self.history[f.path].has_failed for f in plan.files):
            print("No failure is on record, so every test is run.", file=sys.stderr)
            config = config._replace(last_failed=False)
        scratch = tempfile.TemporaryDirectory(dir=self.server.folder, ignore_cleanup_errors=True)
        session = RunSession(config._replace(shared_folder=scratch.name), plan, listeners)
        with scratch, session.reporter:
            if config.verbosity > 1 and selection.explanation:
                session.reporter(Notice(selection.explanation))
            jobs: Sequence[Job] = (file_jobs := list(self._make_file_jobs(session)))
            if selection.uses_pytest:
                only = {job.file.path for job in file_jobs} if chooses_files else None
                jobs = self._make_project_jobs(selection, only, session)
            else:
                self._share_imports(file_jobs)
            to_pytest = functools.partial(self._hand_over_to_pytest, session)
            scheduler = Scheduler(self, session, jobs, to_pytest)
            scheduler.run()
            self._finish_jobs(scheduler, session)
            return session.finish()

    def _finish_jobs(self, scheduler: Scheduler, session: RunSession) -> None:
        config, jobs = self.config, list(scheduler.file_jobs())
        if not config.watches:
            self.templates.keep_only(())
        coverage_data.combine(self.server.folder)
        for job in scheduler.jobs:
            if isinstance(job, ProjectJob) and job.loaded and not job.selection.only:
                self._note_imports(job.device_group, job.loaded.imports)
        stats, is_complete = session.reporter.stats, not session.stop_reason()
        if not config.lists_only:
            self._save_history(jobs, is_complete=is_complete)
        # A file that failed, or that another shard has, may be the one with the operator.
        if is_complete and stats.collected and not (stats.failures or config.shard):
            ops = {op for job in jobs if job.collected for op in job.collected.ops}
            require_known_ops(config.ops, ops)

    def _priority(self, session: RunSession, job: FileJob) -> tuple[bool, float, int]:
        """Start with the longest file. One that was never timed may be the longest."""
        path, plan = job.file.path, session.plan
        goes_first = self.config.watches and job.history.has_failed
        if self.config.jobs == 1:
            return not goes_first, 0, 0
        timings = job.history.seconds or plan.timings.get(path, {})
        seconds = sum(timings.values()) or plan.estimates.get(path) or math.inf
        return not goes_first, -seconds, -os.path.getsize(path) if os.path.isfile(path) else 0

    def _make_file_jobs(self, session: RunSession) -> Iterator[FileJob]:
        config, plan = session.config, session.plan
        jobs = [
            FileJob(file, group, self.history[file.path], session)
            for file in plan.files
            if not config.last_failed or self.history[file.path].has_failed
            for group in _device_groups(config)
        ]
        for job in sorted(jobs, key=functools.partial(self._priority, session)):
            if job.file.path not in plan.disabled:
                yield job
            elif job.device_group.runs_plain_tests:
                job.skip_file(f"Disabled: {plan.disabled[job.file.path]}")

    def _save_history(self, jobs: Sequence[FileJob], *, is_complete: bool) -> None:
        is_filtered = self.config.filters_tests or self.config.devices
        by_path = defaultdict(list)
        for job in jobs:
            by_path[job.file.path].append(job)
        for path, file_jobs in by_path.items():
            history = self.history[path]
            if any(job.errors for job in file_jobs):
                history.had_session_error = True
            elif is_complete and not is_filtered and not file_jobs[0].file.names:
                history.had_session_error = False
                history.keep_only({n for j in file_jobs if j.collected for n in j.collected.names})
        self.history.save(by_path)

    # pytest

    def _make_project_jobs(
        self, selection: TestSelection, only: set[str] | None, session: RunSession
    ) -> list[ProjectJob]:
        if only is not None and not only:
            return []
        wanted = _pytest_selection(selection)._replace(only=only)
        priority = functools.partial(self._priority, session)
        jobs = []
        for group in _device_groups(session.config):
            jobs.append(job := ProjectJob(wanted, group, self.history, session, priority))
            ready = (
                self.templates.ready(x, group) for x in self._project_imports.get(group.name, ())
            )
            job.templates = [each.process for each in ready if each][::-1]
        return jobs

    def _hand_over_to_pytest(self, session: RunSession, job: FileJob) -> ProjectJob:
        path, priority = job.file.path, functools.partial(self._priority, session)
        wanted = _pytest_selection(TestSelection([job.file], [path]))._replace(only={path})
        return ProjectJob(wanted, job.device_group, self.history, session, priority)

    def _files_found_by_pytest(self, selection: TestSelection) -> list[TestFile]:
        """Have pytest search for files without importing them, to choose among them beforehand."""
        wanted = _pytest_selection(selection)._replace(lists_files=True)
        spec = self.make_spec(PROJECT, _device_groups(self.config)[0], self.config)
        process = WorkerProcess(self.server, spec._replace(selection=wanted))
        with contextlib.closing(process):
            limit = self.config.timeout or math.inf
            while process.child.exit_code is None and process.step_seconds < limit:
                wait(process.child.waitables, _POLL_SECONDS)
                if self.must_stop_workers:
                    break
            process.stop()
            for entry in process.read_journal():
                if type(entry) is protocol.FilesFound:
                    return [file_at(path, wanted.names.get(path, ())) for path in entry.paths]
                if type(entry) is BadOption:
                    raise entry
                if type(entry) is SessionError:
                    raise UsageError(f"pytest cannot search for files:\n{entry.incident.text}")
            raise UsageError(f"pytest did not finish its search for files.\n{process.output()}")

    # Templates

    def _share_imports(self, jobs: Sequence[FileJob]) -> None:
        """Give each unittest file a template that has imported what it shares with others."""
        paths = list(dict.fromkeys(j.file.path for j in jobs if j.file.loader is Loader.MODULE))
        min_files = 1 if self.config.watches else self.config.jobs + 1
        if not forking.CAN_CHECK or len(paths) < min_files:
            return
        groups = group_by_imports(paths, min_files)
        imports_of = {path: imports for imports, group in groups.items() for path in group}
        chosen = {
            job: self._start_template(imports_of[job.file.path], job.device_group)
            for job in jobs
            if job.file.path in imports_of
        }
        self.templates.keep_only(chosen.values())
        for template in set(chosen.values()):
            self._wait_for(template)
        for job, template in chosen.items():
            job.templates = [template.process] if template.is_ready else []

    def share_lazy_imports(self, jobs: Sequence[FileJob]) -> None:
        """Import once what the files that are still waiting would each import in a test."""
        if self.config.watches or self.config.lists_only or not forking.CAN_CHECK:
            return
        waiting = [job for job in jobs if job.needs_worker and job.file.loader is Loader.MODULE]
        names = choose_lazy_imports(
            [job.history.lazy_imports for job in jobs],
            [job.history.lazy_imports for job in waiting],
            self.config.jobs,
        )
        for job in waiting if names else ():
            if may_set_variables(job.file.path):
                continue
            imports = (job.templates and job.templates[0].spec.imports) or SharedImports((), ())
            origin = self.templates.ready(imports, job.device_group)
            added = tuple(name for name in names if name not in imports.modules)
            template = self._start_template(
                imports._replace(modules=imports.modules + added), job.device_group, origin
            )
            self._wait_for(template)
            if template.is_ready and template is not origin:
                job.templates.insert(0, template.process)

    def _start_template(
        self, imports: SharedImports, group: DeviceGroup, origin: ImportTemplate | None = None
    ) -> ImportTemplate:
        def make_spec() -> WorkerSpec:
            return self.make_spec(_IMPORTS, group, self.config)._replace(imports=imports)

        return self.templates.start(imports, group, make_spec, origin)

    def _wait_for(self, template: ImportTemplate) -> None:
        template.wait_until_ready(lambda: self.is_interrupted)
        for path in template.files_read if self.watcher else ():
            self.watcher.add(path)  # type: ignore[union-attr]

    def _note_imports(self, group: DeviceGroup, imports: tuple[SharedImports, ...]) -> None:
        """Keep the lists that have a template, since a fork of that has not imported them again."""
        earlier = self._project_imports.get(group.name, ())
        kept = tuple(itertools.takewhile(lambda x: self.templates.ready(x, group), earlier))
        self._project_imports[group.name] = kept + imports[len(kept) :]

    def keep_imports_loaded(self) -> None:
        """Between the runs of a watched pytest project, import what the next run will need.

        The project's own modules are left out while those are the files that are being edited.
        """
        kept = []
        for group in _device_groups(self.config) if forking.CAN_CHECK else ():
            origin = None
            imports = self._project_imports.get(group.name, ())
            for each in imports[:1] if self._has_edited_project else imports:
                kept.append(origin := self._start_template(each, group, origin))
                self._wait_for(origin)
                if not origin.is_ready:
                    break
        if kept:
            self.templates.keep_only(kept)

    def forget(self, changed: Collection[str], test_files: Collection[str]) -> None:
        """Close the templates that depend on files which have changed."""
        self.templates.drop_outdated(changed)
        self._has_edited_project = any(x.endswith(".py") and x not in test_files for x in changed)


def _pytest_selection(selection: TestSelection) -> PytestSelection:
    names = {file.path: file.names for file in selection.files if file.names}
    return PytestSelection(tuple(selection.paths), names)
