"""Suites: named groups of test files, for ``--suite``.

A file joins a suite with a call such as ``register_cpu_ci(est_time=10, suite="quick")``. The calls
are read from the file's source, so that a suite is chosen without importing any file or torch.
"""

import ast
import contextlib
import inspect
import re
import sys
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from devtest._base.parsing import excerpt, means_no
from devtest.errors import UsageError, suggestion

BACKENDS = ("cpu", "cuda", "amd", "npu", "xpu", "mps", "hpu")
"""Each has a ``register_<backend>_ci``."""


class Registrar(Protocol):
    def __call__(
        self, est_time: float, suite: str, nightly: bool = False, disabled: str | None = None
    ) -> None: ...


def _registrar(backend: str) -> Registrar:
    def register(
        est_time: float, suite: str, nightly: bool = False, disabled: str | None = None
    ) -> None:
        """Declare that this file belongs to a suite, on the back end in the function's name.

        ``devtest run --suite NAME`` reads the call from the source, so it must be a top-level
        statement with constant arguments. When it is executed, it does nothing.

        Args:
            est_time: About how many seconds the file takes.
            suite: The suite's name.
            nightly: Whether the file runs only with ``--nightly``.
            disabled: If given, the file is reported as skipped, with this reason.
        """

    register.__name__ = register.__qualname__ = f"register_{backend}_ci"
    return register


register_cpu_ci = _registrar("cpu")
register_cuda_ci = _registrar("cuda")
register_amd_ci = _registrar("amd")
register_npu_ci = _registrar("npu")
register_xpu_ci = _registrar("xpu")
register_mps_ci = _registrar("mps")
register_hpu_ci = _registrar("hpu")


_BACKEND_OF = {f"register_{backend}_ci": backend for backend in BACKENDS}
_DEVICE_OF = {"amd": "cuda"}
_SIGNATURE = inspect.signature(register_cpu_ci)


class Registration(NamedTuple):
    backend: str
    est_time: float
    suite: str
    nightly: bool = False
    disabled: str | None = None


def registrations_of(file: str) -> list[Registration]:
    """Read a file's registrations. One that could only be known by running the file is an error."""
    try:
        source = Path(file).read_bytes()
        if b"_ci" not in source and b"\0" not in source:  # UTF-16 hides the name behind NULs.
            return []
        with warnings.catch_warnings(action="ignore"):  # Importing the file will show them.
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
        is_valid, wanted = _VALIDATORS[key]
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


_VALIDATORS: dict[str, Any] = {
    "est_time": (_is_seconds, "seconds"),
    "suite": (lambda value: isinstance(value, str) and value.strip(), "a name"),
    "nightly": (lambda value: type(value) is bool, "True or False"),
    "disabled": (lambda value: value is None or _is_reason(value), "a reason, or None"),
}


def members(
    files: Sequence[str], suite: str, nightly: bool, devices: Collection[str]
) -> dict[str, Registration]:
    """Return the files of a suite, each with its registration for that suite.

    If any registration is for the back end of one of ``devices``, only such registrations count.
    """
    registered = {file: registrations_of(file) for file in files}
    if unregistered := [file for file in files if not registered[file]]:
        first, *rest = unregistered
        others = f", nor do {len(rest)} more, such as {rest[-1]}" if rest else ""
        raise UsageError(
            f"{first} belongs to no suite{others}, so CI would never run it. Add a line such as "
            f"register_cpu_ci(est_time=10, suite={suite!r})."
        )
    pairs = [(file, each) for file in files for each in registered[file]]
    known = sorted({each.suite for _, each in pairs})
    if suite not in known:
        hint = suggestion(suite, known) or f" The suites here are: {', '.join(known) or 'none'}."
        raise UsageError(f"No file is registered for the suite {suite!r}.{hint}")
    for file, each in pairs:
        if each.suite != suite and _normalized(each.suite) == _normalized(suite):
            raise UsageError(
                f"{file} is registered for the suite {each.suite!r}, so it would not run with "
                f"{suite!r}. Spell the name in one way."
            )
    pairs = [(file, each) for file, each in pairs if each.suite == suite]
    on_device = [(f, e) for f, e in pairs if _DEVICE_OF.get(e.backend, e.backend) in devices]
    chosen: dict[str, Registration] = {}
    for file, each in on_device or pairs:
        if (nightly or not each.nightly) and (file not in chosen or chosen[file].disabled):
            chosen[file] = each
    return chosen


def _normalized(suite: str) -> list[str]:
    """Ignore only letter case and separators, since `1-gpu` and `2-gpu` are different suites."""
    return re.split(r"[-_\s]+", suite.strip().casefold())


def estimated_seconds(file: str) -> float | None:
    """Return a file's longest ``est_time``. A bad registration gives None, not an error."""
    with contextlib.suppress(UsageError):
        return max((each.est_time for each in registrations_of(file)), default=None)
    return None
