"""``SampleInput`` and ``ErrorInput``: the arguments of one call of an operator."""

import dataclasses
import reprlib
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch

from devtest.errors import UsageError, join_first
from devtest.tensors.creation import noncontiguous_like
from devtest.tensors.dtype_sets import dtype_name, to_numpy
from devtest.tensors.tree import map_leaves

_ITEMS_SHOWN = 8


def _unchanged(output: Any) -> Any:
    return output


class SampleInput:
    """The arguments of the call ``op(sample.input, *sample.args, **sample.kwargs)``.

    Either write the arguments as in the call, and add any metadata with ``with_metadata``, or pass
    ``args=``, ``kwargs=`` and the metadata by keyword. The two forms cannot be mixed.

    Args:
        input: The operator's first argument, which is usually a tensor.
        *call_args: Its other positional arguments.
        args: The same, as a tuple.
        kwargs: Its keyword arguments, as a dict.
        output_process_fn_grad: Takes the output, and returns the part whose gradient is checked.
        broadcasts_input: Whether the output is larger than ``input``, so an in-place call fails.
        name: A label to show in failures.
        **call_kwargs: The operator's keyword arguments.

    Example:
        >>> from devtest import SampleInput
        >>> x = torch.ones(2, 5)
        >>> sample = SampleInput(x, 3, dim=1).with_metadata(name="top three")
        >>> sample.summary()
        'x float32 (2, 5), strides (5, 1); 3; dim=1 (top three)'
        >>> torch.topk(sample.input, *sample.args, **sample.kwargs).values.shape
        torch.Size([2, 3])
        >>> same = SampleInput(x, args=(3,), kwargs={"dim": 1}, name="top three")
    """

    def __init__(
        self,
        input: Any,
        *call_args: Any,
        args: tuple[Any, ...] | None = None,
        kwargs: dict[str, Any] | None = None,
        output_process_fn_grad: Callable[[Any], Any] | None = None,
        broadcasts_input: bool | None = None,
        name: str | None = None,
        **call_kwargs: Any,
    ) -> None:
        spelled_out = (args, kwargs, output_process_fn_grad, broadcasts_input, name)
        if (call_args or call_kwargs) and any(value is not None for value in spelled_out):
            raise UsageError(
                "SampleInput was given the operator's arguments directly, and also args=, kwargs= "
                "or metadata. Write SampleInput(x, 3, dim=1).with_metadata(name=...), or "
                "SampleInput(x, args=(3,), kwargs={'dim': 1}, name=...)."
            )
        self.input = input
        self.args = call_args if args is None else args
        self.kwargs = call_kwargs if kwargs is None else kwargs
        if not (isinstance(self.args, tuple) and isinstance(self.kwargs, dict)):
            raise UsageError(
                f"SampleInput takes a tuple as args and a dict as kwargs, not "
                f"{type(self.args).__name__} and {type(self.kwargs).__name__}. "
                "A single argument is written args=(value,)."
            )
        self.output_process_fn_grad = output_process_fn_grad or _unchanged
        self.broadcasts_input = broadcasts_input or False
        self.name = name or ""

    def with_metadata(
        self,
        *,
        output_process_fn_grad: Callable[[Any], Any] | None = None,
        broadcasts_input: bool | None = None,
        name: str | None = None,
    ) -> Self:
        """Set the attributes that are given, and return this same sample.

        Args:
            output_process_fn_grad: Picks the part of the output whose gradient is checked.
            broadcasts_input: Whether the output is larger than ``input``.
            name: A label to show in failures.
        """
        self.output_process_fn_grad = output_process_fn_grad or self.output_process_fn_grad
        if broadcasts_input is not None:
            self.broadcasts_input = broadcasts_input
        if name is not None:
            self.name = name
        return self

    @property
    def picks_output(self) -> bool:
        """Whether an ``output_process_fn_grad`` was given."""
        return self.output_process_fn_grad is not _unchanged

    def transform(self, f: Callable[[Any], Any]) -> "SampleInput":
        """Return a new sample with a function applied to every tensor and dtype.

        Args:
            f: Takes a tensor or a dtype, and returns its replacement. It runs under ``no_grad``.
        """
        with torch.no_grad():
            input, args, kwargs = map_leaves(
                lambda leaf: f(leaf) if isinstance(leaf, torch.Tensor | torch.dtype) else leaf,
                (self.input, self.args, self.kwargs),
            )
        return SampleInput(input, args=args, kwargs=kwargs).with_metadata(
            output_process_fn_grad=self.output_process_fn_grad,
            broadcasts_input=self.broadcasts_input,
            name=f"{self.name}_transformed",
        )

    def numpy(self) -> "SampleInput":
        """Return a copy with NumPy arrays and dtypes. A dtype that NumPy lacks is widened."""
        return self.transform(to_numpy)

    def noncontiguous(self) -> "SampleInput":
        """Return a copy with the same values in non-contiguous tensors."""
        return self.transform(lambda x: noncontiguous_like(x) if torch.is_tensor(x) else x)

    def summary(self) -> str:
        """Describe the arguments in a line: ``x float32 (2, 11), strides (11, 1); 3; dim=1``."""
        parts = [f"x {_describe(self.input)}", *map(_describe, self.args)]
        parts += [f"{key}={_describe(value)}" for key, value in self.kwargs.items()]
        label = self.name.replace("_transformed", "")
        return "; ".join(parts) + (f" ({label})" if label else "")

    def __repr__(self) -> str:
        shown = ("input", "args", "kwargs", "broadcasts_input", "name")
        return f"SampleInput({', '.join(f'{key}={getattr(self, key)!r}' for key in shown)})"


@dataclasses.dataclass(eq=False)
class ErrorInput:
    """A sample that the operator must reject, and the error that it must raise.

    Args:
        sample_input: The invalid arguments.
        error_type: The class of the error, or a tuple of classes.
        error_regex: A pattern that must be found in the error's message.
    """

    sample_input: SampleInput
    _: dataclasses.KW_ONLY
    error_type: type[BaseException] | tuple[type[BaseException], ...] = RuntimeError
    error_regex: str

    def summary(self) -> str:
        """Describe the sample in a line."""
        return self.sample_input.summary()


def _describe(value: object) -> str:
    """Describe an argument without reading tensor data, which fails after a device fault."""
    if isinstance(value, torch.Tensor):
        return _describe_tensor(value)
    if isinstance(value, np.ndarray):
        return f"{value.dtype} array {value.shape}"
    if isinstance(value, dict):
        items = join_first(
            [f"{key!r}: {_describe(item)}" for key, item in value.items()], _ITEMS_SHOWN
        )
        return "{" + items + "}"
    if isinstance(value, list | tuple):
        items = join_first([_describe(item) for item in value], _ITEMS_SHOWN)
        if isinstance(value, list):
            return f"[{items}]"
        return f"({items},)" if len(value) == 1 else f"({items})"
    return " ".join(reprlib.repr(value).splitlines())


def _describe_tensor(tensor: torch.Tensor) -> str:
    dtype = dtype_name(tensor.dtype)
    if tensor.is_nested:
        return f"{dtype} nested, {tensor.size(0)} rows"
    text = f"{dtype} {tuple(tensor.shape)}"
    if tensor.layout is not torch.strided:
        return f"{text}, {str(tensor.layout).removeprefix('torch.')}"
    return f"{text}, strides {tensor.stride()}" if tensor.ndim else text
