"""Sockets: keeping torch's on the loopback interface, and connecting torchrun's processes.

Importing this module does not import torch.
"""

import contextlib
import functools
import ipaddress
import json
import os
import secrets
import socket
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

from devtest._base import settings

LOOPBACK = "127.0.0.1"

_INTERFACE_KEYS = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME")
_LOOPBACK_INTERFACE = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
_TCP_STORE_PARAMETERS = (
    *("world_size", "is_master", "timeout", "wait_for_workers", "multi_tenant"),
    *("master_listen_fd", "use_libuv"),
)

_ABORT = "abort"
_TOKEN_BYTES = 16
_HANDSHAKE_SECONDS = 10
# A machine that loses power closes no socket. With these, the kernel notices in half a minute.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}


def confine_to_loopback() -> None:
    """Have this process's stores and back ends listen on loopback, unless given another address.

    They ask for no password, and some unpickle what they receive.
    """
    import torch.distributed as dist

    if _LOOPBACK_INTERFACE is None or not dist.is_available():
        return
    for key in _INTERFACE_KEYS:
        os.environ[key] = settings.text(key) or _LOOPBACK_INTERFACE
    # The class itself stays, since `isinstance` must hold for the stores that torch returns.
    dist.TCPStore.__init__ = _on_loopback(dist.TCPStore.__init__)  # type: ignore[method-assign]


def _on_loopback(initialize: Callable[..., None]) -> Any:
    @functools.wraps(initialize)
    def __init__(self: object, host_name: str, port: int, *args: Any, **kwargs: Any) -> None:
        options = dict(zip(_TCP_STORE_PARAMETERS, args, strict=False), **kwargs)
        if options.get("is_master") and options.get("master_listen_fd") is None:
            initialize(self, host_name, **options | store_listener(host_name, port))
        else:
            initialize(self, host_name, port, *args, **kwargs)

    return __init__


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


def listen(address: str | None, port: int = 0) -> socket.socket:
    """Return a socket that listens on an IP address, or on every interface if it is None."""
    is_dual_stack = address is None and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual_stack or ":" in (address or "") else socket.AF_INET
    return socket.create_server(
        (address or "", port), family=family, dualstack_ipv6=is_dual_stack, backlog=socket.SOMAXCONN
    )


def new_token() -> str:
    """Return a secret by which the processes of a ``StarNetwork`` identify themselves."""
    return secrets.token_hex(_TOKEN_BYTES)


class StarNetwork:
    """One process's end of a network in which each is connected to rank 0. Messages are JSON.

    Unlike a store, it notices at once when a process dies. Rank 0 alone decides who answered in
    time, so all that remain get the same answers. A process that dies or is late cannot rejoin.
    """

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._peers: dict[int, Connection] = {}
        self._inbox: dict[int, Any] = {}
        self._is_aborted = False

    def accept_peers(self, listener: socket.socket, token: str, seconds: float) -> None:
        """On rank 0: wait for the other ranks, each of which must send ``token``."""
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
        """Say whether a rank was lost, or asked to abort, since the last ``all_gather``."""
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
        ranks = {peer: rank for rank, peer in self._peers.items() if rank not in self._inbox}
        ready = wait(list(ranks), seconds)
        for peer, rank in ranks.items():
            if peer not in ready:
                continue
            try:
                message = json.loads(peer.recv_bytes())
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
