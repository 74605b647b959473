"""The parser of each format."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from devtest._base.parsing import RepeatedKey, json_hint, load_toml, syntax_hint, without_repeats
from devtest.declarative.files.document import Document, Malformed, repeated

_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"(\s*:)?|[\[\]{}\n]')
_TOML_HEADER = re.compile(r"""[ \t]*\[\[?\s*(?:[\w-]+|"[^"]*"|'[^']*')\s*\]\]?\s*(?:#.*)?""")


def parse_json(text: str) -> Document:
    return Document(_decoded(text, 1), lambda: _json_lines(text))


def parse_json_lines(text: str) -> Document:
    # Not splitlines, which also splits at characters that a JSON string may hold.
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    return Document([_decoded(line, number) for number, line in lines.items()], lambda: [*lines])


def parse_toml(text: str) -> Document:
    import tomli

    def find_lines() -> list[int]:
        return [n for n, line in enumerate(text.split("\n"), 1) if _TOML_HEADER.fullmatch(line)]

    try:
        return Document(load_toml(text), find_lines)
    except tomli.TOMLDecodeError as error:
        hint = syntax_hint(text, error.lineno)
        raise Malformed(f"this is not TOML: {error.msg}. {hint}", error.lineno) from None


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


_DECODER = json.JSONDecoder(object_pairs_hook=without_repeats)


def _decoded(text: str, first_line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        complaint = f"this is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
        raise Malformed(f"{complaint}. {json_hint(error)}", first_line + error.lineno - 1) from None
    except RepeatedKey as error:
        line = first_line + _line_of_repeat(text, error.key) - 1
        raise Malformed(repeated(error.key), line) from None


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
