"""Capturing a worker's stdout and stderr, in a bounded amount of memory and disk.

The worker writes to a named pipe, and empties it after each step. In the meantime its supervisor
moves what arrives to a file, and cuts the middle out of that file as it grows. Both the pipe and
the file outlive a worker that crashes. Where there are no named pipes or no file locks, the worker
writes straight to the file, and the middle is cut only when the file is read.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from io import FileIO
from multiprocessing.connection import wait

from devtest.runner.protocol import WorkerFiles

if sys.platform != "win32":
    from fcntl import LOCK_EX, LOCK_NB, LOCK_UN, lockf

_MAX_BYTES = 2**20
"""The most bytes that are reported for one step. Half come from its start, half from its end."""
_SHORT_OUTPUT = 2**12
_PAUSE_SECONDS = 0.002


class _Capture:
    """The operations on the output file that both sides use, each under a file lock."""

    def __init__(self, files: WorkerFiles) -> None:
        self._file = FileIO(files.output, "a+")
        self._cut_count = FileIO(files.cut_count, "r+")
        self._pipe: FileIO | None = None
        if files.pipe.is_fifo():
            self._pipe = FileIO(os.open(files.pipe, os.O_RDONLY | os.O_NONBLOCK))

    def _append(self, data: bytes) -> int:
        """Add to the file, and return its size."""
        with contextlib.suppress(OSError):  # A full disk must not leave the worker blocked.
            self._file.write(data)
            if self._file.tell() > 2 * _MAX_BYTES:
                _, cut, tail = self._head_and_tail()
                self._file.truncate(_MAX_BYTES // 2)
                self._file.write(tail)
                self._cut_count.seek(0)
                self._cut_count.write(b"%d" % cut)
        return _size(self._file)

    def _head_and_tail(self) -> tuple[bytes, int, bytes]:
        """Return the start of the output, the number of bytes in the middle, and the end."""
        excess = max(0, _size(self._file) - _MAX_BYTES)
        self._file.seek(0)
        head = self._file.read(_MAX_BYTES // 2)
        self._file.seek(excess, os.SEEK_CUR)
        self._cut_count.seek(0)
        return head, int(self._cut_count.read() or 0) + excess, self._file.read(_MAX_BYTES // 2)

    def _text(self) -> str:
        head, cut, tail = self._head_and_tail()
        gap = f"\n[{cut} bytes cut]\n".encode() if cut else b""
        return _decode(head + gap + tail)


class WorkerOutput(_Capture):
    """The worker's side. ``descriptor`` is where its stdout and stderr must go."""

    def __init__(self, files: WorkerFiles) -> None:
        super().__init__(files)
        self.descriptor = self._file.fileno()
        if self._pipe:
            self.descriptor = os.open(files.pipe, os.O_WRONLY)

    def take(self) -> str:
        """Return what has been written since the last call."""
        if self._pipe is None:
            return self._take_file() if _size(self._file) else ""
        lockf(self._file, LOCK_EX)
        try:
            data = self._pipe.read(_MAX_BYTES) or b""
            if not _size(self._file):
                return _decode(data)
            self._append(data)
            return self._take_file()
        finally:
            lockf(self._file, LOCK_UN)

    def _take_file(self) -> str:
        text = self._text()
        self._file.truncate(0)
        self._cut_count.truncate(0)
        return text


class OutputCollector(_Capture):
    """The supervisor's side. It has a thread, so that a busy supervisor never blocks a test."""

    def __init__(self, files: WorkerFiles) -> None:
        _make_pipe(files)
        super().__init__(files)
        self._thread_lock = threading.Lock()
        if self._pipe:
            # Without a writer, the pipe would seem to have ended before the worker opens it.
            self._writer = os.open(files.pipe, os.O_WRONLY)
            threading.Thread(target=self._follow, args=(self._pipe,), daemon=True).start()

    def read(self) -> str:
        """Return what the worker has written and not taken."""
        if self._pipe is None:
            return self._text()
        with contextlib.suppress(BlockingIOError, PermissionError), self._locked():
            self._drain(self._pipe)
            return self._text()
        return ""

    def close(self) -> None:
        if self._pipe:
            os.close(self._writer)
        else:
            self._close_files()

    def _close_files(self) -> None:
        self._file.close()
        self._cut_count.close()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Lock the file, or raise ``OSError``. Waiting could hang if the worker is suspended."""
        with self._thread_lock:
            lockf(self._file, LOCK_EX | LOCK_NB)
            try:
                yield
            finally:
                lockf(self._file, LOCK_UN)

    def _drain(self, pipe: FileIO) -> int | None:
        """Empty the pipe into the file. Return the file's size, or None if no writer is left."""
        data = pipe.read(_MAX_BYTES)
        return None if data == b"" else self._append(data or b"")

    def _follow(self, pipe: FileIO) -> None:
        """Drain the pipe until it ends. A process that a test started may outlive the worker."""
        size: int | None = 0
        with pipe:
            while size is not None:
                wait([pipe.fileno()], 1)  # On macOS, closing a named pipe does not end a wait.
                # If a quick test prints little, it is cheaper to let the worker empty the pipe.
                if size < _SHORT_OUTPUT:
                    time.sleep(_PAUSE_SECONDS)
                size = 0
                with contextlib.suppress(BlockingIOError, PermissionError), self._locked():
                    size = self._drain(pipe)
        self._close_files()


def _make_pipe(files: WorkerFiles) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(OSError), FileIO(files.output, "a") as file:
            lockf(file, LOCK_EX | LOCK_NB)  # Some network file systems have no locks.
            os.mkfifo(files.pipe, 0o600)


def _size(file: FileIO) -> int:
    return file.seek(0, os.SEEK_END)


def _decode(data: bytes) -> str:
    return data.decode(errors="backslashreplace")
