"""Reading configuration and data files: UTF-8 text, JSON and TOML.

Every problem with a file's content is raised as a ``ParseError``, which the caller turns into a
``UsageError`` that names the file. The spelling checks at the end help to validate parsed keys.
"""

import json
import os
import re
import reprlib
from collections import Counter
from pathlib import Path
from typing import Any

from devtest.errors import UsageError

_MAX_FILE_SIZE = 2**27
# The memory that tomli needs for a dotted key grows with the square of its number of parts.
_DEEP_KEY = re.compile(r"""\.(?:[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.){64}""")
_SEPARATORS = re.compile(r"[\W_]+")
_NEGATIONS = {"0", "f", "false", "n", "na", "nan", "never", "nil", "no", "none", "null", "off"}


class ParseError(Exception):
    """A problem with the content of a file, the line that it is on if known, and advice."""

    def __init__(self, problem: str, line: int | None = None, advice: str = "") -> None:
        super().__init__(f"{problem}. {advice}" if advice else problem)
        self.problem, self.line = problem, line

    def in_file(self, path: object) -> UsageError:
        """Return the error to show the user: ``path:line: problem.``"""
        place = f"{path}:{self.line}" if self.line else path
        return UsageError(f"{place}: {self}" + ("" if str(self).endswith((".", "?")) else "."))


class DuplicateKeyError(ParseError):
    def __init__(self, key: str, line: int | None = None) -> None:
        super().__init__(f"the key {excerpt(key)} is given twice", line, "Remove or rename one.")
        self.key = key


class NestingError(ParseError):
    def __init__(self, line: int | None = None) -> None:
        super().__init__("it is nested too deep", line, "Use flatter tables and lists.")


def read_bytes(path: Path) -> bytes:
    """Return a file's bytes. Refuse a huge file, which is probably not the one that was meant."""
    with path.open("rb") as file:
        # A pipe or a device reports no size, so the read has a limit too.
        if os.fstat(file.fileno()).st_size <= _MAX_FILE_SIZE:
            data = file.read(_MAX_FILE_SIZE + 1)
            if len(data) <= _MAX_FILE_SIZE:
                return data
    raise ParseError(f"it is larger than {_MAX_FILE_SIZE >> 20} MiB")


def read_text(path: Path) -> str:
    """Return the text of a UTF-8 file, without its byte order mark. Line endings are kept."""
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise _to_parse_error(error) from None


def parse_toml(text: str) -> dict[str, Any]:
    import tomli  # The standard library's copy of it takes three times as long.

    if _DEEP_KEY.search(text):
        raise NestingError
    try:
        return tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        hint = syntax_hint(text, error.lineno)
        raise ParseError(f"this is not TOML: {error.msg}", error.lineno, hint) from None
    except (RecursionError, ValueError) as error:
        raise _to_parse_error(error) from None


def parse_json(data: str | bytes, first_line: int = 1, *, allows_duplicates: bool = False) -> Any:
    """Parse JSON. ``first_line`` is where ``data`` starts in its file.

    A key that is given twice is refused, unless ``allows_duplicates`` lets its last value count.
    """
    try:
        if isinstance(data, bytes):
            data = data.decode(json.detect_encoding(data), "surrogatepass")
        return json.loads(data) if allows_duplicates else _JSON_DECODER.decode(data)
    except json.JSONDecodeError as error:
        problem = f"this is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
        raise ParseError(problem, first_line + error.lineno - 1, _json_hint(error)) from None
    except (RecursionError, ValueError) as error:
        raise _to_parse_error(error) from None


def unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return ``dict(pairs)``, or raise ``DuplicateKeyError`` if that would lose a value."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        raise DuplicateKeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return mapping


_JSON_DECODER = json.JSONDecoder(object_pairs_hook=unique_dict)


def _to_parse_error(error: RecursionError | ValueError) -> ParseError:
    """Explain what a decoder or a parser raised, other than a syntax error."""
    if isinstance(error, RecursionError):
        return NestingError()
    if isinstance(error, UnicodeDecodeError):
        line = error.object.count(b"\n", 0, error.start) + 1
        return ParseError("this is not UTF-8", line, "Save the file as UTF-8.")
    return ParseError("it has a number with thousands of digits", advice="Shorten it.")


def syntax_hint(text: str, line: int) -> str:
    """Return a sentence about the line of a syntax error, whose cause may be invisible."""
    *above, own = text.split("\n", line)[:line]
    if "\xa0" in "".join(above[-1:]) + own:
        return "This line or the one above has a no-break space. Replace it with a plain one."
    if "\r" in own.rstrip():
        return "Its lines end in CR alone. Save it with LF or CRLF."
    return f"The line is {excerpt(own)}."


def _json_hint(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 2]
    # Python 3.13 and later point at a trailing comma, and earlier versions at the bracket.
    if "trailing comma" in error.msg or (before.endswith(",") and after.startswith(("]", "}"))):
        return "Remove the comma before the closing bracket."
    if after.startswith(("#", "//", "/*")):
        return "JSON has no comments."
    return syntax_hint(error.doc, error.lineno)


def excerpt(value: object) -> str:
    """Return a short ``repr`` for a message, without visiting all of a large value."""
    shortener = reprlib.Repr()
    shortener.maxlevel, shortener.maxstring = 3, 80
    try:
        return shortener.repr(value)[:120]
    except ValueError:
        return "a number with thousands of digits"


def folded(word: str) -> str:
    """Return a word in lower case, without separators."""
    return _SEPARATORS.sub("", word).casefold()


def is_near_miss(word: str, known: str) -> bool:
    """Return whether ``word`` is ``known`` in another letter case, or with one typo.

    Changes that usually make a different name on purpose do not count as typos: a digit, a new
    first letter, and a replaced letter in a short word.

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
    """Return whether text such as ``"None"`` was meant as False, not as the reason for a skip."""
    word = folded(text[:80])
    return not text.strip().strip("-~") or word in _NEGATIONS or is_near_miss(word, "false")
