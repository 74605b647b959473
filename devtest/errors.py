"""The exceptions and warnings that devtest raises on its own account."""

import difflib
from collections.abc import Collection, Iterable


class UsageError(Exception):
    """devtest was used in a way that cannot give a trustworthy verdict.

    It is an error even under ``expectedFailure``.
    """


class BadOption(UsageError):
    """The command line is wrong, so that no test of any file should run."""


class DeviceFault(RuntimeError):
    """A test left a device unusable, as a device-side assert does."""


class KnownFailure(AssertionError):
    """A test met only faults that were declared beforehand. It counts as an expected failure."""


class UsageWarning(UserWarning):
    """A decorator or a rule has no effect, though the tests that ran were judged rightly."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return ``" Did you mean 'cuda'?"`` for the nearest known name, or ``""`` if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def check_ops(requested: Iterable[str], known: Collection[str]) -> None:
    """Raise if ``--op`` names an operator that no collected test has."""
    for name in requested:
        if name not in known:
            hint = suggestion(name, known)
            raise UsageError(f"--op names {name!r}, which no test here has.{hint}")
