"""What the readers of data files share: size limits, strict parsers and checks of spelling.

A fault in a file's content is a ``ValueError``, to which the caller adds the file's name.
"""

import json
import os
import re
import reprlib
from collections import Counter
from pathlib import Path
from typing import Any

LARGEST_FILE = 2**27

# The memory that tomli needs for a dotted key grows with the square of its number of parts.
_DEEP_KEY = re.compile(r"""\.(?:[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.){64}""")
_SEPARATORS = re.compile(r"[\W_]+")
_NEGATIONS = {"0", "f", "false", "n", "na", "nan", "never", "nil", "no", "none", "null", "off"}


class RepeatedKey(ValueError):
    def __init__(self, key: str) -> None:
        super().__init__(f"{excerpt(key)} is given twice. Remove one.")
        self.key = key


def read_limited(path: Path) -> bytes:
    """Return a file's bytes, unless it has more than ``LARGEST_FILE``."""
    with path.open("rb") as file:
        # A pipe or a device reports no size, so the read has a limit too.
        if os.fstat(file.fileno()).st_size <= LARGEST_FILE:
            data = file.read(LARGEST_FILE + 1)
            if len(data) <= LARGEST_FILE:
                return data
    raise ValueError(f"it is larger than {LARGEST_FILE >> 20} MiB")


def load_toml(text: str) -> dict[str, Any]:
    """Parse TOML. Like tomli, raise ``RecursionError`` for nesting that is too deep."""
    import tomli  # The standard library's copy of it takes three times as long.

    if _DEEP_KEY.search(text):
        raise RecursionError("a dotted key has more than 64 parts")
    return tomli.loads(text)


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a dict, or raise ``RepeatedKey``. It serves as JSON's ``object_pairs_hook``."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        raise RepeatedKey(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return mapping


def excerpt(value: object) -> str:
    """Return a short ``repr`` for a message, without visiting all of a large value."""
    shortener = reprlib.Repr()
    shortener.maxlevel, shortener.maxstring = 3, 80
    try:
        return shortener.repr(value)[:120]
    except ValueError:
        return "a number with thousands of digits"


def syntax_hint(text: str, line: int) -> str:
    """Return a sentence on the line of a syntax error, since its cause may be invisible."""
    *above, own = text.split("\n", line)[:line]
    if "\xa0" in "".join(above[-1:]) + own:
        return "This line or the one above has a no-break space. Replace it with a plain one."
    if "\r" in own.rstrip():
        return "Its lines end in CR alone. Save it with LF or CRLF."
    return f"The line is {excerpt(own)}."


def json_hint(error: json.JSONDecodeError) -> str:
    """Return a sentence on the cause of a syntax error in JSON."""
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 2]
    if before.endswith(",") and after.startswith(("]", "}")):
        return "Remove the comma before the closing bracket."
    if after.startswith(("#", "//", "/*")):
        return "JSON has no comments."
    return syntax_hint(error.doc, error.lineno)


def folded(word: str) -> str:
    """Return a word in lower case, without separators."""
    return _SEPARATORS.sub("", word).casefold()


def is_near_miss(word: str, known: str) -> bool:
    """Say whether ``word`` is ``known`` in another letter case or with one typing error.

    Changes that usually give another name do not count: a digit, a new first letter, and a replaced
    letter in a short word.

    >>> [is_near_miss(word, "grad") for word in ("Grad", "gard", "grd", "grid", "grad")]
    [True, True, True, False, False]
    """
    written, meant = folded(word), folded(known)
    if word == known or abs(len(written) - len(meant)) > 1 or not written.isalpha():
        return False
    if written[1:] == meant or written[0] not in meant[:2]:
        return False
    short, long = sorted((written, meant), key=len)
    at = next((at for at, letter in enumerate(short) if letter != long[at]), len(short))
    if len(short) < len(long):
        return short[at:] == long[at + 1 :]
    is_swapped = short[at : at + 2] == long[at : at + 2][::-1] and short[at + 2 :] == long[at + 2 :]
    return is_swapped or (len(short) > 5 and short[at + 1 :] == long[at + 1 :])


def means_no(text: str) -> bool:
    """Say whether text such as ``"None"`` was meant as false, and so is no reason for a skip."""
    word = folded(text[:80])
    return not text.strip().strip("-~") or word in _NEGATIONS or is_near_miss(word, "false")
