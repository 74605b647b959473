"""``@serialTest`` under xdist, whose workers know nothing of each other.

Each worker holds a lock of its own during a test, and passes a shared gate to take it. A serial
test keeps the gate shut, and starts once it has seen every worker's lock free.
"""

import contextlib
import tempfile
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from devtest.core.skipping import is_serial

_POLL_SECONDS = 0.002


class Turns:
    def __init__(self, config: pytest.Config) -> None:
        from filelock import FileLock

        worker = config.workerinput  # type: ignore[attr-defined]
        own_temp = config.getoption("basetemp", None)
        shared = Path(own_temp).parent if own_temp else Path(tempfile.gettempdir())
        self._folder = shared / f"devtest-turns-{worker['testrunuid']}"
        self._folder.mkdir(parents=True, exist_ok=True)
        self._lock_at = FileLock
        self._gate = FileLock(self._folder / "gate")
        self._own = FileLock(self._folder / f"{worker['workerid']}.busy")

    @staticmethod
    def is_serial(item: pytest.Item) -> bool:
        return isinstance(item, pytest.Function) and is_serial(item.obj, item.cls)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        with self._alone() if self.is_serial(item) else self._among_others():
            return (yield)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        with self._gate.acquire(poll_interval=_POLL_SECONDS):
            for path in self._folder.glob("*.busy"):
                with self._lock_at(path).acquire(poll_interval=_POLL_SECONDS):
                    pass
            yield

    def _among_others(self) -> contextlib.AbstractContextManager[object]:
        with self._gate.acquire(poll_interval=_POLL_SECONDS):
            return self._own.acquire(poll_interval=_POLL_SECONDS)
