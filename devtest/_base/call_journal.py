"""Naming the call of an operator that killed its process, so that a search can go on without it.

``check_op`` makes each call through ``run_journalled``. In any process, that puts the input's
description on the stack, where faulthandler and tracebacks show it. A supervised worker also keeps
the description in a memory-mapped file, which outlives it. Its supervisor reads that file with
``read_last_call``, and starts the test again with the calls that have crashed so far. A search is
deterministic, so it comes to the same call, which now raises ``ProcessCrash``.
"""

import contextlib
import enum
import faulthandler
import mmap
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from os import _exit  # Bound here, since a worker intercepts it and a test may mock time.
from pathlib import Path
from time import monotonic
from types import FunctionType
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

MAX_RESTARTS = 6
"""How often one test is started again. An operator that always crashes would never finish."""
INPUT_FILE_NAME = "<operator input>"
"""The file name of the stack frame whose function name is the description of an input."""

# The file holds the state, the search's number, the call's start time and the text's length. The
# text follows. It is the description, and for an abandoned call a null byte and the reason.
_HEADER = struct.Struct("<BIdI")
_MAX_TEXT_BYTES = 2**13
_FILE_BYTES = _HEADER.size + 2 * _MAX_TEXT_BYTES + 1
_MAX_OUTPUT_CHARACTERS = 2000
_STDERR = 2


class ProcessCrash(Exception):
    """An earlier worker died in this call.

    The first line of the message completes the sentence "The process ...", as "was killed by
    SIGSEGV" does. Further lines may have that worker's stack and its last output.
    """


class CrashedCall(NamedTuple):
    """A call that a worker did not survive. ``message`` is that of its ``ProcessCrash``."""

    search: int
    description: str
    message: str

    def summary(self) -> str:
        """Return one line that says what happened, and in which call."""
        cause = self.message.partition("\n")[0].rstrip(".")
        return f"The process {cause}, in the call {self.description}"


class _CallState(enum.IntEnum):
    NONE = 0
    RUNNING = 1
    ENDED = 2
    ABANDONED = 3


# In the worker.


class _JournalWriter:
    """What this process knows about the searches of the running test."""

    def __init__(self) -> None:
        self.memory: mmap.mmap | None = None
        self.on_replay: Callable[[CrashedCall], object] = bool
        self.search = 0
        self.crashes: dict[tuple[int, str], CrashedCall] = {}
        self.may_restart = False


_writer = _JournalWriter()


def begin_search() -> None:
    """Start a new search. One test may have several, whose calls have the same descriptions."""
    _writer.search += 1


def run_journalled(description: str, function: Callable[..., T], /, *args: object) -> T:
    """Return ``function(*args)``, and record the call in case the process does not survive it.

    Args:
        description: One line that names the operator and the input. It must be the same in every
            process, so it cannot contain an address or a time.
        function: What to call.
        *args: Its arguments.

    Raises:
        ProcessCrash: If an earlier worker died in this call. ``function`` is then not called.
    """
    writer = _writer
    code = _TRAMPOLINE.replace(co_name=description, co_qualname=description)
    call: Callable[..., T] = FunctionType(code, _TRAMPOLINE_GLOBALS)
    if (memory := writer.memory) is None:
        return call(function, args)
    text = _encode(description)
    if writer.crashes and (crash := writer.crashes.get((writer.search, _decode(text)))):
        writer.on_replay(crash)
        raise ProcessCrash(crash.message)
    record = _HEADER.pack(_CallState.RUNNING, writer.search, monotonic(), len(text)) + text
    memory[: len(record)] = record
    try:
        return call(function, args)
    finally:
        if writer.memory:  # It is gone if this is a fork that `function` made.
            memory[0] = _CallState.ENDED


def _trampoline(function: Callable[..., T], args: Sequence[object]) -> T:
    return function(*args)


_TRAMPOLINE = _trampoline.__code__.replace(co_filename=INPUT_FILE_NAME, co_firstlineno=0)
_TRAMPOLINE_GLOBALS: dict[str, Any] = {"__name__": __name__, "__builtins__": __builtins__}


@contextlib.contextmanager
def naming_crashes() -> Iterator[None]:
    """Have a crash in the block print the stack, unless faulthandler is already enabled."""
    if faulthandler.is_enabled():
        yield
        return
    faulthandler.enable(_STDERR)  # sys.stderr may be a buffer, which a crash would lose.
    try:
        yield
    finally:
        faulthandler.disable()


def abandon_process(reason: str) -> None:
    """End a worker whose last call has left a device unusable, so that the call counts as crashed.

    It returns if no other worker would take over: in an unsupervised process, outside a test, or
    after ``MAX_RESTARTS`` restarts.

    Args:
        reason: Completes the sentence "The process ...".
    """
    memory = _writer.memory
    if memory is None or not _writer.may_restart or memory[0] == _CallState.NONE:
        return
    _, search, start, length = _HEADER.unpack_from(memory)
    text = memory[_HEADER.size : _HEADER.size + length] + b"\0" + _encode(reason)
    record = _HEADER.pack(_CallState.ABANDONED, search, start, len(text)) + text
    memory[: len(record)] = record
    _exit(1)


def open_journal(path: Path, on_replay: Callable[[CrashedCall], object]) -> None:
    """Record this process's calls in a file, and tell ``on_replay`` of each ``ProcessCrash``."""
    with path.open("r+b") as file:
        file.write(bytes(_FILE_BYTES))  # With a sparse file, a full disk would cause SIGBUS.
        file.flush()
        _writer.memory = mmap.mmap(file.fileno(), _FILE_BYTES)
    _writer.on_replay = on_replay
    if hasattr(os, "register_at_fork"):  # A fork shares the mapping, and has no supervisor.
        os.register_at_fork(after_in_child=lambda: setattr(_writer, "memory", None))


def begin_step(crashes: Sequence[CrashedCall] = (), *, is_test: bool) -> None:
    """Forget the last test, and take the calls that crashed in earlier runs of the next one."""
    _writer.search = 0
    _writer.crashes = {(crash.search, crash.description): crash for crash in crashes}
    _writer.may_restart = is_test and len(crashes) < MAX_RESTARTS
    if _writer.memory:
        _writer.memory[0] = _CallState.NONE


def _encode(text: str) -> bytes:
    return text.replace("\0", " ").encode(errors="backslashreplace")[:_MAX_TEXT_BYTES]


def _decode(data: bytes) -> str:
    return data.decode(errors="replace")


# In the supervisor.


class LastCall(NamedTuple):
    """The latest call of a worker's current step."""

    search: int
    description: str
    is_unfinished: bool
    """Whether the worker was in the call, or was abandoned because of it."""
    seconds: float
    """The time since it began."""
    abandon_reason: str

    def used_most_of(self, limit: float) -> bool:
        """Return whether a timeout is this call's fault, and not that of a long search."""
        return self.is_unfinished and self.seconds > limit / 2

    def summary(self) -> str:
        """Return a line that names the call, for the report of a worker that did not finish."""
        if self.abandon_reason:
            return f"The process {self.abandon_reason.rstrip('.')}, in the call {self.description}"
        if self.is_unfinished:
            return f"It was in the call {self.description}"
        return f"Its last call, which had ended, was {self.description}"

    def as_crash(self, cause: str, stack: str, output: str) -> CrashedCall:
        """Describe the worker's end. ``cause`` completes the sentence "The process ..."."""
        lines = [self.abandon_reason] if self.abandon_reason else [cause, stack.rstrip()]
        if output := output.strip()[-_MAX_OUTPUT_CHARACTERS:]:
            lines += ["Its last output:", output]
        return CrashedCall(self.search, self.description, "\n".join(filter(None, lines)))


def read_last_call(path: Path) -> LastCall | None:
    """Return what a worker's file says, or None if its current step has made no call."""
    data = path.read_bytes()
    if len(data) < _FILE_BYTES or data[0] == _CallState.NONE:
        return None
    state, search, start, length = _HEADER.unpack_from(data)
    description, _, reason = _decode(data[_HEADER.size :][:length]).partition("\0")
    return LastCall(search, description, state != _CallState.ENDED, monotonic() - start, reason)
