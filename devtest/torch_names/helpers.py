"""Helpers that need no torch: files, ports, processes, iteration and the ``load_tests`` hook."""

import contextlib
import functools
import hashlib
import inspect
import io
import itertools
import signal
import socket
import subprocess
import sys
import tempfile
import unittest
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from unittest import mock
from urllib.parse import urlsplit

import numpy as np

from devtest._base import settings
from devtest._base.fileio import write_atomically, writing
from devtest.errors import UsageError

if TYPE_CHECKING:
    import torch

T = TypeVar("T")

_UNCHECKED_KEY = "PYTORCH_DISABLE_RUNNING_SCRIPT_CHK"
_DOWNLOAD_TIMEOUT = 15
_SECONDS_TO_EXIT = 5


@contextlib.contextmanager
def TemporaryFileName(*args: Any, delete: bool = True, **kwargs: Any) -> Iterator[str]:
    """Create an empty file for the length of a ``with`` block, and yield its path.

    Args:
        *args: Passed to ``tempfile.NamedTemporaryFile``.
        delete: Whether to remove the file afterwards, if it is still there.
        **kwargs: Passed to ``tempfile.NamedTemporaryFile``.
    """
    # Windows cannot open the file again until this handle is closed.
    kwargs["delete"] = False
    with tempfile.NamedTemporaryFile(*args, **kwargs) as file:
        name = file.name
    try:
        yield name
    finally:
        if delete:
            Path(name).unlink(missing_ok=True)


def TemporaryDirectoryName(suffix: str | None = None) -> contextlib.AbstractContextManager[str]:
    """Create a directory for the length of a ``with`` block, which gets its path.

    Args:
        suffix: The end of the directory's name.
    """
    return tempfile.TemporaryDirectory(suffix)


class BytesIOContext(io.BytesIO):
    """A ``BytesIO`` that stays open after its ``with`` block.

    Args:
        initial_bytes: Its initial content.
    """

    def __exit__(self, *exception: object) -> None:
        pass


def download_file(url: str, binary: bool = True) -> str:
    """Return the path of a copy of a file, in devtest's cache folder. It is downloaded only once.

    The test is skipped if the server cannot be reached or does not give the file.

    Args:
        url: The file's address.
        binary: Not used. The copy always has the same bytes as the original.
    """
    from urllib import error, request  # They load ssl and email, which is slow.

    # Files of one name may come from different addresses.
    folder = Path(
        settings.cache_folder(), "downloads", hashlib.sha256(url.encode()).hexdigest()[:16]
    )
    path = folder / (urlsplit(url).path.rpartition("/")[2] or "index")
    if not path.is_file():
        try:
            with request.urlopen(url, timeout=_DOWNLOAD_TIMEOUT) as response:
                content = response.read()
        except error.URLError as cause:
            raise unittest.SkipTest(f"could not download {url}: {cause.reason}") from cause
        with writing(path):
            folder.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
    return str(path)


def shell(
    command: Sequence[str],
    cwd: str | Path | None = None,
    env: Mapping[str, str] | None = None,
    stdout: Any = None,
    stderr: Any = None,
    timeout: float | None = None,
) -> int:
    """Run a program and return its exit status. Despite the name, no shell is involved.

    After a timeout or Ctrl-C, the program has five seconds to write its report and exit. If it does
    not, it is killed, and ``subprocess.TimeoutExpired`` is raised.

    Args:
        command: The program and its arguments.
        cwd: Its working directory.
        env: Its whole environment. By default, this process's.
        stdout: A file for its output.
        stderr: A file for its errors.
        timeout: The seconds after which it is sent SIGINT.
    """
    if isinstance(command, str):
        raise UsageError(f"shell takes a list of words, not the string {command!r}. Split it.")
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    with subprocess.Popen(command, cwd=cwd, env=env, stdout=stdout, stderr=stderr) as process:
        try:
            with contextlib.suppress(KeyboardInterrupt):  # The terminal interrupts the program too.
                try:
                    process.wait(timeout)
                except subprocess.TimeoutExpired:
                    process.send_signal(signal.SIGINT)
            return process.wait(_SECONDS_TO_EXIT)
        finally:
            process.kill()


def find_free_port() -> int:
    """Return a local TCP port that is free. It is not reserved, so another process may take it."""
    with socket.socket() as probe:
        probe.bind(("localhost", 0))
        return int(probe.getsockname()[1])


def first_sample(self: unittest.TestCase, samples: Iterable[T]) -> T:
    """Return the first of ``samples``, or skip the test if there is none.

    Args:
        self: The running test. It is not used.
        samples: The samples, as from ``op.sample_inputs``.
    """
    for sample in samples:
        return sample
    raise unittest.SkipTest("needs at least one sample")


def iter_indices(tensor: "torch.Tensor") -> Iterable[int | tuple[int, ...]]:
    """Return the index of each element: an int for a vector, and otherwise a tuple.

    Args:
        tensor: The tensor to index. One with no dimensions gives no indices.
    """
    if tensor.dim() > 1:
        return itertools.product(*map(range, tensor.shape))
    return range(len(tensor) if tensor.dim() else 0)


def is_iterable(obj: Any) -> bool:
    """Return whether ``iter(obj)`` works. For a 0-d tensor it does not, despite its ``__iter__``.

    Args:
        obj: Any object.
    """
    return np.iterable(obj)


def get_function_arglist(func: Callable[..., Any]) -> list[str]:
    """Return the names of a function's positional parameters, including ``self``.

    Args:
        func: The function.
    """
    return inspect.getfullargspec(func).args


def mock_wrapper(method: Callable[..., T]) -> Any:
    """Return a method that works as ``method`` does, and records its calls in its ``mock``.

    Args:
        method: A function whose first argument is ``self``, which is not recorded.
    """

    @functools.wraps(method)
    def recording(self: object, *args: Any, **kwargs: Any) -> T:
        calls(*args, **kwargs)
        return method(self, *args, **kwargs)

    calls = vars(recording)["mock"] = mock.MagicMock()
    return recording


def load_tests(
    loader: unittest.TestLoader, tests: unittest.TestSuite, pattern: str | None
) -> unittest.TestSuite:
    """Check that a file that is run as a script runs only the tests that it defines.

    Import this into a test file, and unittest calls it. It returns ``tests`` without the empty
    suites, or raises ``UsageError`` for a class that the script only imported.

    Args:
        loader: unittest's loader. It is not used.
        tests: The tests that unittest found in the file.
        pattern: The pattern for discovery. It is not used.
    """
    script_has_hook = vars(sys.modules["__main__"]).get("load_tests") is load_tests
    if script_has_hook and not settings.env_flag(_UNCHECKED_KEY):
        for cls in _classes(tests):
            if cls.__module__ != "__main__":
                raise UsageError(
                    f"{cls.__name__} is defined in {cls.__module__}, not in the running script, so "
                    "its tests would run with both files.\nImport the module instead of the class, "
                    f"stop importing load_tests, or set {_UNCHECKED_KEY}=1."
                )
    return unittest.TestSuite(group for group in tests if group.countTestCases())


def _classes(tests: unittest.TestSuite | unittest.TestCase) -> Iterator[type]:
    if isinstance(tests, unittest.TestSuite):
        for test in tests:
            yield from _classes(test)
    else:
        yield type(tests)
