"""How the ranks of one test find each other, on one machine or on several."""

import importlib
import os
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from devtest._base import settings
from devtest.distributed import loopback
from devtest.distributed.torchrun import Placement
from devtest.torch_names.ports import find_free_port

# Every module from which a test, or torch's handler of file://, takes the class.
_HOMES_OF_FILE_STORE = (
    "torch.distributed",
    "torch.distributed.rendezvous",
    "torch._C._distributed_c10d",
)


@dataclass(frozen=True)
class Meeting:
    """The ranks of a test, and where they meet."""

    size: int
    port: int
    """A port for ``env://``, which was free on rank 0's machine."""
    place: Placement | None = None
    """The parent's place, if torchrun started it."""
    key: str = ""
    """A prefix in torchrun's store that is this test's alone."""

    @classmethod
    def here(cls, size: int) -> "Meeting":
        """Return a meeting of ranks that are all this process's children."""
        return cls(size, find_free_port())

    @property
    def own_ranks(self) -> range:
        """The ranks that this parent starts."""
        if self.place is None:
            return range(self.size)
        return range(self.place.rank, min(self.place.rank + 1, self.size))

    @property
    def local_size(self) -> int:
        """The number of ranks on this machine."""
        if self.place is None:
            return self.size
        return min(self.place.local_size, self.size - (self.place.rank - self.place.local_rank))

    @property
    def loopback_address(self) -> str | None:
        """A loopback address by which every rank can reach rank 0, if there is one."""
        if self.place and self.local_size < self.size:
            return self.place.loopback_address
        return loopback.ADDRESS

    def local_rank(self, rank: int) -> int:
        return self.place.local_rank if self.place else rank

    def threads_per_rank(self) -> int | None:
        """In the parent: share out its threads, unless the test has since set a variable."""
        own = torch.get_num_threads()
        if settings.text("OMP_NUM_THREADS") not in ("", str(own)):
            return None
        return max(1, own // max(1, len(self.own_ranks)))

    def enter(self, rank: int, file_name: str) -> None:
        """In a rank, before any of the user's code: make ``env://`` and ``file_name`` work."""
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(self.size))
        if self.loopback_address:
            loopback.confine_rank()
        if self.place is None:
            os.environ.setdefault("MASTER_ADDR", loopback.ADDRESS)
            os.environ.setdefault("MASTER_PORT", str(self.port))
            return
        # Rank 0 hosts a new store, since torchrun's own holds the keys of earlier tests.
        os.environ.update(
            MASTER_ADDR=self.loopback_address or self.place.host,
            MASTER_PORT=str(self.port),
            TORCHELASTIC_USE_AGENT_STORE="False",
            LOCAL_RANK=str(self.place.local_rank),
            LOCAL_WORLD_SIZE=str(self.local_size),
        )
        if self.local_size < self.size:
            _redirect_file_store(file_name, self.place, self.key)


def _redirect_file_store(shared: str, place: Placement, key: str) -> None:
    """Machines share no file, so a ``FileStore`` on ``shared`` becomes part of torchrun's store."""
    on_disk = dist.FileStore

    class FileStore(on_disk):  # type: ignore[misc, valid-type]
        def __new__(cls, file_name: str, world_size: int = -1) -> Any:
            if not file_name.startswith(shared):
                return on_disk(file_name, world_size)
            store = dist.TCPStore(place.host, place.port)
            return dist.PrefixStore(f"{key}/{file_name.removeprefix(shared)}", store)

    for home in _HOMES_OF_FILE_STORE:
        vars(importlib.import_module(home))["FileStore"] = FileStore
