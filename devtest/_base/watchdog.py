"""A thread that ends a worker or a rank when its parent is gone, and that tests do not notice."""

import contextlib
import multiprocessing
import os
import signal
import sys
from _thread import LockType, allocate_lock, get_native_id, start_new_thread
from collections.abc import Callable
from os import F_OK, access, getpid
from time import sleep

from devtest._base import processes

_INTERVAL_SECONDS = 0.2
_EXIT_POLLS, _EXIT_POLL_SECONDS = 2000, 0.0005
# These versions count a process's threads only after the hooks that follow a fork have run.
_VERSION = sys.version_info[:3]
_COUNTS_THREADS_LATE = (3, 13, 0) <= _VERSION < (3, 13, 10) or _VERSION == (3, 14, 0)


class Watchdog:
    """Calls ``on_tick`` five times a second, and kills this process's group if its parent dies.

    Its thread is unknown to ``threading`` and takes no signals. It is stopped during ``os.fork``,
    which since Python 3.12 warns if the process has a second thread.
    """

    def __init__(
        self, on_tick: Callable[[], object] = bool, clean_up: Callable[[], object] = bool
    ) -> None:
        self._on_tick, self._clean_up = on_tick, clean_up
        self._pid = getpid()
        self._threads: list[tuple[LockType, LockType]] = []
        """The locks that ask the thread to stop and show that it has. A list pops atomically."""
        self._native_id = 0
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._stop)
            if not _COUNTS_THREADS_LATE:
                os.register_at_fork(after_in_parent=self.ensure_running)
        self.ensure_running()

    def ensure_running(self) -> None:
        """Call this before each test: on some versions of Python, nothing does after a fork."""
        if self._threads or getpid() != self._pid:
            return
        locks = allocate_lock(), allocate_lock()
        for lock in locks:
            lock.acquire()
        # No thread can start while the interpreter exits.
        with contextlib.suppress(RuntimeError), processes.signals_blocked(*signal.Signals):
            start_new_thread(self._watch, locks)
            self._threads.append(locks)

    def _stop(self) -> None:
        with contextlib.suppress(IndexError):
            while getpid() == self._pid:
                must_stop, has_stopped = self._threads.pop()
                must_stop.release()
                has_stopped.acquire(timeout=1)
                self._wait_for_exit()

    def _wait_for_exit(self) -> None:
        """The system's thread ends a moment after its Python code does."""
        for _ in range(_EXIT_POLLS):
            sleep(_EXIT_POLL_SECONDS)
            if not access(f"/proc/self/task/{self._native_id}", F_OK):
                return

    def _watch(self, must_stop: LockType, has_stopped: LockType) -> None:
        self._native_id = get_native_id()
        parent = multiprocessing.parent_process()
        assert parent is not None
        try:
            while parent.is_alive():
                if must_stop.acquire(timeout=_INTERVAL_SECONDS):
                    return
                self._on_tick()
            self._clean_up()
            processes.kill_group(self._pid)
            os._exit(1)
        finally:
            has_stopped.release()
