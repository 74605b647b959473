"""Finding an operator's dtypes by trying them, and writing the answer as a dtype set."""

import functools
import re
import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from devtest.core.samples import untracked_samples
from devtest.devices.registry import canonical_name, device_types, type_of
from devtest.opinfo.declaration import Function, Maker
from devtest.opinfo.info import OpInfo
from devtest.opinfo.inputs import SampleInput
from devtest.tensors import dtype_sets as sets
from devtest.tensors.dtype_sets import DtypeSet

CANDIDATES = sets.all_types_and_complex_and(torch.bool, torch.float16, torch.bfloat16)
_NO_KERNEL = re.compile(
    r"not (yet |currently )?(implemented|supported)|(not|n't) (yet |currently )?support"
    r"|unsupported|could not run|only (supports|implemented for)",
    re.IGNORECASE,
)
_EXACT = (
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
_LARGEST_FIRST = (
    sets.all_types_and_complex_and,
    sets.all_types_and,
    sets.integral_types_and,
    sets.floating_and_complex_types_and,
    sets.floating_types_and,
    sets.complex_types_and,
    sets.custom_types,
)


class DispatchHint(NamedTuple):
    """A call that gives a set of dtypes, and its source text."""

    dispatch_fn: Callable[[], DtypeSet]
    dispatch_fn_str: str


def get_supported_dtypes(op: Function, sample_inputs_fn: Maker, device_type: str) -> DtypeSet:
    """Return the dtypes in which there are samples and ``op`` runs on every one.

    It tries ``all_types_and_complex_and(bool, float16, bfloat16)``. It warns of each dtype that it
    cannot try, and gives no dtype for a device type that this machine lacks. ``op`` is a function
    or an ``OpInfo``.
    """
    name = canonical_name(type_of(device_type), "get_supported_dtypes")
    known = device_types().get(name)
    if name != "meta" and not (known and known.is_available()):
        warnings.warn(f"{name} is not available, so no dtype was tried on it.", stacklevel=2)
        return DtypeSet()
    info = op if isinstance(op, OpInfo) else getattr(sample_inputs_fn, "owner", op)
    supported = []
    for dtype in CANDIDATES:
        try:
            with untracked_samples():
                samples = list(sample_inputs_fn(info, device_type, dtype, False))
            obstacle = "" if samples else "there are no samples"
        except (RuntimeError, ValueError) as error:
            obstacle = f"making its samples raised {error!r}"
        if obstacle:
            warnings.warn(f"{dtype} was not tried on {name}: {obstacle}.", stacklevel=2)
        elif _runs(op, samples):
            supported.append(dtype)
    return DtypeSet(supported)


def says_unsupported(error: BaseException) -> bool:
    """Say whether an error only means that there is no kernel for what was asked."""
    if isinstance(error, NotImplementedError):
        return True
    is_internal = re.search("INTERNAL ASSERT|CUDA error|HIP error", str(error))
    is_refusal = isinstance(error, RuntimeError | TypeError) and not is_internal
    return is_refusal and bool(_NO_KERNEL.search(str(error).partition("\n")[0]))


def lack_of_support(op: Function, sample: SampleInput) -> str | None:
    """Return the words in which ``op`` says that it has no kernel for a sample, if it does."""
    own = sample.transform(lambda x: x.detach().clone() if torch.is_tensor(x) else x)
    try:
        with warnings.catch_warnings(action="ignore"):
            op(own.input, *own.args, **own.kwargs)
    except Exception as error:
        return headline(error) if says_unsupported(error) else None
    return None


def headline(error: BaseException) -> str:
    """Return the first sentence of an error. The dispatcher's goes on for a page."""
    return re.split(r"\n|(?<=\.) ", str(error).strip())[0] or type(error).__name__


def _runs(op: Function, samples: Iterable[SampleInput]) -> bool:
    try:
        for sample in samples:
            op(sample.input, *sample.args, **sample.kwargs)
    except RuntimeError:
        return False
    return True


def dtypes_dispatch_hint(dtypes: Iterable[torch.dtype]) -> DispatchHint:
    """Return the shortest way to write ``dtypes``, such as ``all_types_and(torch.bool)``."""
    wanted = set(sets.checked_dtypes(dtypes, "dtypes_dispatch_hint"))
    for exact in _EXACT:
        if set(exact()) == wanted:
            return DispatchHint(exact, f"{exact.__name__}()")
    base = next(base for base in _LARGEST_FIRST if wanted.issuperset(base()))
    extra = sorted(wanted.difference(base()), key=str)
    text = f"{base.__name__}({', '.join(map(str, extra))})"
    return DispatchHint(functools.partial(base, *extra), text)
