"""Finding out, by running an operator, which dtypes it has kernels for."""

import contextlib
import functools
import re
import unittest
import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from devtest._base.events import UnsupportedReason
from devtest._base.running_test import untracked_samples
from devtest._base.simulation_errors import NeedsRealGpu
from devtest.devices.registry import canonical_name, device_types, type_of
from devtest.opinfo.calls import error_on_sample
from devtest.opinfo.info import Function, OpInfo, SampleGenerator
from devtest.opinfo.sample_input import SampleInput
from devtest.tensors import dtype_sets as sets
from devtest.tensors.dtype_sets import DtypeSet

PROBED_DTYPES = sets.all_types_and_complex_and(torch.bool, torch.float16, torch.bfloat16)
_NO_KERNEL = re.compile(
    r"not (yet |currently )?(implemented|supported)|(not|n't) (yet |currently )?support"
    r"|unsupported|could not run|only (supports|implemented for)",
    re.IGNORECASE,
)
_FIXED_SETS = (
    sets.empty_types,
    sets.integral_types,
    sets.floating_types,
    sets.floating_types_and_half,
    sets.complex_types,
    sets.floating_and_complex_types,
    sets.all_types,
    sets.all_types_and_half,
    sets.all_types_and_complex,
)
_EXTENSIBLE_SETS = (  # A set comes before its subsets.
    sets.all_types_and_complex_and,
    sets.all_types_and,
    sets.integral_types_and,
    sets.floating_and_complex_types_and,
    sets.floating_types_and,
    sets.complex_types_and,
    sets.custom_types,
)


class DispatchHint(NamedTuple):
    """A function that returns a set of dtypes, and the source text of its call."""

    dispatch_fn: Callable[[], DtypeSet]
    dispatch_fn_str: str


def get_supported_dtypes(
    op: Function, sample_inputs_fn: SampleGenerator, device_type: str
) -> DtypeSet:
    """Return the dtypes in which an operator runs on all of its samples.

    It tries ``all_types_and_complex_and(bool, float16, bfloat16)``. A dtype for which there are no
    samples is left out with a warning, and so is every dtype if the device is not available.

    Args:
        op: A function or an ``OpInfo``.
        sample_inputs_fn: A function like the ``sample_inputs_func`` of an ``OpInfo``.
        device_type: The device type on which to run.
    """
    name = canonical_name(type_of(device_type), "get_supported_dtypes")
    known = device_types().get(name)
    if name != "meta" and not (known and known.is_available()):
        warnings.warn(f"{name} is not available, so no dtype was tried on it.", stacklevel=2)
        return DtypeSet()
    info = op if isinstance(op, OpInfo) else getattr(sample_inputs_fn, "owner", op)
    supported = []
    for dtype in PROBED_DTYPES:
        try:
            with untracked_samples():
                samples = list(sample_inputs_fn(info, device_type, dtype, False))
            problem = "" if samples else "there are no samples"
        except (RuntimeError, ValueError) as error:
            problem = f"making its samples raised {error!r}"
        if problem:
            warnings.warn(f"{dtype} was not tried on {name}: {problem}.", stacklevel=2)
            continue
        with contextlib.suppress(RuntimeError):
            for sample in samples:
                op(sample.input, *sample.args, **sample.kwargs)
            supported.append(dtype)
    return DtypeSet(supported)


def dtypes_dispatch_hint(dtypes: Iterable[torch.dtype]) -> DispatchHint:
    """Return a short way to write a set of dtypes, such as ``all_types_and(torch.bool)``.

    Args:
        dtypes: The dtypes, for example as ``get_supported_dtypes`` found them.

    Returns:
        A named tuple of ``dispatch_fn``, which returns the set, and ``dispatch_fn_str``, the text.
    """
    wanted = set(sets.checked_dtypes(dtypes, "dtypes_dispatch_hint"))
    for exact in _FIXED_SETS:
        if set(exact()) == wanted:
            return DispatchHint(exact, f"{exact.__name__}()")
    base = next(base for base in _EXTENSIBLE_SETS if wanted.issuperset(base()))
    extra = sorted(wanted.difference(base()), key=str)
    text = f"{base.__name__}({', '.join(map(str, extra))})"
    return DispatchHint(functools.partial(base, *extra), text)


def is_missing_kernel_error(error: BaseException) -> bool:
    """Return whether an error only says that there is no kernel for what was asked."""
    if isinstance(error, NotImplementedError):
        return True
    is_internal = re.search("INTERNAL ASSERT|CUDA error|HIP error", str(error))
    may_be_unsupported = isinstance(error, RuntimeError | TypeError) and not is_internal
    return may_be_unsupported and bool(_NO_KERNEL.search(str(error).partition("\n")[0]))


class KernelProbe:
    """Turns "no kernel" errors into a skip, for one test of one operator.

    That applies only to a device that is not in the ``OpInfo``'s ``dtypes_verified_on``. On the
    others, a missing kernel is a failure, unless it is missing only from the simulator.
    """

    def __init__(self, op: OpInfo, device: str) -> None:
        self._op, self._device = op, device
        self._is_verified = op.has_verified_dtypes(device)
        self._reason: str | None = None

    def note_if_missing_kernel(self, error: BaseException) -> bool:
        """Return whether an error means a missing kernel. The first is the reason for the skip."""
        may_be_missing = not self._is_verified and is_missing_kernel_error(error)
        if not (may_be_missing or isinstance(error, NeedsRealGpu)):
            return False
        # Keep only the first sentence, since the dispatcher's errors are a page long.
        sentence = re.split(r"\n|(?<=\.) ", str(error).strip())[0]
        self._reason = self._reason or sentence or type(error).__name__
        return True

    def supports(self, sample: SampleInput) -> bool:
        """Return False if the operator, run on a copy of the sample, says that it has no kernel."""
        if self._is_verified:
            return True
        with warnings.catch_warnings(action="ignore"):
            error = error_on_sample(self._op, sample, torch.clone)
        return error is None or not self.note_if_missing_kernel(error)

    def supports_all_samples(self, dtype: torch.dtype) -> bool:
        """Return whether ``supports`` holds for each of the operator's own samples."""
        try:
            with untracked_samples():
                return all(map(self.supports, self._op.sample_inputs(self._device, dtype)))
        except Exception as error:  # The device may have no such tensors at all.
            return not self.note_if_missing_kernel(error)

    def skip_if_missing(self) -> None:
        """Skip the test if a kernel was found to be missing."""
        if self._reason:
            raise unittest.SkipTest(UnsupportedReason.because(self._reason)) from None
