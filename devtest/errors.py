"""devtest's own exceptions and warnings, and helpers for their messages."""

import contextlib
import difflib
from collections.abc import Collection, Iterable, Iterator, Sequence


class UsageError(Exception):
    """devtest was used incorrectly, in a way that would make the result unreliable.

    It is reported as an error even in a test that is marked ``expectedFailure``.
    """


class BadOption(UsageError):
    """A command-line option is invalid, so no test in any file should run."""


class DeviceFault(RuntimeError):
    """A test left a device unusable, as a device-side assert does."""


class KnownFailure(AssertionError):
    """A test found only bugs that were declared as known. It counts as an expected failure."""


class UsageWarning(UserWarning):
    """A decorator or a rule has no effect. The results of the tests that ran are still valid."""


class OpCheckWarning(UserWarning):
    """``check_op`` found no bug, but a check that applies to the operator judged nothing."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return ``" Did you mean 'cuda'?"`` for the nearest known name, or ``""`` if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def join_first(items: Sequence[object], limit: int = 10) -> str:
    """Return a list for a message, such as ``"a, b and 7 more"`` with a limit of 2."""
    shown, hidden = ", ".join(map(str, items[:limit])), len(items) - limit
    return f"{shown} and {hidden:,} more" if hidden > 0 else shown


def require_known_ops(requested: Iterable[str], known: Collection[str]) -> None:
    """Raise if ``--op`` names an operator that no collected test has."""
    for name in requested:
        if name not in known:
            hint = suggestion(name, known)
            raise UsageError(f"--op names {name!r}, which no test here has.{hint}")


@contextlib.contextmanager
def with_note(note: str) -> Iterator[None]:
    """Add ``note`` to whatever the block raises, such as which of several runs failed."""
    try:
        yield
    except Exception as error:
        error.add_note(note)
        raise


def try_add_note(error: BaseException, note: str) -> None:
    """Add a note to an exception, unless it refuses one, as a frozen dataclass does."""
    with contextlib.suppress(AttributeError, TypeError):
        error.add_note(note)
