"""Whether a buffer can be used, and by whom: one operation at a time, and none after an error."""

from __future__ import annotations

import contextlib
import copy
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.cuda import nvtx
from torch.overrides import has_torch_function

from .._core import torch_private
from .._core.config import Config
from .._core.errors import ABORTED_TEXT, CaptureError, HybridEPError, PeerTimeout, RankMismatch
from .._core.signature import Operation, describe
from .._core.status import Status
from .._transport.rendezvous import Rendezvous
from .backend import Backend
from .internode import Internode

_RANGE_NAMES = {operation: f"hybrid_ep::{operation.name.lower()}" for operation in Operation}


class BufferState:
    def __init__(
        self, config: Config, status: Status, protocol: Backend | Internode, rendezvous: Rendezvous
    ) -> None:
        self.lock = threading.RLock()
        self.on_gpu = config.device.type == "cuda"
        self.suspended = False
        self.closed: str | None = None  # why
        self._final_error: HybridEPError | None = None
        self._config = config
        self._status = status
        self._protocol = protocol
        self._rendezvous = rendezvous

    def close(self) -> None:
        self.closed = "This buffer is closed."

    def close_in_child(self) -> None:
        self.lock = threading.RLock()
        self.closed = "This buffer belongs to the process that this one was forked from."

    def abort(self) -> None:
        """From any thread, without the lock. Ends this rank's waits."""
        self._final_error = HybridEPError(ABORTED_TEXT)
        if isinstance(self._protocol, Internode):
            self._protocol.abort()
        self._status.abort, self._status.aborted_at = 1, time.monotonic()
        self._rendezvous.leave()

    def raise_if_unusable(self) -> None:
        if self.closed or self._final_error or self._status.failure or self.suspended:
            self.raise_if_broken()
            raise HybridEPError("This buffer is suspended. Call resume() first, on every rank.")

    def raise_if_broken(self) -> None:
        if self.closed:
            raise HybridEPError(self.closed)
        if self._final_error is None and self._status.failure:
            error = self._protocol.error()
            # Peers may be waiting on the host, where the barrier's news does not reach them.
            self._rendezvous.leave(error.ranks if isinstance(error, PeerTimeout) else None)
            self._final_error = self._final_error or error
        if self._final_error is not None:
            raise copy.copy(self._final_error)

    @contextlib.contextmanager
    def host_barrier(self, name: str, signature: int = 0) -> Iterator[None]:
        """Around a collective call of the hosts. One that is broken off leaves this rank out of
        step. If it is part of an operation, given by its signature, that is broken off too."""
        try:
            yield
        except (PeerTimeout, RankMismatch) as error:
            self._final_error = copy.copy(error)
            raise
        except (HybridEPError, ValueError):
            raise  # on every rank
        except BaseException as error:
            self._out_of_step(name, error)
            if signature:
                self.break_off(signature, error)
            raise

    @contextlib.contextmanager
    def no_way_back(self) -> Iterator[None]:
        """Within a host barrier, around what leaves the buffer unusable if it fails."""
        try:
            yield
        except HybridEPError as error:
            self._final_error = copy.copy(error)
            raise

    def break_off(self, signature: int, cause: BaseException) -> None:
        """An exception has ended an operation half way, and peers may be waiting for the rest."""
        if self._config.ranks > 1 and not (self._status.failure or isinstance(cause, CaptureError)):
            self._out_of_step(describe(signature), cause)
            self._protocol.leave(signature)
            # The leaving is queued behind the operation's own wait, which may never be answered.
            self._status.abort = 1

    def _out_of_step(self, name: str, cause: BaseException) -> None:
        if self._config.ranks > 1:
            self._final_error = self._final_error or HybridEPError(
                f"{name} was interrupted by {cause!r}, which left {self._config.name} out of "
                "step with its peers. Build a new buffer."
            )
            self._rendezvous.leave()


class OperationScope:
    """One operation's sole use of the buffer, under its name in profilers.

    Dispatch modes see none of it. Selective checkpointing replays torch operations by count, and
    growing the buffer, for one, runs in the forward pass and not in its recomputation.
    """

    __slots__ = ("_name", "_scopes", "_state")

    def __init__(self, state: BufferState, operation: Operation) -> None:
        self._state = state
        self._name = _RANGE_NAMES[operation]
        self._scopes: list[Any] = []

    def __enter__(self) -> None:
        state = self._state
        has_modes = torch_private.count_dispatch_modes()
        if torch.jit.is_tracing() or ((has_modes or has_torch_function((self,))) and _is_make_fx()):
            raise HybridEPError(
                f"{self._name} cannot be traced by make_fx or torch.jit.trace: they do not see its "
                "kernels, and would replay this call's result. Use torch.compile or a CUDA graph."
            )
        state.lock.acquire()
        # Each is entered only when it matters: the device may be idle until the launch.
        if has_modes:
            self._enter(torch_private.without_dispatch_modes())
        if torch_private.is_profiling():
            self._enter(torch_private.profiler_range(self._name))
        if state.on_gpu:
            nvtx.range_push(self._name)
        try:
            state.raise_if_unusable()
        except BaseException:
            self.__exit__(None, None, None)
            raise

    def __exit__(self, _type: object, _error: object, _traceback: object) -> None:
        if self._state.on_gpu:
            nvtx.range_pop()
        while self._scopes:
            self._scopes.pop().__exit__(None, None, None)
        self._state.lock.release()

    def _enter(self, scope: Any) -> None:
        scope.__enter__()
        self._scopes.append(scope)


def _is_make_fx() -> bool:
    """Its module takes a second to import, and nothing can be tracing without it."""
    module = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return module is not None and module.get_proxy_mode() is not None
