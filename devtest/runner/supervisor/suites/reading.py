"""Reading a file's registrations from its text, without importing it."""

import ast
import inspect
import sys
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from devtest._base.parsing import excerpt, means_no
from devtest.errors import UsageError, suggestion
from devtest.runner.supervisor.suites.registration import BACKENDS, register_cpu_ci

_BACKEND_OF = {f"register_{backend}_ci": backend for backend in BACKENDS}
_SIGNATURE = inspect.signature(register_cpu_ci)


class Registration(NamedTuple):
    backend: str
    est_time: float
    suite: str
    nightly: bool = False
    disabled: str | None = None


def registrations_of(file: str) -> list[Registration]:
    """Return what a file registers, or raise if that depends on anything but its text."""
    try:
        source = Path(file).read_bytes()
        if b"_ci" not in source and b"\0" not in source:  # UTF-16 hides the name behind NULs.
            return []
        with warnings.catch_warnings(action="ignore"):  # Its import will give them.
            tree = ast.parse(source, file)
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}.") from None
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        line = getattr(error, "lineno", None) or 1
        cause = "save it as UTF-8." if b"\0" in source else str(error) or "it is nested too deep."
        raise UsageError(f"{file}:{line}: its registrations cannot be read: {cause}") from None
    nodes = list(ast.walk(tree))
    backends = _BACKEND_OF | {
        node.asname: _BACKEND_OF[node.name]
        for node in nodes
        if isinstance(node, ast.alias) and node.asname and node.name in _BACKEND_OF
    }
    statements = {node.value for node in tree.body if isinstance(node, ast.Expr)}
    found = []
    for call in sorted((n for n in nodes if isinstance(n, ast.Call)), key=lambda n: n.lineno):
        name = getattr(call.func, "id", None) or getattr(call.func, "attr", "")
        try:
            if name in backends and call not in statements:
                raise UsageError("it must be a statement at the top level, under no condition")
            if name in backends:
                found.append(Registration(backends[name], **_arguments(call)))
            elif call in statements and name.startswith("register_") and name.endswith("_ci"):
                raise UsageError(f"there is no such back end.{suggestion(name, _BACKEND_OF)}")
        except UsageError as error:
            raise UsageError(f"{file}:{call.lineno}: {name}: {error}") from None
    return found


def _arguments(call: ast.Call) -> dict[str, Any]:
    keywords = {keyword.arg or "**": keyword.value for keyword in call.keywords}
    try:
        nodes = _SIGNATURE.bind(*call.args, **keywords).arguments
    except TypeError as error:
        raise UsageError(f"{error}. It takes est_time, suite, nightly and disabled.") from None
    values = {}
    for key, node in nodes.items():
        if not isinstance(node, ast.Constant):
            raise UsageError(
                f"{key} must be a constant, since the file is not imported to read it, "
                f"and not {_source_of(node)}."
            )
        is_valid, wanted = _RULES[key]
        if not is_valid(node.value):
            raise UsageError(f"{key} must be {wanted}, not {excerpt(node.value)}.")
        values[key] = node.value
    return values


def _source_of(node: ast.expr) -> str:
    try:
        return ast.unparse(node)[:80]
    except (RecursionError, ValueError):
        return "an expression"


def _is_seconds(value: Any) -> bool:
    return type(value) in (int, float) and value <= sys.float_info.max


def _is_reason(value: object) -> bool:
    return isinstance(value, str) and not means_no(value)


_RULES: dict[str, Any] = {
    "est_time": (_is_seconds, "seconds"),
    "suite": (lambda value: isinstance(value, str) and value.strip(), "a name"),
    "nightly": (lambda value: type(value) is bool, "True or False"),
    "disabled": (lambda value: value is None or _is_reason(value), "a reason, or None"),
}
