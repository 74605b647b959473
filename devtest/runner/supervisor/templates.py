"""Templates: processes that have imported the user's code, and from which workers are forked."""

import dataclasses
from collections.abc import Callable, Collection, Iterable
from multiprocessing.connection import wait

from devtest._base.processes import ForkServer
from devtest.runner import protocol
from devtest.runner.protocol import SharedImports, WorkerSpec
from devtest.runner.supervisor.process import WorkerProcess

_POLL_SECONDS = 0.05
_EXIT_SECONDS = 10.0


@dataclasses.dataclass(eq=False)
class ImportTemplate:
    """A process that imports a list of modules. If that fails, each worker imports them itself."""

    process: WorkerProcess
    files_read: set[str]
    """With ``devtest watch``, the user's files that it depends on."""
    is_ready: bool = False

    def wait_until_ready(self, is_cancelled: Callable[[], object]) -> None:
        process, limit = self.process, self.process.spec.config.timeout
        while not (self.is_ready or is_cancelled() or (limit and process.step_seconds > limit)):
            wait(process.child.waitables, _POLL_SECONDS)
            has_exited = process.child.exit_code is not None
            self.is_ready = type(process.child.receive()) is protocol.ReadyToFork
            entries = process.read_journal()
            self.files_read |= {x.path for x in entries if type(x) is protocol.FileOpened}
            if has_exited:
                return

    def close(self) -> None:
        """End the process, after its exit handlers have run."""
        if self.is_ready:
            self.process.child.send(None)
            self.process.child.process.join(_EXIT_SECONDS)
        self.process.stop()
        self.process.close()


class ImportTemplates:
    """The templates of a run. ``devtest watch`` keeps each until a file that it read changes."""

    def __init__(self, server: ForkServer) -> None:
        self._server = server
        self._templates: dict[tuple[SharedImports, str], ImportTemplate] = {}

    def start(
        self,
        imports: SharedImports,
        group: protocol.DeviceGroup,
        make_spec: Callable[[], WorkerSpec],
        origin: ImportTemplate | None,
    ) -> ImportTemplate:
        """Return the template for ``imports``, which may be new and still importing them."""
        if (key := (imports, group.name)) not in self._templates:
            process = WorkerProcess(origin.process if origin else self._server, make_spec())
            self._templates[key] = ImportTemplate(process, set(origin.files_read if origin else ()))
        return self._templates[key]

    def ready(self, imports: SharedImports, group: protocol.DeviceGroup) -> ImportTemplate | None:
        template = self._templates.get((imports, group.name))
        is_usable = template and template.is_ready and template.process.child.exit_code is None
        return template if is_usable else None

    def keep_only(self, kept: Iterable[ImportTemplate]) -> None:
        """Close the others. A template that was forked from another is closed before it."""
        kept = set(kept)
        for key, template in reversed(list(self._templates.items())):
            if template not in kept:
                self._templates.pop(key).close()

    def drop_outdated(self, changed: Collection[str]) -> None:
        """Close the templates that have read a changed file."""
        self.keep_only(x for x in self._templates.values() if x.files_read.isdisjoint(changed))
