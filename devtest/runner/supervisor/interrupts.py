"""Ctrl-C as a count that the supervisor reads when its books are in order."""

import contextlib
import signal
import threading
from typing import Self

_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]


class Interrupts:
    def __init__(self, *, lets_tests_finish: bool = False) -> None:
        """With ``lets_tests_finish``, the first Ctrl-C is not urgent."""
        self.count = 0
        self.is_urgent = False
        self._patience = int(lets_tests_finish)
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> Self:
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                self._undo.callback(signal.signal, number, signal.signal(number, self._note))
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    def _note(self, number: int, frame: object) -> None:
        self.count += 1
        self.is_urgent = self.count > self._patience or number != signal.SIGINT
