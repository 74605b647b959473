"""A tensor subclass and a dispatch mode that log each operator, and the capturing of that log."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from devtest._compat import torch_subclasses
from devtest._compat.torch_ops import EagerDispatchMode
from devtest._compat.torch_subclasses import dtype_abbrs, not_compiled, tree_map

# The name and the records are those of torch's framework, since subclasses write to it themselves.
_LOGGER = logging.getLogger("LoggingTensor")


def _log_call(func: Any, args: Any, kwargs: Any, result: Any) -> None:
    _LOGGER.info(f"{func.__module__}.{func.__name__}", args, kwargs, result)


class LoggingTensor(torch.Tensor):
    """A tensor that wraps another, and reports each operator on it to ``capture_logs``.

    Args:
        elem: The tensor to wrap, which is kept as the attribute ``elem``.
        *args: Ignored, so that a subclass can take more arguments.
        **kwargs: With ``requires_grad=True``, autograd tracks the wrapper in place of ``elem``.
    """

    __slots__ = ("elem",)
    elem: torch.Tensor

    context: ClassVar[Callable[[], Any]] = contextlib.nullcontext
    """Makes the context manager in which each operator runs."""

    @staticmethod
    def __new__(cls: type[Self], elem: torch.Tensor, *args: Any, **kwargs: Any) -> Self:
        tracked = kwargs.get("requires_grad", False)
        size, stride = elem.size(), elem.stride()
        wrapper = torch_subclasses.make_wrapper(cls, elem, size, stride, requires_grad=tracked)
        wrapper.elem = elem.detach() if tracked else elem
        return wrapper

    def __repr__(self) -> str:  # type: ignore[override]
        return str(super().__repr__(tensor_contents=f"{self.elem}"))  # type: ignore[call-arg]

    @classmethod
    @not_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        inner = tree_map(lambda x: x.elem if isinstance(x, cls) else x, (args, kwargs))
        with cls.context():
            result = func(*inner[0], **inner[1])
            result = tree_map(lambda y: cls(y) if isinstance(y, torch.Tensor) else y, result)
        _log_call(func, args, kwargs, result)
        return result


class LoggingTensorReentrant(LoggingTensor):
    """A ``LoggingTensor`` whose inner operators pass through autograd and the like again.

    Args:
        elem: The tensor to wrap.
        *args: Ignored.
        **kwargs: As for ``LoggingTensor``.
    """

    @staticmethod
    def context() -> Any:
        """Return the context manager in which the wrapped operator runs."""
        return torch.overrides.enable_reentrant_dispatch()


class LoggingTensorMode(EagerDispatchMode):
    """In its ``with`` block, every operator is reported to ``capture_logs``."""

    @not_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        _log_call(func, args, kwargs, result)
        return result


def log_input(name: str, var: object) -> None:
    """Add a line that gives a tensor its number, such as ``$0: f32[2] = input('x')``.

    Args:
        name: The name to show.
        var: The tensor.
    """
    _LOGGER.info("input", (name,), {}, var)


class _OperatorLog(logging.Handler):
    """Turns each record into a line, in which the tensors of class ``numbered`` are $0, $1..."""

    def __init__(self, numbered: type[torch.Tensor], languages: tuple[bool, bool, bool]) -> None:
        super().__init__()
        self.lines: list[str] = []
        self.stacks: list[Any] = []
        self._numbered, self._languages = numbered, languages
        self._numbers, self._counter = WeakTensorKeyDictionary(), itertools.count()

    def emit(self, record: Any) -> None:
        args, kwargs, result = record.args
        shown = [str(tree_map(self._argument, each)) for each in args]
        shown += [f"{name}={tree_map(self._argument, each)}" for name, each in kwargs.items()]
        self.lines.append(f"{tree_map(self._result, result)} = {record.msg}({', '.join(shown)})")
        if any(self._languages):
            self.stacks.append(torch_subclasses.current_stack(*self._languages))

    def _argument(self, value: object) -> str:
        if not isinstance(value, self._numbered):
            return repr(value)
        if value not in self._numbers:
            self._numbers[value] = next(self._counter)
        return f"${self._numbers[value]}"

    def _result(self, value: object) -> str:
        if not isinstance(value, self._numbered):
            return repr(value)
        sizes = ", ".join(map(str, value.shape))
        return f"{self._argument(value)}: {dtype_abbrs[value.dtype]}[{sizes}]"


@contextlib.contextmanager
def capture_logs(
    is_mode: bool = False, python_tb: bool = False, script_tb: bool = False, cpp_tb: bool = False
) -> Iterator[Any]:
    """Yield a list that gets one line for each operator that is logged in a ``with`` block.

    If any stack is asked for, yield that list and a second one, with the frames of each call.

    Args:
        is_mode: Whether to number all tensors. Otherwise, plain ones are shown by their values.
        python_tb: Whether to record Python's stack.
        script_tb: Whether to record TorchScript's stack.
        cpp_tb: Whether to record the C++ stack.

    Example:
        >>> from devtest import LoggingTensor, capture_logs
        >>> x = LoggingTensor(torch.ones(2))
        >>> with capture_logs() as lines:
        ...     y = x * 3
        >>> lines
        ['$1: f32[2] = torch._ops.aten.mul.Tensor($0, 3)']
    """
    languages = (python_tb, script_tb, cpp_tb)
    log = _OperatorLog(torch.Tensor if is_mode else LoggingTensor, languages)
    level, propagate = _LOGGER.level, _LOGGER.propagate
    _LOGGER.setLevel(logging.INFO)
    _LOGGER.propagate = False  # No other handler can format these records.
    _LOGGER.addHandler(log)
    try:
        yield (log.lines, log.stacks) if any(languages) else log.lines
    finally:
        _LOGGER.removeHandler(log)
        _LOGGER.setLevel(level)
        _LOGGER.propagate = propagate


@contextlib.contextmanager
def capture_logs_with_logging_tensor_mode(
    python_tb: bool = False, script_tb: bool = False, cpp_tb: bool = False
) -> Iterator[Any]:
    """Like ``capture_logs``, for the operators on all tensors.

    Args:
        python_tb: Whether to record Python's stack.
        script_tb: Whether to record TorchScript's stack.
        cpp_tb: Whether to record the C++ stack.
    """
    with LoggingTensorMode(), capture_logs(True, python_tb, script_tb, cpp_tb) as captured:
        yield captured
