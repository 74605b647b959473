"""Where the ranks of one test find each other, and how their sockets are kept on loopback.

Importing this module does not import torch.
"""

import contextlib
import functools
import ipaddress
import os
import socket
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

from devtest._base import settings

_LOOPBACK = "127.0.0.1"
_INTERFACE_KEYS = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME")
_LOOPBACK_INTERFACE = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
_TCP_STORE_PARAMETERS = (
    *("world_size", "is_master", "timeout", "wait_for_workers", "multi_tenant"),
    *("master_listen_fd", "use_libuv"),
)


class TorchrunPlacement(NamedTuple):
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
        return _LOOPBACK if is_local else None


@dataclass(frozen=True)
class Rendezvous:
    """The number of ranks in a test, and where they meet."""

    size: int
    port: int
    """A port for ``env://``, which was free on rank 0's machine."""
    placement: TorchrunPlacement | None = None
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

    def configure_rank(self, rank: int, file_name: str) -> None:
        """Set up ``env://`` and the file store. Each rank calls this before any user code."""
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(self.size))
        if (placement := self.placement) is None:
            confine_to_loopback()
            os.environ.setdefault("MASTER_ADDR", _LOOPBACK)
            os.environ.setdefault("MASTER_PORT", str(self.port))
            return
        local_size = min(placement.local_size, self.size - (placement.rank - placement.local_rank))
        spans_machines = local_size < self.size
        loopback = placement.loopback_address if spans_machines else _LOOPBACK
        if loopback:
            confine_to_loopback()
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


def _redirect_file_store(shared: str, placement: TorchrunPlacement, prefix: str) -> None:
    """Have a ``FileStore`` on ``shared`` use torchrun's store, since machines share no files."""
    import torch.distributed as dist

    from devtest._compat import torch_distributed

    real_class = dist.FileStore

    class FileStore(real_class):  # type: ignore[misc, valid-type]
        def __new__(cls, file_name: str, world_size: int = -1) -> Any:
            if not file_name.startswith(shared):
                return real_class(file_name, world_size)
            store = dist.TCPStore(placement.host, placement.port)
            return dist.PrefixStore(f"{prefix}/{file_name.removeprefix(shared)}", store)

    torch_distributed.replace_file_store(FileStore)


def confine_to_loopback() -> None:
    """Have this process's stores and back ends listen on loopback, unless given another address.

    They have no authentication, and some unpickle what they receive.
    """
    import torch.distributed as dist

    if _LOOPBACK_INTERFACE is None or not dist.is_available():
        return
    for key in _INTERFACE_KEYS:
        os.environ[key] = settings.env_text(key) or _LOOPBACK_INTERFACE
    initialize = dist.TCPStore.__init__

    @functools.wraps(initialize)
    def __init__(self: Any, host_name: str, port: int, *args: Any, **kwargs: Any) -> None:
        options = dict(zip(_TCP_STORE_PARAMETERS, args, strict=False), **kwargs)
        if options.get("is_master") and options.get("master_listen_fd") is None:
            initialize(self, host_name, **options | store_listener(host_name, port))
        else:
            initialize(self, host_name, port, *args, **kwargs)

    # The class itself stays, since `isinstance` must hold for the stores that torch returns.
    dist.TCPStore.__init__ = __init__  # type: ignore[method-assign]


def store_listener(host: str, port: int) -> dict[str, Any]:
    """Return the arguments that make a ``TCPStore`` listen on ``host`` alone, if that is loopback.

    By default a store listens on every interface, whatever its host. If the port is taken, only
    the port is returned, so the store shares an earlier store's server or raises its usual error.
    """
    with contextlib.suppress(OSError, OverflowError):
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        address = str(min(found)[-1][0])  # IPv4 if there is a choice.
        if _LOOPBACK_INTERFACE and ipaddress.ip_address(address).is_loopback:
            listener = listen(address, port)
            return {"port": listener.getsockname()[1], "master_listen_fd": listener.detach()}
    return {"port": port}


def serve_store_on_loopback() -> Any:
    """Return a ``TCPStore`` on a free port, or None if it could not be kept on loopback."""
    import torch.distributed as dist

    listener = store_listener(_LOOPBACK, 0)
    if "master_listen_fd" not in listener:
        return None
    return dist.TCPStore(_LOOPBACK, is_master=True, wait_for_workers=False, **listener)


def listen(address: str | None, port: int = 0) -> socket.socket:
    """Return a socket that listens on an IP address, or on every interface if it is None."""
    is_dual_stack = address is None and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual_stack or ":" in (address or "") else socket.AF_INET
    return socket.create_server(
        (address or "", port), family=family, dualstack_ipv6=is_dual_stack, backlog=socket.SOMAXCONN
    )
