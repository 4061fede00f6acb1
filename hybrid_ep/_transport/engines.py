"""What moves bytes along a rail, and the CPU's engine. _cuda/engines.py has the GPU's.

A communicator is made directly on a store. `new_group` would need the whole job to take part.
"""

import contextlib
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from .._core.config import Config
from .._core.status import Status
from .store import StoreLost, call

# Timeouts are the watchdog's. Torch's own could not name the culprit.
_NEVER = timedelta(days=10)
# For gloo's sockets, once every peer has given its address. Nothing else can end that wait.
_SOCKET_TIME = timedelta(seconds=3)


class Engine(Protocol):
    """A communicator among a rail, in node order. Failures are RuntimeError."""

    is_one_sided: bool

    def connect(self, source: Tensor, target: Tensor) -> None:
        """Collective. May block for good, so it is called on a thread of its own. It may try a
        transfer of handshakes between these two."""

    def poll(self) -> str | None:
        """From any thread: the first error of a transfer, if one has failed."""

    def abort(self) -> None:
        """From another thread: ends every transfer, finished or not, even that of `connect`."""

    def close(self) -> None:
        """From another thread: lets what has been sent arrive."""


class OneSidedEngine(Engine, Protocol):
    """It puts only to a registered window, which has to be one allocation. `connect` registers."""

    def register(self) -> None:
        """Collective, and may block as `connect` does."""

    def deregister(self) -> None:
        """Once no put is on its way."""


def call_off(store: Any, keys: list[str]) -> None:  # torch's stubs lack `multi_set`
    """Ends any wait for these keys, which then have no value."""
    with contextlib.suppress(StoreLost):
        call(lambda: store.multi_set(keys, [""] * len(keys)), deadline=0)


class GlooEngine:
    """A transfer that fails raises nothing, and leaves anything in its target. It sets
    `status.abort` first, which the next check of a handshake turns into a failure."""

    is_one_sided = False

    def __init__(
        self, store: dist.Store, shared_store: dist.Store, config: Config, status: Status
    ) -> None:
        self._status = status
        self._error: str | None = None
        self._store: Any = _GatheredStore(store, config.nodes)
        self._shared_store = shared_store
        self._config = config
        self._group: Any = None

    def connect(self, source: Tensor, target: Tensor) -> None:
        config, store = self._config, self._store
        # An older torch keeps the first timeout for every transfer.
        can_lift = hasattr(dist.ProcessGroupGloo, "set_timeout")
        limit = _SOCKET_TIME if can_lift else _NEVER
        group = dist.ProcessGroupGloo(store, config.node, config.nodes, limit)
        if can_lift:
            group.set_timeout(_NEVER)
        self._group = group

    def start(
        self, source: Tensor, target: Tensor, sent: Sequence[int] = (), received: Sequence[int] = ()
    ) -> Any:
        """An all-to-all of bytes. With no splits, the parts are equal."""
        if self._is_stopped():
            return None
        with self._noting_errors():
            if (group := self._group) is None:
                raise RuntimeError("the communicator was aborted")
            # Copies: gloo may still be at work on a failed transfer when the window is unmapped.
            arriving = torch.empty_like(target)
            return group.alltoall_base(arriving, source.clone(), received, sent), arriving, target
        return None

    def finish(self, transfer: Any) -> None:
        if transfer is None:
            return
        work, arriving, target = transfer
        pause = 1e-5
        # Polling, so that Ctrl-C is heard.
        while not work.is_completed():
            if self._is_stopped():
                return
            time.sleep(pause)
            pause = min(1.5 * pause, 1e-3)
        with self._noting_errors():
            work.wait()
            target.copy_(arriving)

    def poll(self) -> str | None:
        return self._error

    def abort(self) -> None:
        if self._group is None:
            if gathered := self._store:
                call_off(self._shared_store, gathered.awaited_keys())
            return
        # Gloo has no abort, but a receive that times out fails every connection.
        for node in set(range(self._config.nodes)) - {self._config.node}:
            with contextlib.suppress(RuntimeError):
                nothing = torch.empty(1, device="cpu")
                self._group.recv([nothing], node, 0).wait(timedelta(milliseconds=1))
        self.close()

    def close(self) -> None:
        self._group = self._store = None

    def _is_stopped(self) -> bool:
        return bool(self._status.failure or self._status.abort)

    @contextlib.contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._error = self._error or str(error).strip().partition("\n")[0]
            self._status.abort = 1


class _GatheredStore(dist.Store):
    """Every rank of gloo sets a key, and then asks for each peer's, one by one. Through this, they
    all come in one answer."""

    def __init__(self, store: Any, ranks: int) -> None:
        super().__init__()
        self._store, self._ranks, self._sets, self._answers = store, ranks, 0, 0
        self._values: dict[str, str] = {}

    def set(self, key: str, value: Any) -> None:
        self._sets += 1
        log = f"log/{self._sets}"
        self._store.append(log, f"{key} {value.hex()} ")
        if self._store.add(f"count/{self._sets}", 1) == self._ranks:
            self._store.set(f"all/{self._sets}", self._store.get(log))

    def get(self, key: str) -> bytes:
        while key not in self._values:
            self._answers += 1
            words = self._store.get(f"all/{self._answers}").decode().split()
            if not words:
                raise RuntimeError("the communicator was aborted")
            self._values |= zip(words[::2], words[1::2], strict=True)
        return bytes.fromhex(self._values[key])

    def awaited_keys(self) -> list[str]:
        """What `get` waits for, now or after the next `set`."""
        return [f"all/{number}" for number in range(1, self._sets + 2)]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        """`get` waits."""

    def clone(self) -> dist.Store:
        return self
