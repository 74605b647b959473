"""Handlers for tensors and arrays: first the attributes, then the values by layout."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from devtest.compare import sparse
from devtest.compare.comparison import Comparison
from devtest.compare.containers import compare_sequences
from devtest.compare.dense import compare_dense, torch_dtype
from devtest.compare.mismatch import Difference, Path
from devtest.compare.subclasses import ORDINARY, compare_distributed, is_distributed
from devtest.tensors.dtype_sets import get_all_dtypes

NO_DATA = "Nothing was compared: one side is on the meta device, and has no values."

# torch.equal has the least fixed cost, but is not vectorised.
_EQUAL_IS_QUICKEST = 2048
_HAS_EQUAL = frozenset(get_all_dtypes())


def compare_tensors(comparison: Comparison, actual: Any, expected: Any, path: Path) -> None:
    """Compare two tensors. Nearly every call is settled by the first statement."""
    if (
        type(actual) in ORDINARY
        and type(expected) in ORDINARY
        and (dtype := actual.dtype) is expected.dtype
        and dtype in _HAS_EQUAL
        and actual.is_cpu
        and expected.is_cpu
        and actual.layout is torch.strided is expected.layout
        and not (actual.is_nested or expected.is_nested or comparison.rules.check_stride)
        and not _is_intercepted()
    ):
        if actual.numel() <= _EQUAL_IS_QUICKEST and torch.equal(actual, expected):
            return
        if comparison.agree("shape", actual.shape, expected.shape, path):
            compare_dense(comparison, actual, expected, path)
    elif _is_intercepted():
        with _unobserved():
            _compare_any_tensors(comparison, actual, expected, path)
    else:
        _compare_any_tensors(comparison, actual, expected, path)


def compare_arrays(comparison: Comparison, actual: Any, expected: Any, path: Path) -> None:
    """Compare a NumPy array with an array or a tensor."""
    sides = (actual, expected)
    if type(actual) is not np.ndarray or type(expected) is not np.ndarray:
        if any(isinstance(side, np.ma.MaskedArray) for side in sides):
            return _compare_masked(comparison, actual, expected, path)
        if any(_is_unusual(side) for side in sides):
            actual, expected = (_as_tensor(side) for side in sides)
            return compare_tensors(comparison, actual, expected, path)
        actual, expected = (x if isinstance(x, torch.Tensor) else np.asarray(x) for x in sides)
    if actual.shape != expected.shape:
        comparison.agree("shape", torch.Size(actual.shape), torch.Size(expected.shape), path)
        return None
    dtypes = torch_dtype(actual), torch_dtype(expected)
    if None in dtypes:
        return _compare_as_lists(comparison, actual, expected, path)
    rules = comparison.rules
    if (
        (not rules.check_stride or comparison.agree("stride()", *map(_stride, sides), path))
        and (not rules.check_device or comparison.agree("device", *map(_device, sides), path))
        and (not rules.check_dtype or comparison.agree("dtype", *dtypes, path))
    ):
        compare_dense(comparison, actual, expected, path)
    return None


def compare_storages(comparison: Comparison, actual: Any, expected: Any, path: Path) -> None:
    """Compare two typed storages as tensors of their elements."""

    def elements(storage: Any) -> torch.Tensor:
        raw = storage._untyped_storage
        stand_in = {torch.qint8: torch.int8, torch.qint32: torch.int32}.get(storage.dtype)
        dtype = stand_in or (torch.uint8 if "quint" in str(storage.dtype) else storage.dtype)
        return torch.empty(0, dtype=dtype, device=raw.device).set_(raw)

    compare_tensors(comparison, elements(actual), elements(expected), path)


def compare_nested(comparison: Comparison, actual: Any, expected: Any, path: Path) -> None:
    """Compare a nested tensor, by its components, with a tensor or a sequence."""
    parts = (
        x.unbind() if isinstance(x, torch.Tensor) and x.dim() else x for x in (actual, expected)
    )
    compare_sequences(comparison, *parts, path)


def _compare_any_tensors(comparison: Comparison, actual: Any, expected: Any, path: Path) -> None:
    if is_distributed(actual) or is_distributed(expected):
        return compare_distributed(comparison, actual, expected, path)
    if comparison.rules.check_sparse_structure and (actual.is_mkldnn or expected.is_mkldnn):
        raise ValueError("Unsupported tensor layout torch._mkldnn. Call to_dense() first.")
    if not _attributes_agree(comparison, actual, expected, path):
        return None
    if actual.is_meta or expected.is_meta:
        if actual.is_meta != expected.is_meta and actual.numel():
            comparison.report(Difference(path, NO_DATA))
    elif actual.is_nested or expected.is_nested:
        if not _jagged_values_match(comparison, actual, expected):
            compare_nested(comparison, actual, expected, path)
    elif sparse.is_sparse(actual) and sparse.is_sparse(expected):
        sparse.compare_sparse(comparison, actual, expected, path)
    else:
        dense = (x if x.layout is torch.strided else x.to_dense() for x in (actual, expected))
        compare_dense(comparison, *dense, path)
    return None


def _attributes_agree(comparison: Comparison, actual: Any, expected: Any, path: Path) -> bool:
    rules, nested = comparison.rules, actual.is_nested or expected.is_nested
    strided = actual.layout is torch.strided is expected.layout and not nested

    def agree(attribute: str) -> bool:
        values = (getattr(x, attribute.removesuffix("()")) for x in (actual, expected))
        first, second = (value() if attribute.endswith("()") else value for value in values)
        return comparison.agree(attribute, first, second, path)

    return (
        agree("dim()" if nested else "shape")
        and agree("is_quantized")
        and (not actual.is_quantized or agree("qscheme()"))
        and (not rules.check_layout or (agree("layout") and agree("is_nested")))
        and (not (rules.check_stride and strided) or agree("stride()"))
        and (not rules.check_device or agree("device"))
        and (not rules.check_dtype or agree("dtype"))
    )


def _jagged_values_match(comparison: Comparison, actual: Any, expected: Any) -> bool:
    """Settle two jagged tensors that are packed alike without a visit to each component."""
    if not (actual.layout is torch.jagged is expected.layout):
        return False
    trial = Comparison(comparison.rules, patient=False)
    if (
        actual.lengths() is None is expected.lengths()
        and actual._ragged_idx == expected._ragged_idx
        and actual.offsets().tolist() == expected.offsets().tolist()
    ):
        compare_tensors(trial, actual.values(), expected.values(), None)
        return not trial.total
    return False


def _compare_masked(comparison: Comparison, actual: Any, expected: Any, path: Path) -> None:
    sides = (actual, expected)
    masks = [
        np.ma.getmaskarray(x) if isinstance(x, np.ndarray) else np.broadcast_to(False, x.shape)
        for x in sides
    ]
    if not comparison.agree("shape", masks[0].shape, masks[1].shape, path):
        return
    if np.array_equal(*masks):
        filled = (
            x.filled(x.dtype.type()) if isinstance(x, np.ma.MaskedArray) else x for x in sides
        )
        compare_arrays(comparison, *filled, path)
    else:
        first = tuple(np.argwhere(masks[0] != masks[1])[0].tolist())
        comparison.report(Difference(path, f"The masks do not match, first at index {first}."))


def _compare_as_lists(comparison: Comparison, actual: Any, expected: Any, path: Path) -> None:
    """Compare arrays of a dtype that torch lacks: text, objects, dates, records, long doubles."""
    if all(isinstance(x, np.ndarray) and x.dtype.kind in "mM" for x in (actual, expected)):
        unit = np.promote_types(actual.dtype, expected.dtype)
        actual, expected = actual.astype(unit), expected.astype(unit)
    comparison.visit(actual.tolist(), expected.tolist(), path)


def _is_unusual(side: Any) -> bool:
    """Say whether ``side`` is a tensor that cannot be read beside an array as it is."""
    return isinstance(side, torch.Tensor) and (
        type(side) not in ORDINARY
        or side.layout is not torch.strided
        or side.is_nested
        or side.is_meta
        or side.is_quantized
        or _is_intercepted()
    )


def _as_tensor(side: Any) -> Any:
    if isinstance(side, torch.Tensor):
        return side
    with _unobserved():
        return torch.from_numpy(np.array(side, dtype=side.dtype.newbyteorder("=")))


def _stride(side: Any) -> tuple[int, ...]:
    if isinstance(side, torch.Tensor):
        return side.stride()
    return tuple(stride // side.itemsize for stride in side.strides)


def _device(side: Any) -> torch.device:
    return torch.device(side.device)


def _is_intercepted() -> bool:
    return bool(torch._C._len_torch_dispatch_stack()) or torch._C._are_functorch_transforms_active()


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """Keep the test's dispatch modes and function transforms off the comparison's own work."""
    with _disable_current_modes(), torch._C._DisableFuncTorch():
        yield
