"""The references that give an operator's expected outputs: a NumPy function or a torch function."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from devtest.compare.host import Array
from devtest.opcheck.call import Arguments, OpCall, TensorArg
from devtest.opinfo.info import Function
from devtest.tensors import tree
from devtest.tensors.dtype_sets import to_numpy

ExpectedOutputs = list[Array | None]
"""One array for each output, or None for an output that the reference does not give."""
Apply = Callable[[OpCall, Sequence[Any]], list[torch.Tensor]]
"""Takes a call and its leaves as real tensors, and returns the outputs."""

_WIDE = {torch.float32: torch.float64, torch.complex64: torch.complex128}


@dataclasses.dataclass(frozen=True, eq=False)
class NumpyReference:
    function: Function

    def expected(self, call: OpCall, mutated: Sequence[int]) -> ExpectedOutputs:
        """Return its results, followed by the ``mutated`` arguments if it has written to any."""
        leaves = [_as_numpy(leaf) for leaf in call.leaves]
        args, kwargs = call.unflatten(leaves)
        result = self.function(*args, **kwargs)
        results = [] if result is None else tree.leaves(result, tree.sorted_children)
        slots = [s for s in mutated if not any(leaves[s] is y for y in results)]
        works_in_place = not all(
            np.array_equal(leaves[s], _as_numpy(call.leaves[s]), equal_nan=True) for s in slots
        )
        if result is None and not slots:
            return [None]
        if result is None or works_in_place:
            results = without_trailing_nones(results) + [leaves[slot] for slot in slots]
        return [None if x is None else as_array(x) for x in results]


@dataclasses.dataclass(frozen=True, eq=False)
class TorchReference:
    """A torch function or module, or one of its derivatives."""

    apply: Apply
    precision: torch.dtype | None = torch.float64
    """The dtype of the true values. None means that it runs only in the dtypes of the call."""
    needs_device: bool = False
    """Whether it must run on the operator's device, where a bad index can do harm."""

    def alternatives(self) -> Iterator["TorchReference"]:
        """Yield the ways to run it, the best first."""
        for precision, needs_device in itertools.product(
            (torch.float64, torch.float32, None), (False, True)
        ):
            yield TorchReference(self.apply, precision, needs_device)

    def expected(self, call: OpCall, mutated: Sequence[int]) -> ExpectedOutputs:
        with _in_float64() if self.precision is torch.float64 else contextlib.nullcontext():
            outputs = self.apply(call, self.leaves_of(call, self.precision))
        return [None if is_placeholder(y) else as_array(y) for y in outputs]

    def in_same_dtypes(self, call: OpCall) -> list[torch.Tensor] | None:
        """Return what it gives in the dtypes that the operator gets, or None if it raises."""
        try:
            return self.apply(call, self.leaves_of(call, None))
        except Exception:
            return None

    def leaves_of(self, call: OpCall, precision: torch.dtype | None) -> list[Any]:
        return [self._leaf(leaf, precision) for leaf in call.leaves]

    def _leaf(self, leaf: Any, precision: torch.dtype | None) -> Any:
        if type(leaf) is not TensorArg:
            return leaf
        dtype = leaf.values.dtype
        if precision and leaf.is_inexact:
            dtype = precision.to_complex() if dtype.is_complex else precision
        return leaf.values.to(leaf.device if self.needs_device else "cpu", dtype, copy=True)


Reference = NumpyReference | TorchReference


@contextlib.contextmanager
def _in_float64() -> Iterator[None]:
    dtype, has_flash = torch.get_default_dtype(), torch.backends.cuda.flash_sdp_enabled()
    torch.set_default_dtype(torch.float64)
    # The CPU's fused attention has no second derivative, and does not check its inputs' lengths.
    torch.backends.cuda.enable_flash_sdp(False)
    try:
        with _Float64Mode():
            yield
    finally:
        torch.set_default_dtype(dtype)
        torch.backends.cuda.enable_flash_sdp(has_flash)


class _Float64Mode(TorchFunctionMode):
    """Keeps a reference in float64, though it calls ``x.float()`` or holds float32 weights."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func is torch.Tensor.float:
            return args[0].double()
        if name in ("__get__", "view"):
            return func(*args, **kwargs)
        dtypes = {x.dtype for x in (*args, *kwargs.values()) if torch.is_tensor(x)}
        widen = _widen if torch.float64 in dtypes and len(dtypes) > 1 else _widen_dtype
        is_dunder = name.endswith("__")
        is_in_place = name.startswith(("__i", "__set")) if is_dunder else name.endswith("_")
        kept = 1 if is_in_place else 0
        kwargs = {key: x if key == "out" else widen(x) for key, x in kwargs.items()}
        return func(*args[:kept], *map(widen, args[kept:]), **kwargs)


def _widen_dtype(value: Any) -> Any:
    return _WIDE.get(value, value) if type(value) is torch.dtype else value


def _widen(value: Any) -> Any:
    is_floating = isinstance(value, torch.Tensor) and value.is_floating_point()
    return value.double() if is_floating else _widen_dtype(value)


def as_array(value: Any) -> Array:
    """Return a copy of a tensor or an array as an array, with floats widened to float64."""
    if torch.is_tensor(value):
        if value.is_floating_point() and value.layout is torch.strided:
            return value.detach().to("cpu", torch.float64, copy=True).numpy(force=True)
        value = to_numpy(value)
    array = np.asarray(value)
    is_floating = array.dtype.kind in "fc"
    return array.astype(np.promote_types(array.dtype, np.float64) if is_floating else array.dtype)


def numpy_arguments(call: OpCall) -> Arguments:
    """Return the arguments as ``ref`` and ``verify`` get them."""
    return call.unflatten([_as_numpy(leaf) for leaf in call.leaves])


def without_trailing_nones(outputs: Sequence[Any]) -> list[Any]:
    """Drop the Nones at the end, where an optional output may be either None or absent."""
    return list(itertools.dropwhile(lambda output: output is None, outputs[::-1]))[::-1]


def placeholder() -> torch.Tensor:
    """Return what stands for an output of None, so that the later outputs keep their indices."""
    return torch.empty(0, dtype=torch.bool, device="cpu")


def is_placeholder(output: torch.Tensor) -> bool:
    return output.dtype is torch.bool and output.shape == (0,)


def _as_numpy(leaf: Any) -> Any:
    if type(leaf) is torch.dtype:
        return as_array(torch.zeros((), dtype=leaf)).dtype.type
    value = leaf.values if type(leaf) is TensorArg else leaf
    return as_array(value) if isinstance(value, torch.Tensor) else value
