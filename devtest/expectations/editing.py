"""Changing the entries of an expectations file, and nothing else in it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from devtest.expectations.layout import blocks_of

Fields = dict[str, Any]


def edited(
    text: str, changes: Mapping[tuple[str, int], Fields | None], new: Sequence[tuple[str, Fields]]
) -> str:
    """Rewrite or remove the entries in ``changes``, by kind and number, and append ``new``.

    The comments in such an entry are kept, above where it stood. An entry that is written
    inline, and not as a ``[[table]]``, is left as it is.
    """
    newline = "\r\n" if "\r\n" in text else "\n"
    blocks, pieces, at = blocks_of(text), [], 0
    found = [
        (blocks[kind][number], kind, fields)
        for (kind, number), fields in changes.items()
        if number < len(blocks.get(kind, ()))
    ]
    for block, kind, fields in sorted(found, key=lambda change: change[0].start):
        lines = [*block.comments, *(_lines(kind, fields) if fields else ())]
        pieces += [text[at : block.start], *(line + newline for line in lines)]
        at = block.end + len(newline) * (not lines and text.startswith(newline, block.end))
    result = "".join([*pieces, text[at:]])
    if new and result:
        result = result.rstrip("\r\n") + newline
    return result + "".join(newline.join(["", *_lines(*entry), ""]) for entry in new)


def _lines(kind: str, fields: Fields) -> list[str]:
    return [f"[[{kind}]]", *(f"{key} = {_literal(value)}" for key, value in fields.items())]


def _literal(value: Any) -> str:
    """JSON is TOML for these values, but for one character and for lone surrogates."""
    text = json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    return text.encode(errors="replace").decode()
