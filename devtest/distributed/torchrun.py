"""A run that torchrun started: each of its processes runs every test, and is parent to one rank.

Importing this module does not import torch.
"""

import atexit
import contextlib
import datetime
import functools
import ipaddress
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from devtest._base import settings
from devtest.distributed import loopback
from devtest.distributed.link import Link, listen

TIMEOUT_KEY = "DISTRIBUTED_TESTS_DEFAULT_TIMEOUT"

_RUN_KEY = "TORCHELASTIC_RUN_ID"
_NUMBER_KEYS = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "MASTER_PORT"),
)
# Set once a process has taken its place, so that a process which it starts does not claim it too.
_JOINED_KEY = "DEVTEST_JOINED_TORCHRUN"
_LEAST_PATIENCE = 60

Step = Sequence[str]
"""A point in a run. Processes that are at different ones let the least go on first."""
END_OF_TEST, START_OF_TEST, END_OF_RUN, EXIT = "0", "1", "2", "3"


class Placement(NamedTuple):
    """Where torchrun put this process."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    machines: int
    host: str
    port: int
    has_store: bool
    """Whether torchrun itself runs a store at that host and port."""

    @property
    def loopback_address(self) -> str | None:
        """A loopback address by which every process can reach rank 0, if there is one."""
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(self.host).is_loopback:
                return self.host
        is_local = self.local_size == self.size or self.host == "localhost"
        return loopback.ADDRESS if is_local else None


class Answer(NamedTuple):
    """What a process gave, and the step that it was at."""

    step: Step
    value: Any


def default_timeout() -> int:
    """Return the seconds that ranks get unless their class says otherwise."""
    return settings.parse_number(settings.text(TIMEOUT_KEY) or "300", TIMEOUT_KEY)


@functools.cache
def placement() -> Placement | None:
    """Return this process's place in a launch, or None if there is no launch."""
    if not settings.text(_RUN_KEY):
        return None
    # A test file may have set MASTER_PORT and the like for its own ranks.
    first = settings.first_environment()
    given = first if _RUN_KEY in first else settings.child_environment()
    if not all(key in given for key in ("MASTER_ADDR", *_NUMBER_KEYS)):
        return None
    rank, size, local_rank, local_size, machines, port = (
        settings.parse_number(given[key], key) for key in _NUMBER_KEYS
    )
    has_store = given.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    host = given["MASTER_ADDR"]
    return Placement(rank, size, local_rank, local_size, machines, host, port, has_store)


def is_worker() -> bool:
    """Say whether this is one of several workers to which a process of a launch hands tests."""
    is_child = multiprocessing.parent_process() or settings.text("PYTEST_XDIST_WORKER")
    return bool(is_child and not settings.text(_JOINED_KEY) and placement())


@functools.cache
def join() -> "Launch | None":
    """Meet the other processes of the launch. Return None unless torchrun started this one."""
    place = None if settings.text(_JOINED_KEY) or is_worker() else placement()
    if place is None:
        return None
    os.environ[_JOINED_KEY] = "1"
    return Launch(place)


class Launch:
    """This process's dealings with the others that torchrun started."""

    def __init__(self, place: Placement) -> None:
        self.place = place
        self.leads = place.rank == 0
        """Whether this is the process that prints and writes the results."""
        self.patience = max(default_timeout(), _LEAST_PATIENCE)
        """Seconds to wait for a process that neither answers nor dies."""
        self._link = Link(place.rank, place.size)
        self._has_left = False
        try:
            self._connect()
        except (OSError, RuntimeError) as error:  # Each test that needs the others is an error.
            print(f"Rank {place.rank} cannot reach rank 0: {error}", file=sys.stderr)
        own = tempfile.mkdtemp(prefix="devtest-")
        self._own_folder = Path(own)
        folders = self._link.exchange(own, self.patience)
        self.folder = Path(folders[place.rank - place.local_rank] or own)
        """A folder that the processes of this machine share."""
        atexit.register(self.leave)

    def _connect(self) -> None:
        import torch.distributed as dist

        place, timeout = self.place, datetime.timedelta(seconds=self.patience)
        hosts_store, local_address = self.leads and not place.has_store, place.loopback_address
        endpoint: dict[str, Any] = {"port": place.port}
        if hosts_store and local_address:
            endpoint = loopback.store_listener(place.host, place.port)
        # Where this process hosts the store, it lasts only as long as the reference.
        self._store = store = dist.TCPStore(
            place.host, is_master=hosts_store, timeout=timeout, multi_tenant=True, **endpoint
        )
        # torchrun's store outlives restarts, and each command of a script that it runs.
        attempt = settings.text("TORCHELASTIC_RESTART_COUNT")
        key = f"devtest/{attempt}/{store.add(f'devtest/{attempt}/joins/{place.rank}', 1)}"
        if not self.leads:
            host, port, token = json.loads(store.get(key))
            self._link.dial((host, port), token, self.patience)
            return
        listener, token = listen(loopback=local_address)
        with listener:
            host, port = local_address or place.host, listener.getsockname()[1]
            store.set(key, json.dumps([host, port, token]))
            self._link.admit(listener, token, self.patience)

    def gather(
        self, step: Step, value: Any, *, extra_seconds: float = 0, urgent: bool = False
    ) -> list[Answer | None]:
        """Give ``value`` at ``step``, and return each rank's answer, or None if it is lost.

        A process at a later step answers without its value, and waits. So those that disagree
        on what comes next find that out at once, and fall back into step if they can.
        """
        while True:
            given = self._link.exchange([step, value], self.patience + extra_seconds, urgent=urgent)
            if list(step) == min(entry[0] for entry in given if entry):
                return [
                    entry and Answer(entry[0], entry[1] if entry[0] == list(step) else None)
                    for entry in given
                ]

    def is_alarmed(self) -> bool:
        """Say whether another process has died, or has seen its rank go wrong, in this test."""
        return self._link.is_alarmed()

    def conclude(self, failures: Mapping[str, str]) -> dict[str, str]:
        """Share the text of each red test, by its id. Return those that are red only elsewhere."""
        news: dict[str, list[str]] = {}
        for rank, answer in enumerate(self.gather([END_OF_RUN], dict(failures), urgent=True)):
            if answer is None or answer.value is None:
                lost = f"Rank {rank}'s process died, hung or left before the end of the run."
                news.setdefault("torchrun", []).append(lost)
                continue
            for test, text in answer.value.items():
                if test not in failures:
                    news.setdefault(test, []).append(f"In rank {rank}'s process:\n{text.rstrip()}")
        return {test: "\n\n".join(texts) for test, texts in news.items()}

    def leave(self) -> None:
        """Wait until all are done, since torchrun kills the rest when the first exits red."""
        if self._has_left:
            return
        self._has_left = True
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        try:
            self.gather([EXIT], None, urgent=True)
        finally:
            shutil.rmtree(self._own_folder, ignore_errors=True)
