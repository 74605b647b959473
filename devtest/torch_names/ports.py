"""Finding a port to listen on, and trying again when another process takes it first."""

import functools
import socket
import time
from collections.abc import Sequence
from typing import Any

from devtest.core.marks import Function, each_test

ADDRESS_IN_USE = "Address already in use"
CONNECT_TIMEOUT = "connect() timed out."

_ATTEMPTS = 10
_PAUSE_SECONDS = 0.1


def find_free_port() -> int:
    """Return a local TCP port that is free now. Nothing reserves it."""
    with socket.socket() as probe:
        probe.bind(("localhost", 0))
        return int(probe.getsockname()[1])


def retry_on_connect_failures(
    func: Any = None, connect_errors: str | Sequence[str] = ADDRESS_IN_USE
) -> Any:
    """Try a test up to ten times while it raises a RuntimeError with one of ``connect_errors``.

    Case is ignored, since torch's stores and the system spell the same error differently.
    """
    texts = [connect_errors] if isinstance(connect_errors, str) else connect_errors

    def decorate(test: Function) -> Function:
        @functools.wraps(test)
        def retrying(*args: Any, **kwargs: Any) -> Any:
            for attempt in range(_ATTEMPTS):
                time.sleep(_PAUSE_SECONDS * attempt)
                try:
                    return test(*args, **kwargs)
                except RuntimeError as error:
                    if not any(text.casefold() in str(error).casefold() for text in texts):
                        raise
                    last_error = error
            raise RuntimeError(
                f"Failing after {_ATTEMPTS} retries with error: {last_error}"
            ) from last_error

        return retrying

    return each_test(decorate) if func is None else each_test(decorate)(func)
