"""Making a test's text fit for XML and HTML."""

import re

_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_COLORS = re.compile("\x1b\\[[0-9;]*m")
_LONGEST = 2**20  # libxml2 refuses a node of 10 MB.


def printable(text: str, limit: int | None = _LONGEST) -> str:
    """Spell out the characters that markup cannot hold, and cut the middle from a long text."""
    if limit and len(text) > limit:
        text = f"{text[: limit // 2]} [{len(text) - limit} characters cut] {text[-limit // 2 :]}"
    if text.isprintable():
        return text
    return _FORBIDDEN.sub(lambda found: ascii(found[0])[1:-1], _COLORS.sub("", text))
