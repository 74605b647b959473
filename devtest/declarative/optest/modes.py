"""The ways in which an operator is run: eagerly, and as a captured graph."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

from devtest.core.marks import Function
from devtest.errors import UsageError, UsageWarning, suggestion
from devtest.opcheck.checks.consistency import CompileProbe, call_exported

__unittest = __tracebackhide__ = True

Mode = Callable[..., Any]
"""Takes a function and its arguments, and returns the result."""


def eager(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _compiled_by(backend: str) -> Mode:
    def compiled(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        compiler = CompileProbe(backend)
        result = compiler.call(function, *args, **kwargs)
        if not compiler.has_run_a_graph:
            message = "No compiled graph ran: the compiler is off, or had nothing to compile."
            warnings.warn(message, UsageWarning, stacklevel=1)
        return result

    return compiled


_MODES: dict[str, Mode] = {
    "eager": eager,
    "compile": _compiled_by("aot_eager"),
    "export": call_exported,
    "inductor": _compiled_by("inductor"),
}


def modes_named(names: str | Iterable[str]) -> dict[str, Mode]:
    listed = [names] if isinstance(names, str) else list(names)
    for name in listed or [""]:
        if name not in _MODES:
            raise UsageError(
                f"`modes` is {names!r}. Choose one or more of {', '.join(_MODES)}."
                + suggestion(str(name), _MODES)
            )
    return {name: _MODES[name] for name in listed}
