"""Snapshot tests: text is compared with a literal or a file that ``EXPECTTEST_ACCEPT=1`` updates.

The assertions come first, then accepting new output, then rewriting a literal in a Python file.
Accepting is not left to expecttest, because it must be safe with several workers. They take turns,
and share what they have written. If one literal or file gets two different outputs in a run, it is
restored and the test is an error.
"""

import ast
import difflib
import functools
import hashlib
import inspect
import io
import itertools
import marshal
import re
import sys
import tokenize
from collections.abc import Callable, Mapping
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, TypeGuard

import expecttest

from devtest._base import settings
from devtest._base.fileio import WriteError, remove_bytecode, write_atomically
from devtest._compat.unittest_api import method_name
from devtest.core.accounting.source import Definition, identity_of
from devtest.errors import UsageError
from devtest.expectations.table import ExpectationTable

ACCEPT_KEY = "EXPECTTEST_ACCEPT"

_Exceptions = type[BaseException] | tuple[type[BaseException], ...]

_HOW_TO_ACCEPT = f"To accept the new output, run the test again with {ACCEPT_KEY}=1."
_ANSI_ESCAPE = r"\x1b(\[[\x30-\x3f]*[\x20-\x2f]*[\x40-\x7e]|[\x40-\x5a\x5c-\x5f])"
_CPP_STACK = "\nException raised from"
_MAX_STEM_BYTES = 248  # File systems allow a name 255 bytes.
_EDIT_ERRORS = (UsageError, OSError, SyntaxError, UnicodeError)


class SnapshotAssertions(expecttest.TestCase):
    """The assertions of ``TestCase`` whose expected text ``EXPECTTEST_ACCEPT=1`` writes."""

    def assertExpectedInline(
        self,
        actual: object,
        expect: str,
        skip: int = 0,
        ignore_comments: bool = False,
        ignore_empty_lines: bool = False,
    ) -> None:
        """Assert that ``str(actual)`` equals a literal, which ``EXPECTTEST_ACCEPT=1`` rewrites.

        Args:
            actual: The output. Terminal colours and a C++ stack trace are removed from it.
            expect: The expected text, as a string literal.
            skip: For a helper that passes on its caller's literal, the number of calls between
                that literal and this method.
            ignore_comments: Whether to ignore lines that start with ``#``.
            ignore_empty_lines: Whether to ignore blank lines.
        """
        if not isinstance(expect, str):
            raise TypeError(f"The expectation must be a string, not {type(expect).__name__}.")
        text = _without_escapes(str(actual)).rsplit(_CPP_STACK, 1)[0]
        if substitutions := getattr(self, "_expect_filters", None):
            text = expecttest.replace_many(substitutions, text)
        text = _lines_to_compare(text, ignore_comments, ignore_empty_lines)
        expected = _lines_to_compare(expect, ignore_comments, ignore_empty_lines)
        if settings.flag(ACCEPT_KEY):
            _accept_inline(sys._getframe(skip), expect, text, matches=text == expected)
        elif text != expected:
            self.fail(_describe_diff(expected, text, "expected"))

    def assertExpectedRaisesInline(
        self,
        exc_type: _Exceptions,
        callable: Callable[..., object],
        expect: str,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Assert that a call raises, and compare the message as ``assertExpectedInline`` does.

        Args:
            exc_type: The exception's class, or a tuple of classes.
            callable: The function to call.
            expect: The expected message, as a string literal.
            *args: The function's positional arguments.
            **kwargs: Its keyword arguments.
        """
        message = _message_of(exc_type, lambda: callable(*args, **kwargs))
        self.assertExpectedInline(message, expect, skip=1)

    def assertExpected(self, s: str, subname: str | None = None) -> None:
        """Assert that a string equals a file's text, which ``EXPECTTEST_ACCEPT=1`` rewrites.

        The file is ``expect/<Class.test>[-subname].expect``, in the folder of the test's file.

        Args:
            s: The output.
            subname: Tells apart the files of several calls in one test.
        """
        if not isinstance(s, str):
            raise TypeError(f"assertExpected is strings only; it was given {type(s).__name__}.")
        path = _expect_file(type(self), method_name(self), subname)
        mismatch = _compare_with_file(s, path)
        if settings.flag(ACCEPT_KEY):
            _accept_file(path, s, matches=mismatch is None)
        elif mismatch:
            self.fail(mismatch)

    def assertExpectedRaises(
        self,
        exc_type: _Exceptions,
        callable: Callable[..., object],
        *args: Any,
        subname: str | None = None,
        **kwargs: Any,
    ) -> None:
        """Assert that a call raises, and compare the message as ``assertExpected`` does.

        Args:
            exc_type: The exception's class, or a tuple of classes.
            callable: The function to call.
            *args: The function's positional arguments.
            subname: As in ``assertExpected``.
            **kwargs: The function's keyword arguments.
        """
        self.assertExpected(_message_of(exc_type, lambda: callable(*args, **kwargs)), subname)

    def assertExpectedStripMangled(self, s: str, subname: str | None = None) -> None:
        """Like ``assertExpected``, but first remove TorchScript's ``__torch__...`` type names.

        Args:
            s: The output.
            subname: As in ``assertExpected``.
        """
        self.assertExpected(re.sub("__torch__[^ ]+", "", s), subname)


def _message_of(exc_type: _Exceptions, call: Callable[[], object]) -> str:
    try:
        call()
    except exc_type as error:
        return str(error)
    raise AssertionError(f"Did not raise when expected to: {exc_type}")


def _without_escapes(text: str) -> str:
    # Removing one sequence can join the halves of another.
    while (shorter := re.sub(_ANSI_ESCAPE, "", text)) != text:
        text = shorter
    return text


def _lines_to_compare(text: str, ignore_comments: bool, ignore_empty_lines: bool) -> str:
    return "\n".join(
        line
        for line in _without_escapes(text).split("\n")
        if not (ignore_comments and line.lstrip().startswith("#"))
        and not (ignore_empty_lines and not line.strip())
    )


def _describe_diff(expected: str, actual: str, origin: str) -> str:
    lines = difflib.unified_diff(
        expected.split("\n"), actual.split("\n"), origin, "actual", lineterm=""
    )
    diff = "\n".join(line[0] + _visible(line[1:]) for line in lines)
    return f"The text is not as expected.\n{diff}\n{_HOW_TO_ACCEPT}"


def _visible(line: str) -> str:
    return line if line.isprintable() and not line.endswith(" ") else repr(line)


def _expect_file(cls: type, test_name: str, subname: str | None) -> Path:
    name = f"{cls.__qualname__}.{test_name}" + (f"-{subname}" if subname else "")
    test_file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    if test_file is None:
        raise UsageError(
            f"{name} is not defined in a file, so it has no expect folder. "
            "Use assertExpectedInline, or move the test to a file."
        )
    stem = re.sub(r'[\x00-\x1f/\\:*?"<>|%]', lambda unsafe: f"%{ord(unsafe[0]):02X}", name)
    if len(encoded := stem.encode()) > _MAX_STEM_BYTES:
        digest = hashlib.sha256(encoded).hexdigest()[:16]
        stem = f"{encoded[:200].decode(errors='ignore')}-{digest}"
    return Path(test_file).resolve().parent / "expect" / f"{stem}.expect"


def _compare_with_file(actual: str, path: Path) -> str | None:
    """Describe the mismatch, or return None if the file holds ``actual``, with any line endings."""
    try:
        saved = path.read_bytes().decode("utf-8-sig", "surrogatepass")
    except FileNotFoundError:
        return f"No expect file exists at {path}. The output was:\n{actual}\n{_HOW_TO_ACCEPT}"
    except UnicodeDecodeError as error:
        return f"{path} is not UTF-8 ({error}). Save it as UTF-8.\n{_HOW_TO_ACCEPT}"
    expected = expecttest.normalize_nl(saved)
    return None if actual in (saved, expected) else _describe_diff(expected, actual, str(path))


class _SharedState:
    """A key-value store for one run: in the workers' shared folder, or else in memory."""

    def __init__(self) -> None:
        self._values: dict[tuple[object, ...], Any] = {}

    def get(self, key: tuple[object, ...], default: Any) -> Any:
        if file := self._file(key):
            return marshal.loads(file.read_bytes()) if file.exists() else default
        return self._values.get(key, default)

    def set(self, key: tuple[object, ...], value: Any) -> None:
        if file := self._file(key):
            write_atomically(file, marshal.dumps(value))
        else:
            self._values[key] = value

    def _file(self, key: tuple[object, ...]) -> Path | None:
        digest = hashlib.sha256(ascii(key).encode()).hexdigest()
        folder = ExpectationTable.shared_folder
        return folder and folder / f"{digest}.accepted"


_state = _SharedState()


def _accept_inline(callee: FrameType, expect: str, actual: str, *, matches: bool) -> None:
    """Write ``actual`` into the literal that passed ``expect`` to the frame ``callee``."""
    caller = callee.f_back
    assert caller is not None
    site = _CallSite.of(caller)
    path, where = Path(site.path).resolve(), f"{site.path}:{caller.f_lineno}"
    try:
        try:
            number = _as_imported(path).find_literal(site, callee, expect)
        except _EDIT_ERRORS:
            if matches:  # Nothing needs to be written, so any expression will do.
                return
            raise
        if _has_conflicting_outputs((path, number), actual):
            _edit_literal(path, number, None)
            raise UsageError(
                "the call was reached with different outputs. "
                "Give each its own call, or use assertExpected, which has a file per test."
            )
        if matches:
            return
        _edit_literal(path, number, actual)
    except _EDIT_ERRORS as error:
        raise UsageError(f"Cannot accept the output at {where}: {_reason(error)}") from None
    print(f"Accepted new output at {where}", file=sys.stderr)


def _accept_file(path: Path, actual: str, *, matches: bool) -> None:
    """Write ``actual`` to an expect file."""
    try:
        if _has_conflicting_outputs((path,), actual):
            _restore_file(path)
            raise UsageError("it was given different outputs. Pass each call its own `subname`.")
        if matches:
            return
        _state.set(("replaced", path), path.read_bytes() if path.exists() else None)
        path.parent.mkdir(exist_ok=True)
        # The reader drops one byte order mark, so a text that starts with one needs another.
        encoding = "utf-8-sig" if actual.startswith("\ufeff") else "utf-8"
        write_atomically(path, actual.encode(encoding, "surrogatepass"))
    except (UsageError, OSError) as error:
        raise UsageError(f"Cannot accept the output for {path}: {_reason(error)}") from None
    print(f"Accepted new output in {path}", file=sys.stderr)


def _reason(error: Exception) -> str:
    return error.reason if isinstance(error, WriteError) else str(error)


def _has_conflicting_outputs(target: tuple[object, ...], output: str) -> bool:
    key = ("outputs", *target)
    outputs = _state.get(key, set())
    if output not in outputs and len(outputs) < 2:
        outputs.add(output)
        _state.set(key, outputs)
    return len(outputs) > 1


def _restore_file(path: Path) -> None:
    original = _state.get(("replaced", path), False)
    if original is None:
        path.unlink(missing_ok=True)
    elif original is not False:
        write_atomically(path, original)


@functools.cache
def _parsed(data: bytes) -> "_LiteralEditor":
    return _LiteralEditor(data)


@functools.cache
def _as_imported(path: Path) -> "_LiteralEditor":
    """Return the file as it was before this process edited it, since frames refer to that text."""
    return _parsed(path.read_bytes())


def _edit_literal(path: Path, number: int, text: str | None) -> None:
    """Give a literal a new text. With None, restore it to how it was written before the run."""
    key, imported = ("edits", path), _as_imported(path).data
    original, on_disk, edits = _state.get(key, (imported, imported, {}))
    if edits.get(number) == text:
        return
    edits = {at: new for at, new in {**edits, number: text}.items() if new is not None}
    data = _parsed(original).rewritten(edits)
    if path.read_bytes() != on_disk:
        raise UsageError("something else changed the file. Run again in one process.")
    write_atomically(path, data)
    remove_bytecode(path)
    _state.set(key, (original, data, edits))


class _CallSite(NamedTuple):
    """A call in progress. The position of its closing parenthesis identifies it in the file."""

    path: str
    function: str
    first_line: int
    end: tuple[int | None, int | None]

    @classmethod
    def of(cls, frame: FrameType) -> "_CallSite":
        code = frame.f_code
        span = inspect.getframeinfo(frame, context=0).positions
        end = (span.end_lineno, span.end_col_offset) if span else (None, None)
        return cls(code.co_filename, code.co_name, code.co_firstlineno, end)


class _LiteralEditor:
    """Finds and replaces string literals in a Python file.

    A literal is identified by its index among the file's constants, which edits do not change.
    The message of a ``UsageError`` from here is shown after "Cannot accept the output".
    """

    def __init__(self, data: bytes) -> None:
        self.data = data
        self._encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
        text = data.decode(self._encoding)
        self._tree = ast.parse(text)
        self._constants = _constants(self._tree)
        self._numbers = {node: number for number, node in enumerate(self._constants)}
        self._definitions = _definitions(self._tree)
        # The parser counts columns in UTF-8 bytes, whatever the file's encoding.
        self._utf8 = text.encode()
        self._lines = self._utf8.splitlines(keepends=True)
        self._line_starts = [0, *itertools.accumulate(map(len, self._lines))]
        if self.rewritten({}) != data:
            raise UsageError(f"{self._encoding} would change other text. Save the file as UTF-8.")

    def find_literal(self, site: _CallSite, callee: FrameType, value: str) -> int:
        """Find the literal through which the call at ``site`` passed ``value`` to ``callee``."""
        arguments = [
            (name, node)
            for name, node in _bind(self._call(site), callee)
            if _is_literal(node, value) or callee.f_locals.get(name) is value
        ]
        arguments = [pair for pair in arguments if pair[0].startswith("expect")] or arguments
        if len(arguments) > 1:
            raise UsageError(
                "several arguments hold the expected text. "
                "Give the expectation a text of its own, or name its parameter `expect`."
            )
        for _, node in arguments:
            if _is_literal(node, value):
                return self._numbers[node]
        raise UsageError(
            "the expectation is not a plain string literal. Write one in the call; "
            "a helper that passes its caller's literal on unchanged must pass skip=1."
        )

    def _call(self, site: _CallSite) -> ast.Call:
        definitions = self._definitions.get((site.function, site.first_line), [])
        scopes = [self._tree] if site.function.startswith("<") else definitions
        for node in itertools.chain.from_iterable(map(ast.walk, scopes)):
            if isinstance(node, ast.Call) and (node.end_lineno, node.end_col_offset) == site.end:
                return node
        raise UsageError(
            "the call is not where it was when the file was imported. "
            "Run again in one process, and without -X no_debug_ranges."
        )

    def rewritten(self, edits: Mapping[int, str]) -> bytes:
        """Return the file's bytes with the literal at each index replaced by a new text."""
        texts = {self._constants[number]: text for number, text in edits.items()}
        pieces, position = [], 0
        for node in sorted(texts, key=self._span):
            start, stop = self._span(node)
            literal = _format_literal(texts[node], like=self._utf8[start:stop].decode())
            newline = b"\r\n" if self._lines[node.lineno - 1].endswith(b"\r\n") else b"\n"
            pieces += [self._utf8[position:start], literal.encode().replace(b"\n", newline)]
            position = stop
        text = b"".join([*pieces, self._utf8[position:]]).decode()
        data = text.encode(self._encoding, "backslashreplace")
        if texts and not self._differs_only_by(texts, data):
            raise UsageError("no literal can hold the text there. Give the call its own line.")
        return data

    def _span(self, node: ast.Constant) -> tuple[int, int]:
        assert node.end_lineno is not None and node.end_col_offset is not None
        starts = self._line_starts
        return (
            starts[node.lineno - 1] + node.col_offset,
            starts[node.end_lineno - 1] + node.end_col_offset,
        )

    def _differs_only_by(self, texts: Mapping[ast.Constant, str], data: bytes) -> bool:
        try:
            tree = ast.parse(data)
        except SyntaxError:
            return False
        wanted = [texts.get(node, node.value) for node in self._constants]
        return [node.value for node in _constants(tree)] == wanted


def _constants(tree: ast.AST) -> list[ast.Constant]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Constant)]


def _definitions(tree: ast.AST) -> dict[tuple[str, int], list[ast.AST]]:
    """Index the functions and classes by their name and first line, as code objects give them."""
    found: dict[tuple[str, int], list[ast.AST]] = {}
    for node in ast.walk(tree):
        if isinstance(node, Definition):
            found.setdefault(identity_of(node), []).append(node)
    return found


def _is_literal(node: ast.expr, value: str) -> TypeGuard[ast.Constant]:
    return isinstance(node, ast.Constant) and node.value == value


def _bind(call: ast.Call, callee: FrameType) -> list[tuple[str, ast.expr]]:
    """Pair each argument with the name of its parameter, or with ``""`` if that is unknown."""
    names = callee.f_code.co_varnames[: callee.f_code.co_argcount]
    first = getattr(call.args[0], "id", None) if call.args else None
    if names and names[0] in ("self", "cls") and names[0] != first:
        names = names[1:]
    if any(isinstance(node, ast.Starred) for node in call.args):
        names = ()
    positional = zip(itertools.chain(names, itertools.repeat("")), call.args, strict=False)
    return [*positional, *((keyword.arg or "", keyword.value) for keyword in call.keywords)]


def _format_literal(text: str, like: str) -> str:
    """Write ``text`` in triple quotes, of the same kind as ``like`` and raw if that can be kept."""
    quote = like.lstrip("rRuU")[0]
    fence = quote * 3
    plain = text.isascii() and text.replace("\n", "").isprintable()
    if like[0] in "rR" and plain and fence not in text and not text.endswith((quote, "\\")):
        return f"{like[0]}{fence}{text}{fence}"
    body = "".join(map(_escape, text))
    body = re.sub(rf"{quote}(?={quote}{quote}|\Z)", rf"\\{quote}", body)
    # Editors and formatters strip a space that ends a line.
    body = body.replace(" \n", "\\x20\n")
    return fence + ("\\\n" if "\n" in text else "") + body + fence


def _escape(character: str) -> str:
    if character == "\n" or (character.isprintable() and character != "\\"):
        return character
    return character.encode("unicode_escape").decode()
