"""The ways in which a worker gets hold of its module."""

import importlib
import os
import runpy
import sys
import types
from pathlib import Path

from devtest._base.paths import import_from_path
from devtest.core.accounting.source import SourceFile
from devtest.errors import UsageError
from devtest.runner.protocol import NeedsPytest
from devtest.runner.worker import routing
from devtest.runner.worker.main_block import replacing_run_tests, run_main_block, take_replacement
from devtest.runner.worker.session import WorkerSession

__unittest = True

_LOADERS = (
    "devtest._base.paths",
    "devtest.runner.worker.",
    "devtest.core.accounting.",
    "functools",
    "importlib",
    "_frozen_importlib",
    "runpy",
)


def import_file(desk: WorkerSession) -> None:
    """Serve a file's unittest tests, or send it on to pytest if it has tests for that."""
    source, path = desk.source, Path(desk.file)
    if routing.prefers_pytest(source):
        return _redirect(desk)

    try:
        # The file may call run_tests without asking whether it is the main one.
        with replacing_run_tests(lambda: desk.serve(sys.modules[".".join(_name_of(path)[1])])):
            module = import_path(desk.file, source)
    except ModuleNotFoundError:  # pytest's configuration may add to the path.
        has_cases = any("TestCase" in name for name in source.code.co_names)
        if routing.defines_tests(source) and routing.has_pytest() and not has_cases:
            return _redirect(desk)
        raise
    return run_main_block(module, source, lambda: _serve_or_redirect(desk, module))


def _serve_or_redirect(desk: WorkerSession, module: types.ModuleType) -> None:
    source = desk.source
    has_loader = "load_tests" in source.code.co_names
    if routing.needs_pytest(source, module) or (
        has_loader and routing.prefers_pytest(source, module)
    ):
        return _redirect(desk)
    return desk.serve(module, source)


def _redirect(desk: WorkerSession) -> None:
    if not routing.has_pytest():
        raise UsageError(f"{desk.file} has tests that only pytest can run. Install pytest.")
    desk.journal.take_output()  # The next import will say it again.
    desk.journal.emit(NeedsPytest("devtest.pytest_plugin.worker_backend:run_through_pytest"))


def extend_path(file: Path) -> None:
    """Let a file import its packages, what is in the current folder, and its neighbours."""
    folders = [str(_name_of(file)[0]), os.getcwd(), *sys.path, str(file.absolute().parent)]
    sys.path[:] = dict.fromkeys(folders)


def import_path(file: str, source: SourceFile | None = None) -> types.ModuleType:
    """Import a file under the name that its packages give it, as pytest and unittest do."""
    path = Path(file).absolute()
    extend_path(path)
    parts = _name_of(path)[1]
    name, package = ".".join(parts), ".".join(parts[:-1])
    parent = importlib.import_module(package) if package else None
    module = sys.modules.get(name) or import_from_path(
        name, path, (source or SourceFile(str(path))).code
    )
    if not path.samefile(getattr(module, "__file__", None) or os.devnull):
        raise UsageError(f"{file} has the name of another module, {module}. Rename it.")
    if parent:
        setattr(parent, parts[-1], module)
    return module


def _name_of(path: Path) -> tuple[Path, list[str]]:
    """Return the folder above the file's packages, and the parts of its module's name."""
    root, parts = path.absolute().parent, [path.stem.replace(".", "_")]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    return root, parts


def run_script(desk: WorkerSession) -> None:
    """Run the main module again up to ``run_tests``, so that all it does before that holds here."""
    source = desk.order.source
    module, *sys.argv = source.arguments or ("", source.file)
    with replacing_run_tests(lambda: desk.serve(sys.modules["__main__"])):
        if module:
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(source.file), run_name="__main__")
        if take_replacement():
            raise UsageError(f"Run as a script in a worker, {source.file} did not call run_tests.")


def without_loaders(trace: types.TracebackType | None) -> types.TracebackType | None:
    """Skip the frames that led up to the user's file."""
    while trace and trace.tb_frame.f_globals.get("__name__", "").startswith(_LOADERS):
        trace = trace.tb_next
    return trace
