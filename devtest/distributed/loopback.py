"""Keeping the sockets of ranks that share a machine off the network.

torch's stores and back ends ask for no password, and some unpickle what they receive.
Importing this module does not import torch.
"""

import contextlib
import functools
import ipaddress
import os
import socket
import sys
from collections.abc import Callable
from typing import Any

from devtest._base import settings

ADDRESS = "127.0.0.1"

_INTERFACE_KEYS = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME")
_INTERFACE = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
_STORE_OPTIONS = (
    *("world_size", "is_master", "timeout", "wait_for_workers", "multi_tenant"),
    *("master_listen_fd", "use_libuv"),
)


def confine_rank() -> None:
    """Have this process's stores and back ends listen on loopback, unless told of another place."""
    import torch.distributed as dist

    if _INTERFACE is None or not dist.is_available():
        return
    for key in _INTERFACE_KEYS:
        os.environ[key] = settings.text(key) or _INTERFACE
    # The class itself stays, since `isinstance` must hold for the stores that torch returns.
    dist.TCPStore.__init__ = _on_loopback(dist.TCPStore.__init__)  # type: ignore[method-assign]


def store_listener(host: str, port: int) -> dict[str, Any]:
    """Return the arguments that make a ``TCPStore`` listen on ``host`` alone, if that is loopback.

    Left to itself, a store listens on every interface, whatever its host. If the port is taken,
    it is left to itself, to share the server of an earlier store or to raise its usual error.
    """
    with contextlib.suppress(OSError, OverflowError):
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        family, *_, (address, *_) = min(found)  # IPv4 if there is a choice.
        if _INTERFACE and ipaddress.ip_address(address).is_loopback:
            listener = socket.create_server(
                (address, port), family=family, backlog=socket.SOMAXCONN
            )
            return {"port": listener.getsockname()[1], "master_listen_fd": listener.detach()}
    return {"port": port}


def _on_loopback(initialize: Callable[..., None]) -> Any:
    @functools.wraps(initialize)
    def __init__(self: object, host_name: str, port: int, *args: Any, **kwargs: Any) -> None:
        options = dict(zip(_STORE_OPTIONS, args, strict=False), **kwargs)
        if options.get("is_master") and options.get("master_listen_fd") is None:
            initialize(self, host_name, **options | store_listener(host_name, port))
        else:
            initialize(self, host_name, port, *args, **kwargs)

    return __init__
