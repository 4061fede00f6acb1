"""The group's store, which is slow, is shared by the whole job, and may stop answering.

Torch's calls on it have no timeout and are deaf to Ctrl-C, so each runs on a thread of its own.
Its wait also holds up every other user of the connection, and cannot be called off. So on a
`TCPStore`, which is what large jobs have, a key is waited for on a socket of ours. That is kept
open: the server looks up the name of each new client, and answers nobody meanwhile.
"""

from __future__ import annotations

import contextlib
import select
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from .._core import torch_private
from .threads import TICK_SECONDS, Thread

# A call has this long even if its deadline has passed, as after a pause of the whole process.
_LEAST_SECONDS = 1.0
# Torch's own wait goes on after we have stopped caring, so it is made in parts, each longer.
_LIBRARY_WAIT_SECONDS = 2.0
# A `FileStore` counts its timeout in whole seconds. So the last one is spent asking, this often.
_OVERSHOOT_SECONDS, _ASKING_SECONDS = 1.0, 0.25

T = TypeVar("T")


class StoreLost(Exception):
    """It has failed, or has not answered in time."""


def call(use: Callable[[], T], deadline: float, tick: Callable[[], object] = lambda: None) -> T:
    """What `use` returns. Meanwhile `tick` is called, and may raise."""
    results: list[T] = []
    # Words, not the exception: its traceback would keep the store alive in a cycle.
    errors: list[str] = []

    def attempt() -> None:
        try:
            results.append(use())
        except Exception as error:
            errors.append(str(error).strip().partition("\n")[0] or type(error).__name__)

    deadline = max(deadline, time.monotonic() + _LEAST_SECONDS)
    thread = Thread("store", attempt)
    thread.start()
    while True:
        is_late = time.monotonic() > deadline
        thread.join(TICK_SECONDS)
        if results:
            return results[0]
        if errors or is_late:
            raise StoreLost(errors[0] if errors else "it does not answer")
        tick()


class Store:
    """Some keys of a store, for one thread at a time. `name` must be unique among all jobs: on a
    `TCPStore` it replaces the parent's prefixes, which torch does not reveal."""

    def __init__(self, parent: dist.Store, name: str) -> None:
        root = parent
        while isinstance(root, dist.PrefixStore):
            root = root.underlying_store
        self.address = (root.host, root.port) if isinstance(root, dist.TCPStore) else None
        self._parent: Any = root if self.address else parent
        self._name = name
        self.keys: Any = dist.PrefixStore(name, self._parent)  # its calls may block for good
        self._socket: socket.socket | None = None
        self._awaited: str | None = None  # the key that the socket has asked for, and not had

    def part(self, name: str) -> Store:
        return Store(self._parent, f"{self._name}/{name}")

    def reconnected(self, timeout: float) -> Store:
        """The same keys on a connection that nobody else holds up, if one can be had. May block."""
        with contextlib.suppress(AttributeError, RuntimeError):
            if self.address is None:
                return Store(self._parent.clone(), self._name)
            patience = timedelta(seconds=min(timeout, 1e6))
            return Store(dist.TCPStore(*self.address, timeout=patience), self._name)
        return Store(self._parent, self._name)

    def unobstructed(self, timeout: float) -> Store:
        """As `reconnected`, but a `TCPStore` only if the shared connection is held up."""
        with contextlib.suppress(StoreLost):
            if self.address is not None:
                call(lambda: self.keys.check(["any"]), deadline=0)
                return Store(self._parent, self._name)
        return self.reconnected(timeout)

    def wait(self, key: str, deadline: float, tick: Callable[[], object] = lambda: None) -> bool:
        """Whether the key is there by the deadline. Meanwhile `tick` is called, and may raise."""
        is_listening, start = self.listen(key, deadline, tick), time.monotonic()
        while True:
            is_late = time.monotonic() > deadline
            if is_listening:
                if self.hear(TICK_SECONDS):
                    return True
            elif call(lambda: self._wait_in_library(key, start, deadline), deadline + 1, tick):
                return True
            if is_late:
                return False
            tick()

    def listen(self, key: str, deadline: float, tick: Callable[[], object] = lambda: None) -> bool:
        """Asks to be told once the key is there. False if this store cannot be asked."""
        if self.address is None:
            return False
        if self._awaited == key:
            return True
        if self._awaited is not None:
            self.hang_up()
        request = torch_private.store_wait_request(f"{self._name}/{key}")
        try:
            if self._socket is None:
                self._socket = call(self._connect, deadline, tick)
            self._socket.sendall(request)
        except (OSError, StoreLost):
            # Torch's connection may still work: either end may only be out of file descriptors.
            self.hang_up()
            return False
        self._awaited = key
        return True

    def hear(self, seconds: float) -> bool:
        """After `listen`: whether the key is there within that time."""
        assert self._socket is not None
        answers = select.poll()
        answers.register(self._socket, select.POLLIN)
        if not answers.poll(1e3 * seconds):
            return False
        with contextlib.suppress(OSError):
            if self._socket.recv(1):
                self._awaited = None
                return True
        raise StoreLost("it has closed the connection")

    def hang_up(self) -> None:
        if self._socket is not None:
            self._socket.close()
        self._socket = self._awaited = None

    def _connect(self) -> socket.socket:
        assert self.address is not None
        connection = socket.create_connection(self.address)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.sendall(torch_private.STORE_GREETING)
        return connection

    def _wait_in_library(self, key: str, since: float, deadline: float) -> bool:
        start = time.monotonic()
        seconds = min(deadline - start - _OVERSHOOT_SECONDS, _LIBRARY_WAIT_SECONDS + start - since)
        if seconds < TICK_SECONDS:
            if not (found := self.keys.check([key])):
                time.sleep(min(max(0, deadline - start), _ASKING_SECONDS))
            return bool(found)
        try:
            self.keys.wait([key], timedelta(seconds=seconds))
        except Exception:
            # Each kind of store has its own error for a timeout.
            if time.monotonic() - start < seconds / 2:
                raise
            return False
        return True
