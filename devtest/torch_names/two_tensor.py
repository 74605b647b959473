"""``TwoTensor``, a small wrapper subclass for testing code that must support tensor subclasses."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

from devtest._compat import torch_subclasses
from devtest._compat.torch_ops import EagerDispatchMode
from devtest._compat.torch_subclasses import not_compiled, tree_map

_MUST_MATCH: dict[str, Callable[[torch.Tensor], object]] = {
    **{n: operator.attrgetter(n) for n in ("device", "layout", "requires_grad", "dtype", "shape")},
    **{n: operator.methodcaller(n) for n in ("stride", "storage_offset")},
}


class TwoTensor(torch.Tensor):
    """A tensor that holds two others, and runs each operator on both.

    It works with autograd, ``torch.compile``, ``torch.export`` and ``torch.save``, and may be
    nested. A result that is no tensor, as of ``item()``, comes from ``a``. So does the
    verdict of ``assertEqual``: compare ``.b`` separately.

    Args:
        a: The first tensor.
        b: The second tensor. It may differ from ``a`` only in its values.
        outer_size: The wrapper's size. By default, that of ``a``.
        outer_stride: The wrapper's strides. By default, those of ``a``.
        requires_grad: Whether the wrapper requires grad even if ``a`` does not.

    Example:
        >>> from devtest import TwoTensor
        >>> TwoTensor(torch.tensor([1, 2]), torch.tensor([3, 4])) * 10
        TwoTensor(tensor([10, 20]), tensor([30, 40]))
    """

    a: torch.Tensor
    b: torch.Tensor

    @staticmethod
    def __new__(
        cls: type[Self],
        a: torch.Tensor,
        b: torch.Tensor,
        outer_size: Sequence[int] | None = None,
        outer_stride: Sequence[int] | None = None,
        *,
        requires_grad: bool | None = None,
    ) -> Self:
        for name, read in _MUST_MATCH.items():
            if read(a) != read(b):
                raise AssertionError(
                    f"The two tensors of a TwoTensor differ in {name}: {read(a)} != {read(b)}."
                )
        size = a.size() if outer_size is None else outer_size
        stride = a.stride() if outer_stride is None else outer_stride
        needs_grad = requires_grad or a.requires_grad
        return torch_subclasses.make_wrapper(cls, a, size, stride, requires_grad=needs_grad)

    @not_compiled
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = dict(zip("ab", args, strict=False)) | kwargs
        self.a, self.b = given["a"], given["b"]
        torch_subclasses.record_in_export(TwoTensor.__init__, self, args, kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"TwoTensor({self.a!r}, {self.b!r})"

    def get_elem_a(self) -> torch.Tensor:
        """Return ``a``, for tests of how the methods of a subclass are traced."""
        return self.a

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["a", "b"], None

    @staticmethod
    def __tensor_unflatten__(
        inner_tensors: dict[str, torch.Tensor], meta: None, outer_size: Any, outer_stride: Any
    ) -> "TwoTensor":
        return TwoTensor(inner_tensors["a"], inner_tensors["b"], outer_size, outer_stride)

    @classmethod
    @not_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}

        def run_on(half: str) -> Any:
            def unwrap(x: Any) -> Any:
                return getattr(x, half) if isinstance(x, TwoTensor) else x

            return func(*tree_map(unwrap, args), **tree_map(unwrap, kwargs))

        def wrap(a: Any, b: Any) -> Any:
            return cls(a, b) if isinstance(a, torch.Tensor) else a

        result = tree_map(wrap, run_on("a"), run_on("b"))
        return torch_subclasses.with_aliases(func, args, kwargs, result)


class TwoTensorMode(EagerDispatchMode):
    """In its ``with`` block, factories such as ``torch.ones`` return a ``TwoTensor``."""

    @not_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return TwoTensor(result, result.clone()) if torch_subclasses.is_factory(func) else result
