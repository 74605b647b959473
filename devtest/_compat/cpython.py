"""The private parts of CPython and its standard library: bytecode, threads and processes.

Importing multiprocessing is slow, so the functions that need it import it themselves.
"""

import atexit
import contextlib
import dis
import os
import signal
import sys
import threading
import weakref
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess

UNAWAITED_COROUTINE_HOOK = "_warn_unawaited_coroutine"
"""The function of ``warnings`` that the interpreter calls with a coroutine that never ran."""
SIGNATURE_OVERRIDES = frozenset({"__signature__", "_partialmethod", "__partialmethod__"})
"""The attributes of a function from which ``inspect`` takes its signature, in place of its code."""

thread_frames = sys._current_frames
"""Return the innermost frame of each thread, by its identifier."""

_clear_exit_handlers = getattr(atexit, "_clear", None)


def is_importing_name(frame: FrameType) -> bool:
    """Return whether a frame is fetching ``name`` for a ``from module import name``."""
    return frame.f_code.co_code[frame.f_lasti] == dis.opmap.get("IMPORT_FROM")


def defined_in_loops(code: CodeType) -> Iterator[CodeType]:
    """Yield the functions and class bodies that ``code`` defines inside a ``for`` loop."""
    if dis.opmap["FOR_ITER"] not in code.co_code[::2]:
        return
    end_of_loop = 0
    for instruction in dis.get_instructions(code):
        if instruction.opname == "FOR_ITER":
            end_of_loop = max(end_of_loop, instruction.argval)
        elif instruction.offset < end_of_loop and type(instruction.argval) is CodeType:
            yield instruction.argval


def run_exit_handlers(*, join_threads: bool = True) -> None:
    """Join threads and call ``atexit`` handlers, as ``os.exec*`` and a fork's exit do not."""
    if join_threads:
        threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()


def share_exit_handlers_with_forks() -> None:
    """In a fork server, after its imports: let each fork inherit the ``atexit`` handlers.

    Python 3.13 clears them in a fork, which would lose buffered logs and leave temporary folders.
    """
    # These unregister torch's own operators, which would take each fork longer than its start.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
    if logging := sys.modules.get("logging"):
        logging._handlerList.clear()  # torch's handlers buffer nothing, and are slow to close.
    if sys.version_info >= (3, 13):
        # A fork's first call restores the real function, for any forks of its own.
        atexit._clear = lambda: setattr(atexit, "_clear", _clear_exit_handlers)


def drop_exit_handlers() -> None:
    """In a fork: leave the inherited cleanup, as of a temporary folder, to the original process."""
    from multiprocessing import process

    _clear_exit_handlers()  # type: ignore[misc]
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
    weakref.finalize._registered_with_atexit = False  # type: ignore[attr-defined]
    process._children.clear()  # type: ignore[attr-defined]
    if logging := sys.modules.get("logging"):
        atexit.register(logging.shutdown)


def multiprocessing_temp_dir() -> str:
    """Return the folder for multiprocessing's sockets, which its child processes inherit."""
    from multiprocessing import util

    return util.get_temp_dir()


def set_multiprocessing_temp_dir(folder: str) -> None:
    """Have multiprocessing use ``folder``, and remove it when this process exits."""
    import shutil
    from multiprocessing import current_process, util

    util.Finalize(None, shutil.rmtree, (folder, True), exitpriority=-100)
    current_process()._config["tempdir"] = folder  # type: ignore[attr-defined]


def main_module_location() -> dict[str, Any]:
    """Return what ``import_main_module`` needs to load this process's main module in a child."""
    from multiprocessing import spawn

    data = spawn.get_preparation_data("")
    return {key: data[key] for key in data if key.startswith(("init_main", "sys_path"))}


def import_main_module(location: dict[str, Any]) -> None:
    """Import the parent's main module, and set the start method, as in a spawned process."""
    from multiprocessing import spawn

    spawn.prepare({"start_method": "spawn", **location})


class PrivateForkServer:
    """A multiprocessing fork server other than the global one, which tests may want to use."""

    _released_pids: ClassVar[list[int]] = []

    def __init__(self, preload: str) -> None:
        from multiprocessing import forkserver

        self._server: Any = forkserver.ForkServer()
        self._server.set_forkserver_preload([preload])

    def ensure_running(self) -> None:
        self._server.ensure_running()

    def fork(self, **arguments: Any) -> "BaseProcess":
        """Start a ``Process`` of the "forkserver" context, which has no argument for a server."""
        from multiprocessing import forkserver, get_context

        process = get_context("forkserver").Process(**arguments)
        default = forkserver.connect_to_new_process
        forkserver.connect_to_new_process = self._server.connect_to_new_process
        try:
            process.start()
        finally:
            forkserver.connect_to_new_process = default
        return process

    def kill(self) -> None:
        """Kill the server. The next call of ``ensure_running`` or ``fork`` starts a new one."""
        if self._server._forkserver_pid is not None:
            os.kill(self._server._forkserver_pid, signal.SIGKILL)
            with contextlib.suppress(OSError):
                self._server._stop()

    def release(self) -> None:
        """Let the server exit after its last fork does, and reap the servers released earlier."""
        if self._server._forkserver_pid is not None:
            os.close(self._server._forkserver_alive_fd)
            self._released_pids.append(self._server._forkserver_pid)
        self._released_pids[:] = filter(is_running, self._released_pids)


def is_running(child_pid: int) -> bool:
    """Return whether a child process has yet to end, and reap it if it has ended."""
    with contextlib.suppress(ChildProcessError):
        return os.waitpid(child_pid, os.WNOHANG)[0] == 0
    return False


def is_being_imported(module_name: str) -> bool:
    """Return whether a module's top-level code has started to run and has not finished."""
    spec = getattr(sys.modules.get(module_name), "__spec__", None)
    return getattr(spec, "_initializing", False)


def was_raised_explicitly(error: BaseException) -> bool:
    """Return whether an error comes from a ``raise`` or ``assert``, and not from native code."""
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    return bool(
        trace and trace.tb_frame.f_code.co_code[trace.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    )


def has_handwritten_eq(cls: type) -> bool:
    """Return whether a class's ``__eq__`` is Python code that ``dataclasses`` did not generate."""
    code = getattr(cls.__eq__, "__code__", None)
    return code is not None and not code.co_qualname.startswith("__create_fn__")


def global_references(code: CodeType) -> list[list[str]]:
    """Return each global that ``code`` loads, with the attributes after it: ``["os", "sep"]``."""
    references: list[list[str]] = []
    is_in_reference = False
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_NAME", "LOAD_GLOBAL"):
            references.append([instruction.argval])
            is_in_reference = True
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and is_in_reference:
            references[-1].append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            is_in_reference = False
    return references


def assigned_names(code: CodeType) -> set[str]:
    """Return the names that the code of a module or a class binds."""
    return {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_NAME"}


def assigned_attributes(code: CodeType) -> set[str]:
    return {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_ATTR"}


def has_class_statement(code: CodeType) -> bool:
    return any(each.opname == "LOAD_BUILD_CLASS" for each in dis.get_instructions(code))
