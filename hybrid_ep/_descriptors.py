"""Passing file descriptors between the ranks of a host, over abstract Unix sockets.

An abstract socket has no file to leak or collide, but anyone on the host can connect to it. So
nothing is ever sent in reply: a rank connects to each peer to *give* its descriptor, after checking
who is listening, and *takes* one only with the secret that it published in the group's store.
"""

from __future__ import annotations

import contextlib
import hmac
import os
import secrets
import selectors
import socket
import struct
import time
from collections.abc import Iterator
from typing import TypedDict

_MESSAGE = struct.Struct("32si")  # the receiver's secret, the sender's rank
_CREDENTIALS = struct.Struct("iII")  # struct ucred


class Address(TypedDict):
    name: str
    secret: str
    pid: int
    pid_namespace: int


class Inbox:
    """Receives one descriptor from each peer. Closing it closes them."""

    def __init__(self) -> None:
        self.address = Address(
            name=f"hybrid_ep.{secrets.token_hex(16)}",
            secret=secrets.token_hex(16),
            pid=os.getpid(),
            pid_namespace=_pid_namespace(),
        )
        self._descriptors: dict[int, int] = {}
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind("\0" + self.address["name"])
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)

    def collect(self, ranks: set[int], timeout: float) -> dict[int, int]:
        """The descriptors that came from `ranks` in time, by rank."""
        deadline = time.monotonic() + timeout
        with selectors.DefaultSelector() as selector, contextlib.ExitStack() as connections:
            selector.register(self._listener, selectors.EVENT_READ)
            while ranks - self._descriptors.keys() and (left := deadline - time.monotonic()) > 0:
                for key, _ in selector.select(min(left, 1.0)):
                    if key.data is None:
                        connection = connections.enter_context(self._listener.accept()[0])
                        selector.register(connection, selectors.EVENT_READ, connection)
                    else:
                        selector.unregister(key.data)
                        with key.data, contextlib.suppress(ConnectionError):
                            self._take(key.data, ranks)
        return self._descriptors

    def close(self) -> None:
        self._listener.close()
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def _take(self, connection: socket.socket, ranks: set[int]) -> None:
        message, descriptors, _, _ = socket.recv_fds(connection, _MESSAGE.size, 1)
        if len(message) == _MESSAGE.size and descriptors:
            secret, rank = _MESSAGE.unpack(message)
            genuine = hmac.compare_digest(secret, self.address["secret"].encode())
            if genuine and rank in ranks and rank not in self._descriptors:
                self._descriptors[rank] = descriptors.pop()
        for descriptor in descriptors:
            os.close(descriptor)


def give(descriptor: int, rank: int, address: Address, timeout: float) -> None:
    """Leaves a descriptor in a peer's inbox. Raises OSError if the peer is not on this host."""
    with _connect(address, timeout) as connection:
        socket.send_fds(connection, [_MESSAGE.pack(address["secret"].encode(), rank)], [descriptor])


@contextlib.contextmanager
def _connect(address: Address, timeout: float) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.settimeout(min(timeout, 60.0))
        connection.connect("\0" + address["name"])
        credentials = connection.getsockopt(
            socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
        )
        pid, uid, _ = _CREDENTIALS.unpack(credentials)
        # Process ids can be compared only within one namespace, and a sandbox may not report them.
        comparable = address["pid_namespace"] == _pid_namespace() and pid not in (0, os.getpid())
        if uid != os.geteuid() or (comparable and pid != address["pid"]):
            raise PermissionError(f"its socket belongs to another process (pid {pid}, uid {uid})")
        yield connection


def _pid_namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino
