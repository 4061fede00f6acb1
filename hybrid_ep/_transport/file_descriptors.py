"""Passing file descriptors between the ranks of a host, over abstract Unix sockets.

An abstract socket has no file to leak or collide, but anyone on the host can connect to it. So
nothing is ever sent in reply: a rank connects to each peer to *give* its descriptor, after checking
who is listening, and *takes* one only with the secret that it published in the group's store.
"""

import contextlib
import errno
import hmac
import os
import secrets
import selectors
import socket
import struct
import time
from collections.abc import Iterator
from typing import TypedDict

from .threads import Event, Thread

_MESSAGE = struct.Struct("32si")  # the receiver's secret, the sender's rank
_CREDENTIALS = struct.Struct("iII")  # struct ucred
_MOST_SILENT = 64  # connections that are kept open at once
_FEW = 8  # more descriptors than any one step opens and closes again
_STARTING_SECONDS = 1.0  # for a thread whose start was interrupted, and which may yet run


class Address(TypedDict):
    name: str
    secret: str
    pid: int
    pid_namespace: int


class Inbox:
    """Receives one descriptor from each peer. Closing it closes them.

    A thread takes connections from the start, or strangers could fill the socket's queue.
    """

    def __init__(self) -> None:
        self.address = Address(
            name=f"hybrid_ep.{secrets.token_hex(16)}",
            secret=secrets.token_hex(16),
            pid=os.getpid(),
            pid_namespace=_pid_namespace(),
        )
        self.is_starved = False  # the process had no descriptor to take one with
        self._descriptors: dict[int, int] = {}
        self._arrived = Event()
        with contextlib.ExitStack() as undo:
            self._listener = undo.enter_context(
                socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            )
            self._listener.bind("\0" + self.address["name"])
            self._listener.listen(socket.SOMAXCONN)
            self._listener.setblocking(False)
            self._stop, self._stopped = socket.socketpair()
            self._thread = Thread("inbox", self._serve)
            undo.callback(self.close)
            self._thread.start()
            undo.pop_all()

    def collect(self, ranks: set[int], timeout: float) -> dict[int, int]:
        """The descriptors that came from `ranks` in time, by rank."""
        deadline = time.monotonic() + timeout
        while not (self.is_starved or ranks <= self._descriptors.keys()):
            if not self._arrived.wait(deadline - time.monotonic()):
                break
            self._arrived.clear()
        return {rank: self._descriptors[rank] for rank in ranks if rank in self._descriptors}

    def close(self) -> None:
        with contextlib.suppress(OSError):  # it was closed before
            self._stop.send(b"!")
        self._thread.join(None if self._thread.is_alive() else _STARTING_SECONDS)
        for end in (self._listener, self._stop, self._stopped):
            end.close()
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def _serve(self) -> None:
        silent: list[socket.socket] = []
        with selectors.PollSelector() as selector:

            def finish(connection: socket.socket) -> None:
                selector.unregister(connection)
                silent.remove(connection)
                with connection, contextlib.suppress(OSError):
                    # From here a peer's message has either come, or fails and is sent again.
                    connection.shutdown(socket.SHUT_RD)
                    self._take(connection)

            selector.register(self._listener, selectors.EVENT_READ)
            selector.register(self._stopped, selectors.EVENT_READ)
            while self._stopped not in (ready := [key.fileobj for key, _ in selector.select()]):
                for connection in [each for each in silent if each in ready]:
                    finish(connection)
                try:
                    if self._listener in ready:
                        silent.append(self._listener.accept()[0])
                        selector.register(silent[-1], selectors.EVENT_READ)
                except OSError as error:
                    if error.errno in (errno.EMFILE, errno.ENFILE):
                        selector.unregister(self._listener)
                        self._starve()
                if len(silent) > _MOST_SILENT:
                    finish(silent[0])
            for connection in silent:
                connection.close()

    def _take(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        message, descriptors, flags, _ = socket.recv_fds(connection, _MESSAGE.size, 1)
        if len(message) == _MESSAGE.size:
            secret, rank = _MESSAGE.unpack(message)
            genuine = hmac.compare_digest(secret, self.address["secret"].encode())
            if genuine and flags & socket.MSG_CTRUNC:
                self._starve()
            elif genuine and descriptors and rank not in self._descriptors:
                self._descriptors[rank] = descriptors.pop()
                self._arrived.set()
        for descriptor in descriptors:
            os.close(descriptor)

    def _starve(self) -> None:
        self.is_starved = True
        self._arrived.set()


def are_short() -> bool:
    """Whether this process is about to run out of file descriptors."""
    with contextlib.ExitStack() as opened:
        try:
            for _ in range(_FEW):
                opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        except OSError:
            return True
    return False


def give(descriptor: int, rank: int, address: Address, timeout: float) -> None:
    """Leaves a descriptor in a peer's inbox. Raises OSError if the peer is not on this host."""
    message = _MESSAGE.pack(address["secret"].encode(), rank)
    deadline = time.monotonic() + min(timeout, 60.0)
    while True:
        try:
            with _connect(address, timeout) as connection:
                socket.send_fds(connection, [message], [descriptor])
                return
        except (BlockingIOError, BrokenPipeError, ConnectionResetError):
            # Strangers are crowding the inbox.
            if time.monotonic() > deadline:
                raise
            time.sleep(1e-3)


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
