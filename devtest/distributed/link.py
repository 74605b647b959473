"""Connections between the processes of a torchrun launch, through which they keep in step."""

import contextlib
import json
import secrets
import socket
import time
from multiprocessing.connection import Connection, wait
from typing import Any

_ALARM = "alarm"
_TOKEN_BYTES = 16
_GREETING_SECONDS = 10
# A machine that loses power closes nothing. With these, the kernel notices in half a minute.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}


class Link:
    """One process's end of a star, with rank 0 at its centre. Messages are JSON.

    Rank 0 alone decides who answered in time, so all who remain get the same answers. A process
    that dies or is late is lost for good.
    """

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._peers: dict[int, Connection] = {}
        self._inbox: dict[int, Any] = {}
        self._alarmed = False

    def admit(self, listener: socket.socket, token: str, seconds: float) -> None:
        """On rank 0: wait for the others, each of whom proves itself with ``token``."""
        deadline = time.monotonic() + seconds
        while len(self._peers) < self._size - 1 and wait([listener], deadline - time.monotonic()):
            with listener.accept()[0] as peer, contextlib.suppress(OSError):
                peer.settimeout(_GREETING_SECONDS)
                with peer.makefile("rb", buffering=0) as stream:
                    shown, _, rank = stream.readline(4 * _TOKEN_BYTES).partition(b" ")
                if secrets.compare_digest(shown, token.encode()):
                    self._peers[int(rank)] = _connection(peer)

    def dial(self, address: tuple[str, int], token: str, seconds: float) -> None:
        """On any other rank: connect to rank 0."""
        with socket.create_connection(address, seconds) as leader:
            leader.sendall(f"{token} {self._rank}\n".encode())
            self._peers[0] = _connection(leader)

    def exchange(self, value: Any, seconds: float, *, urgent: bool = False) -> list[Any]:
        """Give ``value``, and return what each rank gave, or None for one that is lost.

        An ``urgent`` value alarms those who have yet to give theirs.
        """
        if urgent:
            self._raise_alarm()
        if self._rank:
            self._send([value])
            seconds *= 2  # Rank 0 may spend its own time waiting for a third.
        deadline = time.monotonic() + seconds
        while (late := self._peers.keys() - self._inbox.keys()) and time.monotonic() < deadline:
            self._receive(deadline - time.monotonic())
        for rank in late:
            self._peers.pop(rank).close()
        given, self._inbox, self._alarmed = self._inbox, {}, False
        if self._rank and 0 in given:
            return list(given[0])
        given[self._rank] = [value]
        values = [given.get(rank, [None])[0] for rank in range(self._size)]
        if not self._rank:
            self._send(values)
        return values

    def is_alarmed(self) -> bool:
        """Say whether, since the last exchange, a rank was lost or gave an urgent value."""
        self._receive(0)
        return self._alarmed

    def _raise_alarm(self) -> None:
        if not self._alarmed:
            self._alarmed = True
            self._send(_ALARM)

    def _send(self, message: Any) -> None:
        data = json.dumps(message).encode()
        for peer in self._peers.values():
            with contextlib.suppress(OSError):  # The next read finds the loss.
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
                message = _ALARM
            if message != _ALARM:
                self._inbox[rank] = message
            elif self._rank:
                self._alarmed = True
            else:
                self._raise_alarm()


def listen(*, loopback: str | None) -> tuple[socket.socket, str]:
    """Return a listener, on the address ``loopback`` or else on all, and a token for callers."""
    if loopback is not None:
        family = socket.AF_INET6 if ":" in loopback else socket.AF_INET
        listener = socket.create_server((loopback, 0), family=family, backlog=socket.SOMAXCONN)
    else:
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        listener = socket.create_server(
            ("", 0), family=family, dualstack_ipv6=both, backlog=socket.SOMAXCONN
        )
    return listener, secrets.token_hex(_TOKEN_BYTES)


def _connection(peer: socket.socket) -> Connection:
    peer.setblocking(True)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE.items():
        if hasattr(socket, name):
            peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return Connection(peer.detach())
