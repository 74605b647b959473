"""A run that torchrun started: each of its processes runs every test, and is parent to one rank.

Importing this module does not import torch.
"""

import atexit
import collections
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

from devtest._base import processes, settings
from devtest.distributed import sockets

TIMEOUT_KEY = "DISTRIBUTED_TESTS_DEFAULT_TIMEOUT"

_RUN_KEY = "TORCHELASTIC_RUN_ID"
_NUMBER_KEYS = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "MASTER_PORT"),
)
# Set once a process has joined, so that a process which it starts does not join as the same rank.
_JOINED_KEY = "DEVTEST_JOINED_TORCHRUN"
_MIN_PEER_TIMEOUT = 60

END_OF_TEST, START_OF_TEST, END_OF_RUN, EXIT = "0", "1", "2", "3"
"""The stages at which the processes wait for each other, in the order in which they sort."""
SyncStep = Sequence[str]
"""A stage, and at START_OF_TEST the test's id. Of different steps, the lowest goes first."""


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
        return sockets.LOOPBACK if is_local else None


class PeerAnswer(NamedTuple):
    """The value that a process sent, and the step that it was at."""

    step: SyncStep
    value: Any


def default_timeout() -> int:
    """Return the seconds that ranks get unless their class says otherwise."""
    return settings.parse_number(settings.text(TIMEOUT_KEY) or "300", TIMEOUT_KEY)


@functools.cache
def placement() -> Placement | None:
    """Return where torchrun put this process, or None if it did not start it."""
    if not settings.text(_RUN_KEY):
        return None
    # A test file may have set MASTER_PORT and the like for its own ranks.
    initial = settings.first_environment()
    variables = initial if _RUN_KEY in initial else settings.child_environment()
    if not all(key in variables for key in ("MASTER_ADDR", *_NUMBER_KEYS)):
        return None
    rank, size, local_rank, local_size, machines, port = (
        settings.parse_number(variables[key], key) for key in _NUMBER_KEYS
    )
    has_store = variables.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    host = variables["MASTER_ADDR"]
    return Placement(rank, size, local_rank, local_size, machines, host, port, has_store)


def is_worker() -> bool:
    """Say whether this is a runner's worker, under a process that torchrun started."""
    is_child = multiprocessing.parent_process() or settings.text("PYTEST_XDIST_WORKER")
    return bool(is_child and not settings.text(_JOINED_KEY) and placement())


@functools.cache
def join() -> "TorchrunSession | None":
    """Connect to torchrun's other processes. Return None unless torchrun started this one."""
    place = None if settings.text(_JOINED_KEY) or is_worker() else placement()
    if place is None:
        return None
    os.environ[_JOINED_KEY] = "1"
    return TorchrunSession(place)


class TorchrunSession:
    """This process's connection to the others that torchrun started."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.is_leader = placement.rank == 0
        """Whether this is the process that prints and writes the results."""
        self.peer_timeout = max(default_timeout(), _MIN_PEER_TIMEOUT)
        """Seconds to wait for a process that neither answers nor dies."""
        self._network = sockets.StarNetwork(placement.rank, placement.size)
        self.is_aborted = self._network.is_aborted
        """Say whether another process has died, or has seen its rank fail, in this test."""
        try:
            self._connect()
        except (OSError, RuntimeError) as error:  # Each test that needs the others is an error.
            print(f"Rank {placement.rank} cannot reach rank 0: {error}", file=sys.stderr)
        own_folder = tempfile.mkdtemp(prefix="devtest-")
        folders = self._network.all_gather(own_folder, self.peer_timeout)
        self.folder = Path(folders[placement.rank - placement.local_rank] or own_folder)
        """A folder that the processes of this machine share."""
        atexit.register(self._wait_before_exit, own_folder)

    def _connect(self) -> None:
        """Set up the network. Rank 0 publishes its address in the store at ``MASTER_PORT``."""
        import torch.distributed as dist

        placement, timeout = self.placement, datetime.timedelta(seconds=self.peer_timeout)
        hosts_store, loopback = (
            self.is_leader and not placement.has_store,
            placement.loopback_address,
        )
        endpoint: dict[str, Any] = {"port": placement.port}
        if hosts_store and loopback:
            endpoint = sockets.store_listener(placement.host, placement.port)
        # Where this process hosts the store, it lasts only as long as the reference.
        self._store = store = dist.TCPStore(
            placement.host, is_master=hosts_store, timeout=timeout, multi_tenant=True, **endpoint
        )
        # torchrun's store outlives restarts, and each command of a script that it runs.
        prefix = f"devtest/{settings.text('TORCHELASTIC_RESTART_COUNT')}"
        key = f"{prefix}/{store.add(f'{prefix}/joins/{placement.rank}', 1)}"
        if not self.is_leader:
            host, port, token = json.loads(store.get(key))
            self._network.connect((host, port), token, self.peer_timeout)
            return
        with sockets.listen(loopback) as listener:
            port, token = listener.getsockname()[1], sockets.new_token()
            store.set(key, json.dumps([loopback or placement.host, port, token]))
            self._network.accept_peers(listener, token, self.peer_timeout)

    def gather(
        self, step: SyncStep, value: Any, *, extra_seconds: float = 0, abort: bool = False
    ) -> list[PeerAnswer | None]:
        """Send ``value`` at ``step``, and return each rank's answer, or None if it is lost.

        A process at a later step answers without its value, and waits. So processes that disagree
        on the next test find that out at once, and get back in step if they can.
        """
        seconds = self.peer_timeout + extra_seconds
        while True:
            entries = self._network.all_gather([step, value], seconds, abort=abort)
            if list(step) == min(entry[0] for entry in entries if entry):
                return [
                    entry and PeerAnswer(entry[0], entry[1] if entry[0] == list(step) else None)
                    for entry in entries
                ]

    def exchange_failures(self, failures: Mapping[str, str]) -> dict[str, str]:
        """Send each failed test's text, by its id. Return those that failed only elsewhere."""
        elsewhere: dict[str, list[str]] = collections.defaultdict(list)
        for rank, answer in enumerate(self.gather([END_OF_RUN], dict(failures), abort=True)):
            if answer is None or answer.value is None:
                lost = f"Rank {rank}'s process died, hung or left before the end of the run."
                elsewhere["torchrun"].append(lost)
                continue
            for test, text in answer.value.items():
                if test not in failures:
                    elsewhere[test].append(f"In rank {rank}'s process:\n{text.rstrip()}")
        return {test: "\n\n".join(texts) for test, texts in elsewhere.items()}

    def _wait_before_exit(self, own_folder: str) -> None:
        """Wait until all are done, since torchrun kills the rest when one exits with a failure."""
        processes.flush_standard_streams()
        try:
            self.gather([EXIT], None, abort=True)
        finally:
            shutil.rmtree(own_folder, ignore_errors=True)
