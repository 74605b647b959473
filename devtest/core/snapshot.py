"""Snapshot tests: text is compared with a literal or a file that ``EXPECTTEST_ACCEPT=1`` updates.

The assertions come first, then accepting new output, then rewriting a literal in a Python file.
Accepting is not left to expecttest, because it must be safe with several workers. They accept one
at a time, and share what they have written. If one literal or file gets two different outputs in a
run, it is restored and the test is an error.
"""

import ast
import contextlib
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
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any, TypeGuard

import expecttest

from devtest._base import settings
from devtest._base.fileio import WriteError, remove_bytecode, write_atomically
from devtest._base.introspection import definitions_in
from devtest._compat.unittest_api import method_name
from devtest.errors import UsageError

ACCEPT_KEY = "EXPECTTEST_ACCEPT"


_HOW_TO_ACCEPT = f"To accept the new output, run the test again with {ACCEPT_KEY}=1."
_ANSI_ESCAPE = r"\x1b(\[[\x30-\x3f]*[\x20-\x2f]*[\x40-\x7e]|[\x40-\x5a\x5c-\x5f])"
_CPP_STACK = "\nException raised from"
_MAX_STEM_BYTES = 248  # File systems allow a name 255 bytes.
_EDIT_ERRORS = (UsageError, OSError, SyntaxError, UnicodeError)

_stored: dict[object, Any] = {}
"""What accepting has done in this process. Workers use files in their shared folder instead."""


class SnapshotAssertions(expecttest.TestCase):
    """The assertions of ``TestCase`` whose expected text ``EXPECTTEST_ACCEPT=1`` writes.

    ``assertExpectedRaisesInline(exc_type, callable, expect, *args, **kwargs)`` is expecttest's own.
    It asserts that a call raises, and passes the message to ``assertExpectedInline``.
    """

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
        if settings.env_flag(ACCEPT_KEY):
            _accept_inline(sys._getframe(skip), expect, text, matches=text == expected)
        elif text != expected:
            self.fail(_describe_diff(expected, text, "expected"))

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
        if settings.env_flag(ACCEPT_KEY):
            _accept_file(path, s, matches=mismatch is None)
        elif mismatch:
            self.fail(mismatch)

    def assertExpectedRaises(
        self,
        exc_type: type[BaseException] | tuple[type[BaseException], ...],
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
        with self.assertRaises(exc_type, msg="Did not raise when expected to") as raised:
            callable(*args, **kwargs)
        self.assertExpected(str(raised.exception), subname)

    def assertExpectedStripMangled(self, s: str, subname: str | None = None) -> None:
        """Like ``assertExpected``, but first remove TorchScript's ``__torch__...`` type names.

        Args:
            s: The output.
            subname: As in ``assertExpected``.
        """
        self.assertExpected(re.sub("__torch__[^ ]+", "", s), subname)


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
    texts = expected.split("\n"), actual.split("\n")
    lines = difflib.unified_diff(*texts, origin, "actual", lineterm="")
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


# Accepting new output


def _load(key: object, default: Any) -> Any:
    """Return what ``_store`` has kept under ``key`` in this run, in any of the workers."""
    if file := _shared_file(key):
        return marshal.loads(file.read_bytes()) if file.exists() else default
    return _stored.get(key, default)


def _store(key: object, value: Any) -> None:
    _stored[key] = value
    if file := _shared_file(key):
        write_atomically(file, marshal.dumps(value))


def _shared_file(key: object) -> Path | None:
    folder, digest = settings.run_config().shared_folder, hashlib.sha256(ascii(key).encode())
    return Path(folder, f"{digest.hexdigest()}.accepted") if folder else None


def _accept_inline(callee: FrameType, expect: str, actual: str, *, matches: bool) -> None:
    """Write ``actual`` into the literal that passed ``expect`` to the frame ``callee``."""
    caller: Any = callee.f_back
    path = Path(caller.f_code.co_filename).resolve()
    where = f"at {caller.f_code.co_filename}:{caller.f_lineno}"
    with _explaining_errors(where):
        try:
            number = _as_imported(path).find_literal(caller, callee, expect)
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
        if not matches:
            _edit_literal(path, number, actual)
            print(f"Accepted new output {where}", file=sys.stderr)


def _accept_file(path: Path, actual: str, *, matches: bool) -> None:
    """Write ``actual`` to an expect file."""
    with _explaining_errors(f"for {path}"):
        if _has_conflicting_outputs(path, actual):
            _restore_file(path)
            raise UsageError("it was given different outputs. Pass each call its own `subname`.")
        if not matches:
            _store(("replaced", path), path.read_bytes() if path.exists() else None)
            path.parent.mkdir(exist_ok=True)
            # The reader drops one byte order mark, so a text that starts with one needs another.
            encoding = "utf-8-sig" if actual.startswith("\ufeff") else "utf-8"
            write_atomically(path, actual.encode(encoding, "surrogatepass"))
            print(f"Accepted new output in {path}", file=sys.stderr)


@contextlib.contextmanager
def _explaining_errors(where: str) -> Iterator[None]:
    try:
        yield
    except _EDIT_ERRORS as error:
        reason = error.reason if isinstance(error, WriteError) else error
        raise UsageError(f"Cannot accept the output {where}: {reason}") from None


def _has_conflicting_outputs(target: object, output: str) -> bool:
    """Record an output for a literal or a file, and say whether it has also had another."""
    outputs = _load(("outputs", target), set())
    if output not in outputs and len(outputs) < 2:
        outputs.add(output)
        _store(("outputs", target), outputs)
    return len(outputs) > 1


def _restore_file(path: Path) -> None:
    original = _load(("replaced", path), False)
    if original is None:
        path.unlink(missing_ok=True)
    elif original is not False:
        write_atomically(path, original)


@functools.cache
def _as_imported(path: Path) -> "_LiteralEditor":
    """Return the file as it was before this process edited it, since frames refer to that text."""
    return _parsed(path.read_bytes())


def _edit_literal(path: Path, number: int, text: str | None) -> None:
    """Give a literal a new text. With None, restore it to how it was written before the run."""
    key, imported = ("edits", path), _as_imported(path).data
    original, on_disk, edits = _load(key, (imported, imported, {}))
    if edits.get(number) == text:
        return
    edits = {at: new for at, new in {**edits, number: text}.items() if new is not None}
    data = _parsed(original).rewritten(edits)
    if path.read_bytes() != on_disk:
        raise UsageError("something else changed the file. Run again in one process.")
    write_atomically(path, data)
    remove_bytecode(path)
    _store(key, (original, data, edits))


# Rewriting a literal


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
        self._definitions = definitions_in(self._tree)
        # The parser counts columns in UTF-8 bytes, whatever the file's encoding.
        self._utf8 = text.encode()
        self._lines = self._utf8.splitlines(keepends=True)
        self._line_starts = [0, *itertools.accumulate(map(len, self._lines))]
        if self.rewritten({}) != data:
            raise UsageError(f"{self._encoding} would change other text. Save the file as UTF-8.")

    def find_literal(self, caller: FrameType, callee: FrameType, value: str) -> int:
        """Find the literal through which ``caller`` passed ``value`` to ``callee``."""
        arguments = [
            (name, node)
            for name, node in _bind(self._call_in(caller), callee)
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
                return self._constants.index(node)
        raise UsageError(
            "the expectation is not a plain string literal. Write one in the call; "
            "a helper that passes its caller's literal on unchanged must pass skip=1."
        )

    def _call_in(self, frame: FrameType) -> ast.Call:
        """Find the call that a frame is making, by the position of its closing parenthesis."""
        code, span = frame.f_code, inspect.getframeinfo(frame, context=0).positions
        definition = self._definitions.get((code.co_name, code.co_firstlineno))
        scope = self._tree if code.co_name.startswith("<") else definition
        if scope and span:
            for call in (node for node in ast.walk(scope) if isinstance(node, ast.Call)):
                if (call.end_lineno, call.end_col_offset) == (span.end_lineno, span.end_col_offset):
                    return call
        raise UsageError(
            "the call is not where it was when the file was imported. "
            "Run again in one process, and without -X no_debug_ranges."
        )

    def rewritten(self, edits: Mapping[int, str]) -> bytes:
        """Return the file's bytes with the literal at each index replaced by a new text."""
        texts = {self._constants[number]: text for number, text in edits.items()}
        source = bytearray(self._utf8)
        for node in sorted(texts, key=self._span, reverse=True):  # Earlier offsets stay valid.
            start, stop = self._span(node)
            literal = _format_literal(texts[node], like=source[start:stop].decode())
            newline = b"\r\n" if self._lines[node.lineno - 1].endswith(b"\r\n") else b"\n"
            source[start:stop] = literal.encode().replace(b"\n", newline)
        data = source.decode().encode(self._encoding, "backslashreplace")
        if texts and not self._differs_only_by(texts, data):
            raise UsageError("no literal can hold the text there. Give the call its own line.")
        return data

    def _span(self, node: Any) -> tuple[int, int]:
        start = self._line_starts[node.lineno - 1] + node.col_offset
        return start, self._line_starts[node.end_lineno - 1] + node.end_col_offset

    def _differs_only_by(self, texts: Mapping[ast.Constant, str], data: bytes) -> bool:
        try:
            tree = ast.parse(data)
        except SyntaxError:
            return False
        wanted = [texts.get(node, node.value) for node in self._constants]
        return [node.value for node in _constants(tree)] == wanted


_parsed = functools.cache(_LiteralEditor)


def _constants(tree: ast.AST) -> list[ast.Constant]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Constant)]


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
