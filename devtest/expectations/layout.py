"""Where in the text of a TOML file its tables and comments stand, which no parser tells."""

import re
from bisect import bisect_left
from collections import defaultdict
from typing import NamedTuple

_TOKEN = re.compile(
    "|".join(
        [
            r"""(?P<header>^[ \t]*\[\[[ \t]*["']?(?P<kind>\w+)["']?[ \t]*\]\])""",
            r"(?P<comment>#[^\r\n]*)",
            r'"""(?:[^\\]|\\[\s\S])*?"{3,5}',
            r"'''[\s\S]*?'{3,5}",
            r'"(?:[^"\\\n]|\\.)*"',
            r"'[^'\n]*'",
        ]
    ),
    re.MULTILINE,
)
_TRAILER = re.compile(r"(?:[ \t]*(?:#[^\n]*)?\r?\n|[ \t]*#[^\n]*\Z)*\Z")


class Block(NamedTuple):
    """A ``[[table]]``, from its header to the end of its last key's line."""

    start: int
    end: int
    comments: list[str]


def blocks_of(text: str) -> dict[str, list[Block]]:
    """Return the tables of each kind, in order. The text must be valid TOML."""
    blocks: defaultdict[str, list[Block]] = defaultdict(list)
    kind, start = "", 0
    comments: list[re.Match[str]] = []

    def close(limit: int) -> None:
        if kind:
            end = limit
            # The comments and blank lines before the next header belong to that one.
            while (line := text.rfind("\n", start, end - 1) + 1) and _TRAILER.match(
                text, line, end
            ):
                first, last = (bisect_left(comments, at, key=re.Match.start) for at in (line, end))
                if text[line:end].strip() and first == last:
                    break  # The last line of a string that only looks like a comment.
                end = line
            blocks[kind].append(Block(start, end, [c[0] for c in comments if c.start() < end]))

    for token in _TOKEN.finditer(text):
        if token["header"]:
            close(token.start())
            kind, start, comments = token["kind"], token.start(), []
        elif token["comment"]:
            comments.append(token)
    close(len(text))
    return blocks


def line_of(
    text: str, blocks: dict[str, list[Block]], kind: str, number: int, key: str = ""
) -> int:
    """Return the line of an entry, or of one of its keys. An inline entry has its array's line."""
    start, end = 0, len(text)
    if number < len(blocks.get(kind, ())):
        start, end, _ = blocks[kind][number]
    else:
        key = kind
    pattern = re.compile(
        rf"""^[ \t]*\[*[ \t]*["']?{re.escape(key)}["']?[ \t]*[=\].]""", re.MULTILINE
    )
    found = pattern.search(text, start, end) if key else None
    return text.count("\n", 0, found.start() if found else start) + 1
