"""Whether a buffer can be used, and by whom: one operation at a time, and none after an error."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Iterator
from typing import Any

import torch

from .._core.config import Settings
from .._core.errors import HybridEPError, PeerTimeout, RankMismatch
from .._core.signature import Operation, describe
from .._core.tables import Tables
from .backend import Backend
from .hops import Hops

_RANGES = {operation: f"hybrid_ep::{operation.name.lower()}" for operation in Operation}


class Gate:
    def __init__(self, settings: Settings, backend: Backend[Any], protocol: Hops) -> None:
        self.backend = backend
        self.on_gpu = settings.device.type == "cuda"
        self.lock = threading.RLock()
        self.unfinished = 0  # the signature of an operation that peers may be waiting on
        self.suspended = False
        self.closed: str | None = None  # why
        self._final_error: HybridEPError | None = None
        self._failure = backend.failure
        self._settings = settings
        self._protocol = protocol

    def raise_if_unusable(self) -> None:
        if self.closed or self._final_error or self._failure.kind or self.suspended:
            self.raise_if_broken()
            raise HybridEPError("This buffer is suspended. Call resume() first, on every rank.")

    def raise_if_broken(self) -> None:
        if self.closed:
            raise HybridEPError(self.closed)
        if self._final_error is not None:
            raise copy.copy(self._final_error)
        if self._failure.kind:
            raise self._protocol.error()

    @contextlib.contextmanager
    def meeting(self, name: str, within: int = 0) -> Iterator[None]:
        """Around a meeting of the hosts. One that is broken off leaves this rank out of step.

        If it is `within` an operation, given by its signature, that is broken off too.
        """
        try:
            yield
        except (PeerTimeout, RankMismatch) as error:
            self._final_error = copy.copy(error)
            raise
        except (HybridEPError, ValueError):
            raise  # on every rank
        except BaseException as error:
            self._out_of_step(name, error)
            self.unfinished = within
            raise

    def break_off(self, cause: object) -> None:
        """An exception has ended an operation half way."""
        signature, self.unfinished = self.unfinished, 0
        if self._settings.ranks > 1 and not self._failure.kind:
            self._out_of_step(describe(signature), cause)
            self._protocol.leave(signature)

    def _out_of_step(self, name: str, cause: object) -> None:
        if self._settings.ranks > 1:
            self._final_error = HybridEPError(
                f"{name} was interrupted by {cause!r}, which left rank {self._settings.rank} out "
                "of step with its peers. Build a new buffer."
            )


class Turn:
    """One operation's sole use of the buffer, under its name in profilers.

    Dispatch modes see none of it. Selective checkpointing replays torch operations by count, and
    growing the buffer, for one, runs in the forward pass and not in its recomputation.
    """

    __slots__ = ("_gate", "_operation", "_scopes", "_tables")

    def __init__(self, gate: Gate, operation: Operation, tables: Tables | None = None) -> None:
        self._gate = gate
        self._operation = operation
        self._tables = tables

    def __enter__(self) -> None:
        gate, name = self._gate, _RANGES[self._operation]
        gate.lock.acquire()
        # Each is entered only when it matters: the device may be idle until the launch.
        self._scopes: list[Any] = []
        if torch._C._len_torch_dispatch_stack():
            self._enter(torch._C._DisableTorchDispatch())
        if torch.autograd.profiler._is_profiler_enabled:
            self._enter(torch._C._profiler._RecordFunctionFast(name))
        if gate.on_gpu:
            torch.cuda.nvtx.range_push(name)
        try:
            gate.raise_if_unusable()
            gate.backend.begin(self._tables, self._operation is Operation.PLAN)
        except BaseException:
            self._leave()
            raise

    def __exit__(self, _type: object, error: object, _traceback: object) -> None:
        gate = self._gate
        try:
            if gate.unfinished:
                gate.break_off(error)
            gate.backend.end()
        finally:
            self._leave()

    def _enter(self, scope: Any) -> None:
        scope.__enter__()
        self._scopes.append(scope)

    def _leave(self) -> None:
        if self._gate.on_gpu:
            torch.cuda.nvtx.range_pop()
        while self._scopes:
            self._scopes.pop().__exit__(None, None, None)
        self._gate.lock.release()
