"""Reading a file's registrations from its text, without importing it."""

import ast
import inspect
import math
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from devtest.errors import UsageError, suggestion
from devtest.suites.registration import BACKENDS, register_cpu_ci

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
        if b"_ci" not in source:
            return []
        with warnings.catch_warnings(action="ignore"):  # Its import will give them.
            tree = ast.parse(source, file)
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}.") from None
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        line = getattr(error, "lineno", None) or 1
        raise UsageError(f"{file}:{line}: its registrations cannot be read: {error}") from None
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
                f"and not {ast.unparse(node)[:80]}."
            )
        is_valid, wanted = _RULES[key]
        if not is_valid(node.value):
            raise UsageError(f"{key} must be {wanted}, not {node.value!r}.")
        values[key] = node.value
    return values


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


_RULES: dict[str, Any] = {
    "est_time": (lambda value: type(value) in (int, float) and value < math.inf, "seconds"),
    "suite": (_is_text, "a name"),
    "nightly": (lambda value: type(value) is bool, "True or False"),
    "disabled": (lambda value: value is None or _is_text(value), "a reason, or None"),
}
