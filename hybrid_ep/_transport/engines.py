"""What moves bytes along a rail: torch.distributed, on a communicator that nobody else uses.

The communicators are made directly on a store. `new_group` would need the whole job to take part.
"""

import contextlib
import ctypes
import os
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from .._core.config import Config
from .._core.torch_private import set_nccl_timeout, shut_down
from .store import StoreLost, call

# Timeouts are the watchdog's. Torch's own would end the process, or could not name the culprit.
_NEVER = timedelta(days=10)
# For gloo's sockets, once every peer has given its address. Nothing else can end that wait.
_SOCKET_TIME = timedelta(seconds=3)


class Engine(Protocol):
    """All-to-all transfers of bytes among a rail, in node order. Failures are RuntimeError."""

    def connect(self, source: Tensor, target: Tensor) -> None:
        """Collective. May block for good, so it is called on a thread of its own. It may try a
        transfer between these two."""

    def start(self, source: Tensor, target: Tensor, sent: list[int], received: list[int]) -> Any:
        """Follows the steps so far, and runs beside later ones. Empty lists mean equal parts."""

    def finish(self, transfer: Any, stopped: Callable[[], object]) -> None:
        """Later steps follow the transfer, unless `stopped()`."""

    def abort(self) -> None:
        """From another thread: ends every transfer, finished or not, even that of `connect`."""

    def close(self) -> None:
        """From another thread: lets what has been sent arrive."""


class GlooEngine:
    def __init__(self, store: dist.Store, shared_store: dist.Store, config: Config) -> None:
        """Both have the same keys, but the first is held up while gloo waits for a peer."""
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

    def start(self, source: Tensor, target: Tensor, sent: list[int], received: list[int]) -> Any:
        if (group := self._group) is None:
            raise RuntimeError("the communicator was aborted")
        # Copies, since gloo may still be at work on a failed transfer when the window is unmapped.
        arriving = torch.empty_like(target)
        return group.alltoall_base(arriving, source.clone(), received, sent), arriving, target

    def finish(self, transfer: Any, stopped: Callable[[], object]) -> None:
        work, arriving, target = transfer
        pause = 1e-5
        # Polling, so that Ctrl-C is heard.
        while not work.is_completed():
            if stopped():
                return
            time.sleep(pause)
            pause = min(1.5 * pause, 1e-3)
        work.wait()
        target.copy_(arriving)

    def abort(self) -> None:
        if self._group is None:
            if gathered := self._store:
                gathered.call_off(self._shared_store)
            return
        # Gloo has no abort, but a receive that times out fails every connection.
        for node in set(range(self._config.nodes)) - {self._config.node}:
            with contextlib.suppress(RuntimeError):
                nothing = torch.empty(1, device="cpu")
                self._group.recv([nothing], node, 0).wait(timedelta(milliseconds=1))
        self.close()

    def close(self) -> None:
        self._group = self._store = None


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

    def call_off(self, same_keys: Any) -> None:  # torch's stubs lack `multi_set`
        """From another thread: makes `get` raise, now or after the next `set`."""
        keys = [f"all/{number}" for number in range(1, self._sets + 2)]
        with contextlib.suppress(StoreLost):
            call(lambda: same_keys.multi_set(keys, [""] * len(keys)), deadline=0)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        """`get` waits."""

    def clone(self) -> dist.Store:
        return self


class NcclEngine:
    def __init__(self, store: dist.Store, config: Config) -> None:
        self._config = config
        self._captured = self._launched = False
        options = dist.ProcessGroupNCCL.Options()
        set_nccl_timeout(options, _NEVER)
        options.is_high_priority_stream = True
        with _errors_left_to_us():
            self._group: Any = dist.ProcessGroupNCCL(store, config.node, config.nodes, options)

    def connect(self, source: Tensor, target: Tensor) -> None:
        """NCCL connects at the first transfer, and makes the host wait for its peers to do so."""
        self._adopt_thread()
        # Allocate nothing here: torch would keep a block of its cache for this stream.
        group, stream = self._group, torch.cuda.Stream()
        with torch.cuda.stream(stream):
            self.start(source, target, [], []).wait()
        self._launched = True
        if self._group is None:
            group.abort()  # which was asked for too soon
        stream.synchronize()

    def start(self, source: Tensor, target: Tensor, sent: list[int], received: list[int]) -> Any:
        if (group := self._group) is None:
            raise RuntimeError("the communicator was aborted")
        self._captured |= torch.cuda.is_current_stream_capturing()
        return group.alltoall_base(target, source, received, sent)

    def finish(self, transfer: Any, stopped: Callable[[], object]) -> None:
        transfer.wait()  # the stream waits, not the host

    def abort(self) -> None:
        self._adopt_thread()
        group, self._group = self._group, None
        # Before that, it would wait for NCCL to connect.
        if self._launched:
            group.abort()

    def close(self) -> None:
        self._adopt_thread()
        group, self._group = self._group, None
        if self._captured:
            # NCCL would wait for the graphs to go, usually until the interpreter is stopping, and
            # a thread that comes back then aborts the process. So it is never destroyed.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
        else:
            shut_down(group)

    def _adopt_thread(self) -> None:
        """A new thread is on GPU 0, and would leave a context there."""
        torch.cuda.set_device(self._config.device)


@contextlib.contextmanager
def _errors_left_to_us() -> Iterator[None]:
    """Torch takes these only from the environment, once for each communicator. By default a lost
    peer stalls the communicator for a minute, and then ends the process."""
    names = ["ASYNC_ERROR_HANDLING", "BLOCKING_WAIT", "DESYNC_DEBUG", "ENABLE_MONITORING"]
    names += ["WAIT_TIMEOUT_DUMP_MILSEC"]
    before = {name: os.environ.get(name) for name in (f"TORCH_NCCL_{name}" for name in names)}
    os.environ.update(dict.fromkeys(before, "0"))
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
