"""The assertions of ``TestCase`` other than equality and expect tests."""

import contextlib
import gc
import logging
import re
import sys
import unittest
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from devtest.core.global_state import DeterministicGuard, set_warn_always_context
from devtest.errors import UsageError
from devtest.tensors.creation import random_coo

_NO_DETERMINISTIC_KERNEL = "does not have a deterministic implementation"


class Assertions(unittest.TestCase):
    """Assertions on warnings, logs, determinism and agreement with a NumPy reference."""

    assertEqual: Callable[..., None]

    def assertNotWarn(self, callable: Callable[[], object], msg: str = "") -> None:
        """Assert that ``callable()`` gives no warning, not even one that torch gave before."""
        with _every_warning() as caught:
            callable()
        if caught:
            self.fail(self._formatMessage(msg or None, f"Expected no warning. {_list(caught)}"))

    @contextlib.contextmanager
    def assertWarnsOnceRegex(
        self, category: type[Warning], regex: str | re.Pattern[str] = ""
    ) -> Iterator[None]:
        """Assert that the block gives a warning, even one that torch gives once per process.

        One warning must both be of exactly ``category`` and start with a match for ``regex``.
        """
        pattern = re.compile(regex)
        with _every_warning() as caught:
            yield
        if not any(w.category is category and pattern.match(str(w.message)) for w in caught):
            wanted = f"a {category.__name__} that starts with {pattern.pattern!r}"
            self.fail(f"Expected {wanted}. {_list(caught)}")

    def assertLogs(self, logger: str | logging.Logger | None = None, level: Any = None) -> Any:
        """As in unittest, but on the ``torch`` logger by default."""
        return super().assertLogs("torch" if logger is None else logger, level)

    def assertNoLogs(self, logger: str | logging.Logger | None = None, level: Any = None) -> Any:
        """As in unittest, but on the ``torch`` logger by default."""
        return super().assertNoLogs("torch" if logger is None else logger, level)

    def assertNoUnraisable(
        self, callable: Callable[..., object], *args: Any, **kwargs: Any
    ) -> None:
        """Assert that the call loses no exception, as one raised in ``__del__`` is lost."""
        with _unraisable_exceptions() as lost:
            callable(*args, **kwargs)
        if lost:
            self.fail(f"An exception could not be raised: {', '.join(lost)}")

    def check_nondeterministic_alert(
        self, fn: Callable[[], object], caller_name: str, should_alert: bool = True
    ) -> None:
        """Assert that, when asked for determinism, ``fn()`` objects in the name of ``caller_name``.

        It must raise, and under ``warn_only`` warn. If not ``should_alert`` it must do neither.
        """
        alert = f"{caller_name} {_NO_DETERMINISTIC_KERNEL}, but you set"
        for kind, alerts in (("error", _determinism_errors), ("warning", _determinism_warnings)):
            found = alerts(fn)
            if should_alert and not any(re.search(alert, text) for text in found):
                self.fail(
                    f"expected a non-deterministic {kind}, but it was not raised by {caller_name}. "
                    f"Other alerts: {found or 'none'}"
                )
            if found and not should_alert:
                self.fail(f"did not expect non-deterministic {kind} message, but got: {found[0]}")

    def compare_with_numpy(
        self,
        torch_fn: Callable[..., Any],
        np_fn: Callable[..., Any],
        tensor_like: Any,
        device: str | torch.device | None = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> None:
        """Assert that the two functions agree on a tensor, or on data made into one.

        NumPy gets its own copy, with bfloat16 as float32. ``kwargs`` go to ``assertEqual``.
        """
        if not isinstance(tensor_like, torch.Tensor):
            tensor = torch.tensor(tensor_like, device=device, dtype=dtype)
        elif device is None and dtype is None:
            tensor = tensor_like
        else:
            raise UsageError(
                "compare_with_numpy was given a tensor, which has its own device and dtype. "
                "Leave out `device` and `dtype`, or pass a list."
            )
        widened = tensor.dtype is torch.bfloat16
        expected = np_fn((tensor.float() if widened else tensor).numpy(force=True).copy())
        actual = torch_fn(tensor).cpu()
        if isinstance(expected, np.ndarray):
            expected = torch.from_numpy(expected.copy())
            if widened and (actual.dtype, expected.dtype) == (torch.bfloat16, torch.float32):
                actual = actual.float()
        self.assertEqual(actual, expected, **kwargs)

    def compare_with_reference(
        self,
        torch_fn: Callable[..., Any],
        ref_fn: Callable[..., Any],
        sample_input: Any,
        **kwargs: Any,
    ) -> None:
        """Assert that ``torch_fn`` on a ``SampleInput`` agrees with ``ref_fn`` on its arrays."""
        arrays = sample_input.numpy()
        actual = torch_fn(sample_input.input, *sample_input.args, **sample_input.kwargs)
        expected = ref_fn(arrays.input, *arrays.args, **arrays.kwargs)
        self.assertEqual(actual, expected, **{"exact_device": False, **kwargs})

    def assertEqualIgnoreType(self, *args: Any, **kwargs: Any) -> None:
        """``assertEqual`` with ``exact_dtype=False``."""
        self.assertEqual(*args, exact_dtype=False, **kwargs)

    def assertEqualBroadcasting(self, x: torch.Tensor, y: Any, *args: Any, **kwargs: Any) -> None:
        """``assertEqual`` with ``y``, a number or a sequence, broadcast to the shape of ``x``."""
        if not isinstance(y, torch.Tensor):
            factor = torch.tensor(y, device=x.device) if isinstance(y, Iterable) else y
            y = factor * torch.ones_like(x)
        self.assertEqual(x, y, *args, **kwargs)

    def assertEqualTypeString(self, x: torch.Tensor, y: torch.Tensor) -> None:
        """Assert that two tensors have the same device and dtype, and are both or neither COO."""
        for name in ("device", "dtype", "is_sparse"):
            if getattr(x, name) != getattr(y, name):
                self.fail(f"The tensors differ in {name}: {getattr(x, name)} != {getattr(y, name)}")

    def assertObjectIn(self, obj: object, iterable: Iterable[object]) -> None:
        """Assert that ``iterable`` holds ``obj`` itself, and not just something equal."""
        if not any(item is obj for item in iterable):
            self.fail(f"object not found in iterable: {obj!r}")

    def assertGreaterAlmostEqual(
        self,
        first: Any,
        second: Any,
        places: int | None = None,
        msg: str | None = None,
        delta: float | None = None,
    ) -> None:
        """Assert that ``first`` exceeds ``second`` or passes ``assertAlmostEqual`` with it."""
        if places is not None and delta is not None:
            raise TypeError("specify delta or places not both")
        if first >= second:
            return
        if delta is None:
            places = 7 if places is None else places
            near, margin = round(float(second - first), places) == 0, f"{places} places"
        else:
            near, margin = second - first <= delta, f"{delta} delta"
        if not near:
            complaint = f"{first} not greater than or equal to {second} within {margin}"
            self.fail(self._formatMessage(msg, complaint))

    def genSparseTensor(
        self,
        size: Sequence[int],
        sparse_dim: int,
        nnz: int,
        is_uncoalesced: bool,
        device: str | torch.device,
        dtype: torch.dtype,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return a COO tensor of up to ``nnz`` random entries, then its indices and values."""
        tensor = random_coo(size, sparse_dim, nnz, not is_uncoalesced, device, dtype)
        return tensor, tensor._indices().clone(), tensor._values().clone()

    def safeToDense(self, t: torch.Tensor) -> torch.Tensor:
        """Return a sparse tensor as a strided one, summing the entries that share an index."""
        return (t.coalesce() if t.is_sparse else t).to_dense()


@contextlib.contextmanager
def _every_warning() -> Iterator[list[warnings.WarningMessage]]:
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        set_warn_always_context(True),
    ):
        yield caught


def _list(caught: list[warnings.WarningMessage]) -> str:
    lines = [f"\n  {w.category.__name__}: {w.message} ({w.filename}:{w.lineno})" for w in caught]
    return "Caught:" + "".join(lines) if lines else "There was no warning caught."


@contextlib.contextmanager
def _unraisable_exceptions() -> Iterator[list[str]]:
    lost: list[str] = []
    with contextlib.ExitStack() as undo:
        # A collection inside the block would blame it for the garbage of earlier tests.
        if gc.isenabled():
            gc.disable()
            undo.callback(gc.enable)
        undo.callback(setattr, sys, "unraisablehook", sys.unraisablehook)
        sys.unraisablehook = lambda event: lost.append(repr(event.exc_value))
        yield lost


def _determinism_errors(fn: Callable[[], object]) -> list[str]:
    with DeterministicGuard(True):
        try:
            fn()
        except RuntimeError as error:
            if _NO_DETERMINISTIC_KERNEL not in str(error):
                raise
            return [str(error)]
    return []


def _determinism_warnings(fn: Callable[[], object]) -> list[str]:
    with DeterministicGuard(True, warn_only=True), _every_warning() as caught:
        fn()
    return [str(w.message) for w in caught if _NO_DETERMINISTIC_KERNEL in str(w.message)]
