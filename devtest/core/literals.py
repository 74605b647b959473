"""Finding the string literal that a running call was given, and spelling another in its place."""

import ast
import inspect
import io
import itertools
import re
import tokenize
from collections.abc import Mapping
from types import FrameType
from typing import NamedTuple

from devtest.errors import UsageError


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


class Source:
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
