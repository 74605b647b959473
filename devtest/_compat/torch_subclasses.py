"""torch's private API for writing a tensor subclass that wraps other tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch._C._profiler import gather_traceback, symbolize_tracebacks
from torch.utils._dtype_abbrs import dtype_abbrs
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

from devtest._compat.torch_ops import exclude_from_compile

__all__ = ["dtype_abbrs", "tree_leaves", "tree_map"]

Wrapper = TypeVar("Wrapper", bound=torch.Tensor)
Method = TypeVar("Method", bound=Callable[..., Any])


def not_compiled(method: Method) -> Method:
    """Keep ``torch.compile`` out of a method that is called from the eager part of a function."""
    exclude_from_compile(method)
    return method


def make_wrapper(
    cls: type[Wrapper], like: torch.Tensor, size: Any, stride: Any, *, requires_grad: bool
) -> Wrapper:
    """Return a tensor without data, with the dtype, device, layout and offset of ``like``."""
    shared = {name: getattr(like, name) for name in ("dtype", "device", "layout")}
    wrapper: Any = torch.Tensor._make_wrapper_subclass(
        cls, size, stride, like.storage_offset(), requires_grad=requires_grad, **shared
    )
    return wrapper  # type: ignore[no-any-return]


def with_aliases(op: Any, args: Any, kwargs: Any, result: Any) -> Any:
    """Make the wrappers in ``result`` alias the arguments as the operator's schema declares."""
    if isinstance(op, torch._ops.HigherOrderOperator):  # It has no schema.
        return result
    return return_and_correct_aliasing(op, args, kwargs, result)


def record_in_export(
    init: Callable[..., None], wrapper: torch.Tensor, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    """Add the construction of ``wrapper`` to the graph, if ``torch.export`` is tracing one.

    torch has a decorator of ``__init__`` for this, but importing it loads the compiler.
    """
    if not torch.compiler.is_exporting():
        return
    from torch._export.wrappers import mark_subclass_constructor_exportable_experimental as mark

    def __init__(*args: Any, **kwargs: Any) -> None:
        pass

    __init__.__qualname__ = init.__qualname__  # The graph's nodes are named after it.
    mark(__init__)(wrapper, *args, **kwargs)


def is_factory(op: Any) -> bool:
    """Return whether an operator takes no tensor and returns one, as ``ones`` does."""
    from torch._subclasses.fake_impls import _is_tensor_constructor

    return bool(_is_tensor_constructor(op))


def current_stack(python: bool, script: bool, cpp: bool) -> list[dict[str, Any]]:
    """Return the frames of the chosen languages, innermost first, each as a dict."""
    return symbolize_tracebacks([gather_traceback(python, script, cpp)])[0]
