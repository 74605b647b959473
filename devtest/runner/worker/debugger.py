"""pdb in a worker, which has no terminal. The supervisor prints for it, and reads the commands."""

import functools
import io
import sys
from multiprocessing.connection import Connection
from types import TracebackType
from typing import Any

from devtest.runner.protocol import ReadCommand, ShowText


class _SupervisorTerminal(io.TextIOBase):
    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def write(self, text: str) -> int:
        self._pipe.send(ShowText(text))
        return len(text)

    def readline(self, size: int | None = -1) -> str:  # type: ignore[override]
        self._pipe.send(ReadCommand())
        return str(self._pipe.recv())


_terminal: Any = None


def use_terminal_of_supervisor(pipe: Connection) -> None:
    """Have every later pdb session in this process use the supervisor's standard streams."""
    global _terminal
    if _terminal is None:
        import pdb

        interact = pdb.Pdb.interaction

        @functools.wraps(interact)
        def interaction(debugger: pdb.Pdb, *args: Any) -> None:
            if debugger.use_rawinput:  # Otherwise it was given streams of its own.
                debugger.stdin = debugger.stdout = _terminal
                debugger.use_rawinput = False
            interact(debugger, *args)

        pdb.Pdb.interaction = interaction  # type: ignore[assignment, method-assign]
    _terminal = _SupervisorTerminal(pipe)


def show_failure(text: str) -> None:
    """Print a failure where the user will see the debugger's prompt."""
    (_terminal or sys.stderr).write(f"\n{text.rstrip()}\n")


def post_mortem(trace: TracebackType, text: str) -> None:
    import pdb

    show_failure(text)
    pdb.post_mortem(trace)
