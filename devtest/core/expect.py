"""Expect tests: text is compared with a literal or a file that ``EXPECTTEST_ACCEPT=1`` updates."""

import difflib
import hashlib
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import expecttest

from devtest._base import settings
from devtest.errors import UsageError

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
            from devtest.core.accept import accept_inline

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
            from devtest.core.accept import accept_file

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
