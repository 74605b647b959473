"""How the ranks of one test find each other, and how their parents agree on it under torchrun."""

import collections
import hashlib
import os
import secrets
import unittest
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from devtest._base import settings
from devtest._compat import torch_distributed
from devtest.distributed import sockets
from devtest.distributed.results import RankMessage, RankResult, RankStatus, combine_results
from devtest.distributed.torchrun import (
    END_OF_TEST,
    START_OF_TEST,
    PeerAnswer,
    Placement,
    TorchrunSession,
)
from devtest.errors import UsageError
from devtest.torch_names.helpers import find_free_port

__unittest = __tracebackhide__ = True

_run_counts: collections.Counter[str] = collections.Counter()


@dataclass(frozen=True)
class Rendezvous:
    """The number of ranks in a test, and where they meet."""

    size: int
    port: int
    """A port for ``env://``, which was free on rank 0's machine."""
    placement: Placement | None = None
    """The parent's placement if torchrun started it. Otherwise all ranks are its children."""
    store_prefix: str = ""
    """A prefix in torchrun's store that no other test uses."""

    @property
    def own_ranks(self) -> range:
        """The ranks that this parent starts."""
        if self.placement is None:
            return range(self.size)
        return range(self.placement.rank, min(self.placement.rank + 1, self.size))

    def local_rank(self, rank: int) -> int:
        return self.placement.local_rank if self.placement else rank

    def threads_per_rank(self) -> int | None:
        """In the parent: divide its threads among its ranks, unless the test has set a number."""
        threads = torch.get_num_threads()
        if settings.text("OMP_NUM_THREADS") not in ("", str(threads)):
            return None
        return max(1, threads // max(1, len(self.own_ranks)))

    def configure_rank(self, rank: int, file_name: str) -> None:
        """In a rank, before any of the user's code: make ``env://`` and ``file_name`` work."""
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(self.size))
        if (placement := self.placement) is None:
            sockets.confine_to_loopback()
            os.environ.setdefault("MASTER_ADDR", sockets.LOOPBACK)
            os.environ.setdefault("MASTER_PORT", str(self.port))
            return
        local_size = min(placement.local_size, self.size - (placement.rank - placement.local_rank))
        spans_machines = local_size < self.size
        loopback = placement.loopback_address if spans_machines else sockets.LOOPBACK
        if loopback:
            sockets.confine_to_loopback()
        # Rank 0 hosts a new store, since torchrun's own holds the keys of earlier tests.
        os.environ.update(
            MASTER_ADDR=loopback or placement.host,
            MASTER_PORT=str(self.port),
            TORCHELASTIC_USE_AGENT_STORE="False",
            LOCAL_RANK=str(placement.local_rank),
            LOCAL_WORLD_SIZE=str(local_size),
        )
        if spans_machines:
            _redirect_file_store(file_name, placement, self.store_prefix)


def _redirect_file_store(shared: str, placement: Placement, prefix: str) -> None:
    """Have a ``FileStore`` on ``shared`` use torchrun's store, since machines share no files."""
    real_class = dist.FileStore

    class FileStore(real_class):  # type: ignore[misc, valid-type]
        def __new__(cls, file_name: str, world_size: int = -1) -> Any:
            if not file_name.startswith(shared):
                return real_class(file_name, world_size)
            store = dist.TCPStore(placement.host, placement.port)
            return dist.PrefixStore(f"{prefix}/{file_name.removeprefix(shared)}", store)

    torch_distributed.replace_file_store(FileStore)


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
        """Return once all parents are ready to start ``size`` ranks, or raise why some are not."""
        placement, self._expected_at = self.session.placement, None
        offer = {"size": size, "port": find_free_port(), "prefix": secrets.token_hex(8)}
        answers = self.session.gather(self._start_step, offer)
        if error := combine_results(list(self._absences(answers))):
            raise error
        offers = [answer.value for answer in answers if answer]
        sizes = [offer["size"] for offer in offers]
        if len(set(sizes)) > 1:
            raise UsageError(f"world_size differs from rank to rank: {sizes}. Make it the same.")
        if size > placement.size:
            raise unittest.SkipTest(f"Needs {size} ranks; torchrun started {placement.size}")
        self._expected_at = END_OF_TEST
        return Rendezvous(size, offers[0]["port"], placement, offers[0]["prefix"])

    def gather_results(self, own: list[RankResult], timeout: float) -> list[RankResult]:
        """Send the results of this parent's ranks, and return those of all ranks."""
        self._expected_at = None
        answers = self.session.gather(
            [END_OF_TEST],
            [vars(result) for result in own],
            extra_seconds=timeout,
            abort=any(result.has_aborted for result in own),
        )
        results = []
        for rank, answer in enumerate(answers):
            if answer is None or answer.value is None:
                results.append(_absent(rank, RankStatus.LOST, self._explain_absence(answer)))
            else:
                results += map(RankResult.from_json, answer.value)
        return results

    def report_early_exit(self, message: RankMessage) -> None:
        """Tell the other parents, if they are waiting for this one, why it leaves the test."""
        if self._expected_at == END_OF_TEST:
            text = f"Its parent started it, and then {message.status}:\n{message.text}"
            self.gather_results([_absent(self.session.placement.rank, RankStatus.LOST, text)], 0)
        elif self._expected_at == START_OF_TEST:
            self._expected_at = None
            self.session.gather(self._start_step, {"early_exit": message})

    def _absences(self, answers: list[PeerAnswer | None]) -> Iterator[RankResult]:
        """Yield a result for each rank whose parent will not start the test."""
        for rank, answer in enumerate(answers):
            if answer is None:
                yield _absent(rank, RankStatus.LOST, self._explain_absence(answer))
            elif answer.value is None:
                advice = f"{self._explain_absence(answer)} Select the same tests on every rank."
                yield _absent(rank, RankStatus.MISUSE, advice)
            elif "early_exit" in answer.value:
                status, text, _ = answer.value["early_exit"]
                yield _absent(rank, RankStatus(status), text)

    def _explain_absence(self, answer: PeerAnswer | None) -> str:
        if answer is None:
            seconds = self.session.peer_timeout
            return f"Its torchrun process has died, or was silent for {seconds} s."
        if answer.step[0] == START_OF_TEST:
            return f"Its torchrun process is at {answer.step[1]}."
        return "Its torchrun process has ended its run."


def _absent(rank: int, status: RankStatus, text: str) -> RankResult:
    """Return a result in place of the one that a rank cannot give."""
    messages = [RankMessage(status, text), RankMessage(RankStatus.FINISHED)]
    return RankResult(rank, messages, exit_code=0)
