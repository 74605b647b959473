"""The parser of each format."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from devtest._base import parsing
from devtest.declarative.files.document import Document

_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"(\s*:)?|[\[\]{}\n]')
_TOML_HEADER = re.compile(r"""[ \t]*\[\[?\s*(?:[\w-]+|"[^"]*"|'[^']*')\s*\]\]?\s*(?:#.*)?""")


def parse_json(text: str) -> Document:
    return Document(_decoded(text, 1), lambda: _json_lines(text))


def parse_json_lines(text: str) -> Document:
    # Not splitlines, which also splits at characters that a JSON string may hold.
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    return Document([_decoded(line, number) for number, line in lines.items()], lambda: [*lines])


def parse_toml(text: str) -> Document:
    def find_lines() -> list[int]:
        return [n for n, line in enumerate(text.split("\n"), 1) if _TOML_HEADER.fullmatch(line)]

    return Document(parsing.parse_toml(text), find_lines)


def parse_yaml(text: str) -> Document:
    from devtest.declarative.files import yaml_core

    return yaml_core.parse(text)


PARSERS: dict[str, Callable[[str], Document]] = {
    ".json": parse_json,
    ".jsonl": parse_json_lines,
    ".ndjson": parse_json_lines,
    ".toml": parse_toml,
    ".yaml": parse_yaml,
    ".yml": parse_yaml,
}


def _decoded(text: str, first_line: int) -> Any:
    try:
        return parsing.parse_json(text, first_line)
    except parsing.DuplicateKeyError as error:
        error.line = first_line + _line_of_repeat(text, error.key) - 1
        raise


def _json_tokens(text: str) -> Iterator[tuple[str, int]]:
    """Yield each bracket and each key, with its line."""
    line = 1
    for token in _JSON_TOKEN.finditer(text):
        if token[1] or token[0] in "[]{}":
            yield token[0], line
        line += token[0].count("\n")


def _json_lines(text: str) -> list[int]:
    """Records are the outermost objects, apart from one that is the whole file."""
    lines, depth = [], -text.lstrip().startswith("{")
    for token, line in _json_tokens(text):
        if token == "{" and depth == 0:
            lines.append(line)
        depth += (token == "{") - (token == "}")
    return lines


def _line_of_repeat(text: str, key: str) -> int:
    has_key: list[bool] = []
    for token, line in _json_tokens(text):
        if token == "{":
            has_key.append(False)
        elif token == "}":
            has_key.pop()
        elif token.endswith(":") and json.loads(token[:-1]) == key:
            if has_key[-1]:
                return line
            has_key[-1] = True
    return 1
