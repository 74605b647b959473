"""Running under torchrun, where each process runs every test and is the parent of one rank.

The processes stay connected for the whole run (``TorchrunSession``, over a ``StarNetwork``), and
agree on the start and the outcome of each test (``PeerGroup``). Importing this module does not
import torch.
"""

import atexit
import collections
import contextlib
import datetime
import functools
import hashlib
import json
import multiprocessing
import os
import secrets
import shutil
import socket
import sys
import tempfile
import time
import unittest
from collections.abc import Mapping
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

from devtest._base import processes, settings
from devtest.distributed.rendezvous import Rendezvous, TorchrunPlacement, listen, store_listener
from devtest.distributed.results import RankMessage, RankResult, RankStatus, combine_results
from devtest.errors import UsageError
from devtest.torch_names.helpers import find_free_port

__unittest = __tracebackhide__ = True

TIMEOUT_KEY = "DISTRIBUTED_TESTS_DEFAULT_TIMEOUT"

_RUN_KEY = "TORCHELASTIC_RUN_ID"
# In the order of the fields of TorchrunPlacement.
_LAYOUT_KEYS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE")
# Set once a process has joined, so that a process which it starts does not join as the same rank.
_JOINED_KEY = "DEVTEST_JOINED_TORCHRUN"
_MIN_PEER_TIMEOUT = 60

END_OF_TEST, START_OF_TEST, END_OF_RUN, EXIT = "0", "1", "2", "3"
"""The stages at which the processes wait for each other.

They are compared, so the end of one test sorts before the start of the next.
"""
SyncStep = list[str]
"""A stage, followed by the test's id if it is START_OF_TEST. The lowest step is handled first."""

_ABORT = "abort"
_TOKEN_BYTES = 16
_HANDSHAKE_SECONDS = 10
# A machine that loses power closes no socket. With these, the kernel notices in half a minute.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}

_run_counts: collections.Counter[str] = collections.Counter()


class PeerAnswer(NamedTuple):
    """The value that a process sent, and the step that it was at."""

    step: SyncStep
    value: Any


def default_timeout() -> int:
    """Return the ranks' time limit in seconds, for a class that sets no ``rank_timeout``."""
    return settings.parse_number(settings.env_text(TIMEOUT_KEY) or "300", TIMEOUT_KEY)


@functools.cache
def placement() -> TorchrunPlacement | None:
    """Return where torchrun put this process, or None if it did not start it."""
    if not settings.env_text(_RUN_KEY):
        return None
    # A test file may have set MASTER_PORT and the like for its own ranks.
    initial = settings.initial_environment()
    variables = initial if _RUN_KEY in initial else settings.child_environment()
    if not all(key in variables for key in ("MASTER_ADDR", "MASTER_PORT", *_LAYOUT_KEYS)):
        return None
    layout = [settings.parse_number(variables[key], key) for key in _LAYOUT_KEYS]
    port = settings.parse_number(variables["MASTER_PORT"], "MASTER_PORT")
    has_store = variables.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return TorchrunPlacement._make([*layout, variables["MASTER_ADDR"], port, has_store])


def is_worker() -> bool:
    """Return whether this is a runner's worker, under a process that torchrun started."""
    is_child = multiprocessing.parent_process() or settings.env_text("PYTEST_XDIST_WORKER")
    return bool(is_child and not settings.env_text(_JOINED_KEY) and placement())


@functools.cache
def join() -> "TorchrunSession | None":
    """Connect to torchrun's other processes. Return None unless torchrun started this one."""
    place = None if settings.env_text(_JOINED_KEY) or is_worker() else placement()
    if place is None:
        return None
    os.environ[_JOINED_KEY] = "1"
    return TorchrunSession(place)


class TorchrunSession:
    """This process's connection to the others that torchrun started."""

    def __init__(self, placement: TorchrunPlacement) -> None:
        self.placement = placement
        self.is_leader = placement.rank == 0
        """Whether this is the process that prints and writes the results."""
        self.peer_timeout = max(default_timeout(), _MIN_PEER_TIMEOUT)
        """Seconds to wait for a process that neither answers nor dies."""
        self._network = StarNetwork(placement.rank, placement.size)
        self.is_aborted = self._network.is_aborted
        """A function that says whether another process or its rank has failed in this test."""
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
        hosts_store = self.is_leader and not placement.has_store
        loopback = placement.loopback_address
        endpoint: dict[str, Any] = {"port": placement.port}
        if hosts_store and loopback:
            endpoint = store_listener(placement.host, placement.port)
        # If this process hosts the store, dropping the reference would shut it down.
        self._store = store = dist.TCPStore(
            placement.host, is_master=hosts_store, timeout=timeout, multi_tenant=True, **endpoint
        )
        # The key must be new, since torchrun keeps its store when it restarts the processes, and
        # from one command to the next if it runs a shell script.
        prefix = f"devtest/{settings.env_text('TORCHELASTIC_RESTART_COUNT')}"
        key = f"{prefix}/{store.add(f'{prefix}/joins/{placement.rank}', 1)}"
        if not self.is_leader:
            host, port, token = json.loads(store.get(key))
            self._network.connect((host, port), token, self.peer_timeout)
            return
        with listen(loopback) as listener:
            port, token = listener.getsockname()[1], secrets.token_hex(_TOKEN_BYTES)
            store.set(key, json.dumps([loopback or placement.host, port, token]))
            self._network.accept_peers(listener, token, self.peer_timeout)

    def gather(
        self, step: SyncStep, value: Any, *, extra_seconds: float = 0, abort: bool = False
    ) -> list[PeerAnswer | None]:
        """Send ``value`` at ``step``, and return each rank's answer, or None if it is lost.

        If the processes are at different steps, only those at the lowest one return. They see the
        steps of the others, but not their values. The others send theirs again. So processes that
        disagree on the next test find that out at once, and can continue with a later one.
        """
        seconds = self.peer_timeout + extra_seconds
        while True:
            entries = self._network.all_gather([step, value], seconds, abort=abort)
            if step == min(entry[0] for entry in entries if entry):
                return [
                    entry and PeerAnswer(entry[0], entry[1] if entry[0] == step else None)
                    for entry in entries
                ]

    def exchange_failures(self, failures: Mapping[str, str]) -> dict[str, str]:
        """Send this process's failures, by test id. Return those that only other processes had."""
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


class PeerGroup:
    """The parents of one test under torchrun, each of which starts at most one rank.

    Each calls ``rendezvous`` and then ``gather_results``. One that leaves the test before either
    must call ``report_early_exit``, or the others would wait for it.
    """

    def __init__(self, session: TorchrunSession, test_id: str) -> None:
        self.session = session
        self._start_step = [START_OF_TEST, test_id]
        self._expected_at: str | None = START_OF_TEST
        """The stage at which the others next wait for this parent."""
        _run_counts[test_id] += 1
        name = hashlib.sha256(f"{test_id} {_run_counts[test_id]}".encode()).hexdigest()[:16]
        self.store_file = session.folder / name
        """A path that is the same for all parents on this machine."""

    def rendezvous(self, size: int) -> Rendezvous:
        """Wait until all parents are ready to start ``size`` ranks. Raise if one of them cannot."""
        placement = self.session.placement
        offer = {"size": size, "port": find_free_port(), "prefix": secrets.token_hex(8)}
        absences, offers = self._exchange(self._start_step, [], offer)
        if error := combine_results(absences):
            raise error
        sizes = [offer["size"] for offer in offers]
        if len(set(sizes)) > 1:
            raise UsageError(f"world_size differs from rank to rank: {sizes}. Make it the same.")
        if size > placement.size:
            raise unittest.SkipTest(f"Needs {size} ranks; torchrun started {placement.size}")
        self._expected_at = END_OF_TEST
        return Rendezvous(size, offers[0]["port"], placement, offers[0]["prefix"])

    def gather_results(self, own: list[RankResult], timeout: float) -> list[RankResult]:
        """Send the results of this parent's ranks, and return those of all ranks."""
        abort = any(result.ends_the_test for result in own)
        return self._exchange([END_OF_TEST], own, extra_seconds=timeout, abort=abort)[0]

    def report_early_exit(self, message: RankMessage) -> None:
        """Tell the other parents, if they are waiting for this one, why it leaves the test."""
        rank = self.session.placement.rank
        if self._expected_at == END_OF_TEST:
            text = f"Its parent started it, and then {message.status}:\n{message.text}"
            self.gather_results([_absent(rank, RankStatus.LOST, text)], 0)
        elif self._expected_at == START_OF_TEST:
            self._exchange(self._start_step, [_absent(rank, message.status, message.text)])

    def _exchange(
        self, step: SyncStep, own: list[RankResult], offer: Any = None, **options: Any
    ) -> tuple[list[RankResult], list[Any]]:
        """Send this parent's results and offer, and return those of all the parents.

        An offer is the size, port and store prefix that a parent proposes at the start of a test.
        """
        self._expected_at = None
        value = {"results": [vars(result) for result in own], "offer": offer}
        results, offers = [], []
        for rank, answer in enumerate(self.session.gather(step, value, **options)):
            if answer is None or answer.value is None:
                results.append(self._explain_absence(rank, answer, step))
            else:
                results += map(RankResult.from_json, answer.value["results"])
                offers.append(answer.value["offer"])
        return results, offers

    def _explain_absence(self, rank: int, answer: PeerAnswer | None, step: SyncStep) -> RankResult:
        """Return a result for a rank whose parent is lost, or is at a later step than ``step``."""
        if answer is None:
            seconds = self.session.peer_timeout
            text = f"Its torchrun process has died, or was silent for {seconds} s."
        elif answer.step[0] == START_OF_TEST:
            text = f"Its torchrun process is at {answer.step[1]}."
        else:
            text = "Its torchrun process has ended its run."
        if answer and step == self._start_step:
            return _absent(rank, RankStatus.MISUSE, f"{text} Select the same tests on every rank.")
        return _absent(rank, RankStatus.LOST, text)


def _absent(rank: int, status: RankStatus, text: str) -> RankResult:
    """Return a result in place of the one that a rank cannot give."""
    messages = [RankMessage(status, text), RankMessage(RankStatus.FINISHED)]
    return RankResult(rank, messages, exit_code=0)


class StarNetwork:
    """One node of a network in which every process is connected to rank 0. Messages are JSON.

    Unlike a store, it notices at once when a process dies. Rank 0 alone decides who answered in
    time, so all that remain get the same answers. A process that dies or is late cannot rejoin.
    """

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._peers: dict[int, Connection] = {}
        self._inbox: dict[int, Any] = {}
        self._is_aborted = False

    def accept_peers(self, listener: socket.socket, token: str, seconds: float) -> None:
        """On rank 0: wait for the other ranks, each of which must send the secret ``token``."""
        deadline = time.monotonic() + seconds
        while len(self._peers) < self._size - 1 and wait([listener], deadline - time.monotonic()):
            with listener.accept()[0] as peer, contextlib.suppress(OSError):
                peer.settimeout(_HANDSHAKE_SECONDS)
                with peer.makefile("rb", buffering=0) as stream:
                    sent_token, _, rank = stream.readline(4 * _TOKEN_BYTES).partition(b" ")
                if secrets.compare_digest(sent_token, token.encode()):
                    self._peers[int(rank)] = _as_connection(peer)

    def connect(self, address: tuple[str, int], token: str, seconds: float) -> None:
        """On any other rank: connect to rank 0."""
        with socket.create_connection(address, seconds) as leader:
            leader.sendall(f"{token} {self._rank}\n".encode())
            self._peers[0] = _as_connection(leader)

    def all_gather(self, value: Any, seconds: float, *, abort: bool = False) -> list[Any]:
        """Send ``value``, and return the value of each rank, or None for one that is lost.

        With ``abort``, ``is_aborted`` becomes true on the ranks that have yet to send theirs.
        """
        if abort:
            self._broadcast_abort()
        if self._rank != 0:
            self._send([value])
            seconds *= 2  # Rank 0 may spend its whole timeout waiting for a third rank.
        deadline = time.monotonic() + seconds
        while (late := self._peers.keys() - self._inbox.keys()) and time.monotonic() < deadline:
            self._receive(deadline - time.monotonic())
        for rank in late:
            self._peers.pop(rank).close()
        received, self._inbox, self._is_aborted = self._inbox, {}, False
        if self._rank != 0 and 0 in received:
            return list(received[0])
        received[self._rank] = [value]
        values = [received.get(rank, [None])[0] for rank in range(self._size)]
        if self._rank == 0:
            self._send(values)
        return values

    def is_aborted(self) -> bool:
        """Return whether a rank was lost, or asked to abort, since the last ``all_gather``."""
        self._receive(0)
        return self._is_aborted

    def _broadcast_abort(self) -> None:
        if not self._is_aborted:
            self._is_aborted = True
            self._send(_ABORT)

    def _send(self, message: Any) -> None:
        data = json.dumps(message).encode()
        for peer in self._peers.values():
            with contextlib.suppress(OSError):  # The next read notices that the peer is gone.
                peer.send_bytes(data)

    def _receive(self, seconds: float) -> None:
        pending = {rank: peer for rank, peer in self._peers.items() if rank not in self._inbox}
        ready = wait(list(pending.values()), seconds)
        for rank in [rank for rank, peer in pending.items() if peer in ready]:
            try:
                message = json.loads(self._peers[rank].recv_bytes())
            except (EOFError, OSError):
                self._peers.pop(rank).close()
                message = _ABORT
            if message != _ABORT:
                self._inbox[rank] = message
            elif self._rank == 0:
                self._broadcast_abort()
            else:
                self._is_aborted = True


def _as_connection(peer: socket.socket) -> Connection:
    peer.setblocking(True)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE.items():
        if hasattr(socket, name):
            peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return Connection(peer.detach())
