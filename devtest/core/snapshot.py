"""Expect tests: text is compared with a literal or a file that ``EXPECTTEST_ACCEPT=1`` updates."""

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
from typing import Any, NamedTuple

import expecttest

from devtest._base import settings
from devtest._base.fileio import WriteError, remove_bytecode, write_atomically
from devtest.errors import UsageError
from devtest.expectations.table import ExpectationTable

ACCEPT_KEY = "EXPECTTEST_ACCEPT"

_Exceptions = type[BaseException] | tuple[type[BaseException], ...]

_HOW_TO_ACCEPT = f"To accept the new output, run the test again with {ACCEPT_KEY}=1."
_ANSI_ESCAPE = r"\x1b(\[[\x30-\x3f]*[\x20-\x2f]*[\x40-\x7e]|[\x40-\x5a\x5c-\x5f])"
_CPP_STACK = "\nException raised from"
_LONGEST_STEM = 248  # File systems allow a name 255 bytes.


class ExpectAssertions(expecttest.TestCase):
    """Assertions on text, whose expectations ``EXPECTTEST_ACCEPT=1`` writes for you."""

    def assertExpectedInline(
        self,
        actual: object,
        expect: str,
        skip: int = 0,
        ignore_comments: bool = False,
        ignore_empty_lines: bool = False,
    ) -> None:
        """Assert that ``str(actual)`` is ``expect``, a literal that accepting rewrites in place.

        Terminal colours and a C++ stack trace are left out. A helper that hands on its caller's
        literal sets ``skip`` to the number of calls between that literal and this method.
        """
        if not isinstance(expect, str):
            raise TypeError(f"The expectation must be a string, not {type(expect).__name__}.")
        text = _without_escapes(str(actual)).rsplit(_CPP_STACK, 1)[0]
        if substitutions := getattr(self, "_expect_filters", None):
            text = expecttest.replace_many(substitutions, text)
        text = _significant(text, ignore_comments, ignore_empty_lines)
        expected = _significant(expect, ignore_comments, ignore_empty_lines)
        if settings.flag(ACCEPT_KEY):
            accept_inline(sys._getframe(skip), expect, text, matches=text == expected)
        elif text != expected:
            self.fail(_mismatch(expected, text, "expected"))

    def assertExpectedRaisesInline(
        self,
        exc_type: _Exceptions,
        callable: Callable[..., object],
        expect: str,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Assert that ``callable(*args, **kwargs)`` raises, with the message ``expect``."""
        message = _message_of(exc_type, lambda: callable(*args, **kwargs))
        self.assertExpectedInline(message, expect, skip=1)

    def assertExpected(self, s: str, subname: str | None = None) -> None:
        """Assert that ``s`` is the text of ``expect/<Class.test>[-subname].expect``.

        The folder lies beside the test's file. Each call in a test needs its own ``subname``.
        """
        if not isinstance(s, str):
            raise TypeError(f"assertExpected is strings only; it was given {type(s).__name__}.")
        path = _expect_file(type(self), self._testMethodName, subname)
        complaint = _compare_with_file(s, path)
        if settings.flag(ACCEPT_KEY):
            accept_file(path, s, matches=complaint is None)
        elif complaint:
            self.fail(complaint)

    def assertExpectedRaises(
        self,
        exc_type: _Exceptions,
        callable: Callable[..., object],
        *args: Any,
        subname: str | None = None,
        **kwargs: Any,
    ) -> None:
        """Assert that ``callable(*args, **kwargs)`` raises, with the message in the expect file."""
        self.assertExpected(_message_of(exc_type, lambda: callable(*args, **kwargs)), subname)

    def assertExpectedStripMangled(self, s: str, subname: str | None = None) -> None:
        """Like ``assertExpected``, without TorchScript's ``__torch__...`` type names."""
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


def _significant(text: str, ignore_comments: bool, ignore_empty_lines: bool) -> str:
    return "\n".join(
        line
        for line in _without_escapes(text).split("\n")
        if not (ignore_comments and line.lstrip().startswith("#"))
        and not (ignore_empty_lines and not line.strip())
    )


def _mismatch(expected: str, actual: str, origin: str) -> str:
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
    if len(encoded := stem.encode()) > _LONGEST_STEM:
        digest = hashlib.sha256(encoded).hexdigest()[:16]
        stem = f"{encoded[:200].decode(errors='ignore')}-{digest}"
    return Path(test_file).resolve().parent / "expect" / f"{stem}.expect"


def _compare_with_file(actual: str, path: Path) -> str | None:
    """Return what is wrong, or None if the file holds ``actual`` as saved on any system."""
    try:
        saved = path.read_bytes().decode("utf-8-sig", "surrogatepass")
    except FileNotFoundError:
        return f"No expect file exists at {path}. The output was:\n{actual}\n{_HOW_TO_ACCEPT}"
    except UnicodeDecodeError as error:
        return f"{path} is not UTF-8 ({error}). Save it as UTF-8.\n{_HOW_TO_ACCEPT}"
    expected = expecttest.normalize_nl(saved)
    return None if actual in (saved, expected) else _mismatch(expected, actual, str(path))


_UNREADABLE = (UsageError, OSError, SyntaxError, UnicodeError)


class _RunState:
    """Values that last for a run: in the workers' shared folder, or else in this process."""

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
        return (
            ExpectationTable.shared_folder and ExpectationTable.shared_folder / f"{digest}.accepted"
        )


_state = _RunState()


def accept_inline(callee: FrameType, expect: str, actual: str, *, matches: bool) -> None:
    """Make ``actual`` the value of the literal that gave ``expect`` to the call of ``callee``."""
    caller = callee.f_back
    assert caller is not None
    site = CallSite.of(caller)
    path, where = Path(site.path).resolve(), f"{site.path}:{caller.f_lineno}"
    try:
        try:
            number = _as_imported(path).literal(site, callee, expect)
        except _UNREADABLE:
            if matches:  # Nothing needs to be written, so any expression will do.
                return
            raise
        if _is_contested((path, number), actual):
            _edit_literal(path, number, None)
            raise UsageError(
                "the call was reached with different outputs. "
                "Give each its own call, or use assertExpected, which has a file per test."
            )
        if matches:
            return
        _edit_literal(path, number, actual)
    except _UNREADABLE as error:
        raise UsageError(f"Cannot accept the output at {where}: {_reason(error)}") from None
    print(f"Accepted new output at {where}", file=sys.stderr)


def accept_file(path: Path, actual: str, *, matches: bool) -> None:
    """Make ``actual`` the text of an expect file."""
    try:
        if _is_contested((path,), actual):
            _restore(path)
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


def _is_contested(place: tuple[object, ...], output: str) -> bool:
    key = ("outputs", *place)
    outputs = _state.get(key, set())
    if output not in outputs and len(outputs) < 2:
        outputs.add(output)
        _state.set(key, outputs)
    return len(outputs) > 1


def _restore(path: Path) -> None:
    original = _state.get(("replaced", path), False)
    if original is None:
        path.unlink(missing_ok=True)
    elif original is not False:
        write_atomically(path, original)


@functools.cache
def _as_imported(path: Path) -> "LiteralEditor":
    """Return the text to which this process's code refers, whatever it has edited since."""
    return _parsed(path.read_bytes())


def _edit_literal(path: Path, number: int, text: str | None) -> None:
    """Give a literal a new text, or for None the spelling that it had before the run."""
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


class CallSite(NamedTuple):
    """A call in progress. Its closing parenthesis tells it from every other call in the file."""

    path: str
    function: str
    first_line: int
    end: tuple[int | None, int | None]

    @classmethod
    def of(cls, frame: FrameType) -> "CallSite":
        code = frame.f_code
        span = inspect.getframeinfo(frame, context=0).positions
        end = (span.end_lineno, span.end_col_offset) if span else (None, None)
        return cls(code.co_filename, code.co_name, code.co_firstlineno, end)


class LiteralEditor:
    """A Python file as it was imported. A ``UsageError`` from here completes "Cannot accept: ".

    A literal is known by its number among the file's constants, which no rewriting changes.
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

    def literal(self, site: CallSite, callee: FrameType, value: str) -> int:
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
        for _name, node in arguments:
            if isinstance(node, ast.Constant) and node.value == value:
                return self._numbers[node]
        raise UsageError(
            "the expectation is not a plain string literal. Write one in the call; "
            "a helper that hands its caller's literal on, unchanged, passes skip=1."
        )

    def _call(self, site: CallSite) -> ast.Call:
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
        """Return the file's bytes with each literal replaced by one that means its new text."""
        texts = {self._constants[number]: text for number, text in edits.items()}
        pieces, position = [], 0
        for node in sorted(texts, key=self._span):
            start, stop = self._span(node)
            spelling = _spell(texts[node], like=self._utf8[start:stop].decode())
            newline = b"\r\n" if self._lines[node.lineno - 1].endswith(b"\r\n") else b"\n"
            pieces += [self._utf8[position:start], spelling.encode().replace(b"\n", newline)]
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


_parsed = functools.cache(LiteralEditor)


def _constants(tree: ast.AST) -> list[ast.Constant]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Constant)]


def _definitions(tree: ast.AST) -> dict[tuple[str, int], list[ast.AST]]:
    """Index the functions and classes by their name and first line, as code objects give them."""
    found: dict[tuple[str, int], list[ast.AST]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            found.setdefault((node.name, [*node.decorator_list, node][0].lineno), []).append(node)
    return found


def _is_literal(node: ast.expr, value: str) -> bool:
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


def _spell(text: str, like: str) -> str:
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
