"""Helper functions for tests: temporary files and ports, iteration, and the ``load_tests`` hook."""

import contextlib
import io
import itertools
import socket
import sys
import tempfile
import unittest
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from devtest._base import settings
from devtest.errors import UsageError

if TYPE_CHECKING:
    import torch

T = TypeVar("T")

_UNCHECKED_KEY = "PYTORCH_DISABLE_RUNNING_SCRIPT_CHK"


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
