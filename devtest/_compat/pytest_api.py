"""The private parts of pytest."""

from collections.abc import Callable

import pytest


def pending_teardown(
    session: pytest.Session, next_item: pytest.Item | None
) -> Callable[[], None] | None:
    """Return what tears down the fixtures that ``next_item`` does not share, if there are any."""
    state = session._setupstate
    if state.stack and (next_item is None or next(reversed(state.stack)) is not next_item.parent):
        return lambda: state.teardown_exact(next_item)
    return None


def skip_mark_reason(item: pytest.Item) -> str | None:
    """Return the reason of the ``skip`` or ``skipif`` mark that applies to an item, if any."""
    from _pytest.skipping import evaluate_skip_marks

    skip = evaluate_skip_marks(item)
    return skip.reason if skip else None
