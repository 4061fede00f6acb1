"""The protocol, written once for both back ends.

Every operation is: wait until the window is free, write, *ready*, read, *done*.
"""

from __future__ import annotations

import copy
import threading
from typing import Any

import torch
from torch import Tensor

from ._backend import Backend, Demand, Tables
from ._errors import HybridEPError, PeerTimeout, RoutingError
from ._layout import Layout, lay_out
from ._lifetime import Lifetime
from ._rendezvous import Rendezvous
from ._settings import Settings
from ._signature import Operation, describe, sign, sign_plan


class Exchange:
    """Arguments are already checked. Results are allocated before anything is sent, so running
    out of memory for them leaves the buffer usable."""

    def __init__(self, settings: Settings, rendezvous: Rendezvous, backend: Backend[Any]) -> None:
        self.settings = settings
        self.backend = backend
        self._rendezvous = rendezvous
        self._has_peers = settings.ranks > 1
        self._lock = threading.RLock()
        self._final_error: HybridEPError | None = None
        self._unfinished = 0  # the signature of an operation that peers may be waiting on
        self._lifetime = Lifetime(self, backend)
        try:
            self.layout = self._allocate(settings.max_tokens, settings.top_k, "Buffer()")
        except BaseException:
            self._lifetime.end()
            raise

    def plan(self, routing: Tensor, pad_multiple: int) -> Tables:
        planner = self.backend.planner
        with _Turn(self, None):
            while True:
                self._wait_done(sign_plan(self.layout.max_tokens, self.layout.top_k))
                tables: Tables = planner.publish(routing, self.layout)
                self._ready(None)
                planner.count(tables, pad_multiple)
                demand = planner.demand(tables)
                self.raise_if_unusable()
                if demand.bad_rank < 0 and self.layout.holds(demand.tokens, demand.top_k):
                    planner.fill(tables)
                    self._done()
                    return tables
                self._done()
                self._raise_if_misrouted(demand)
                self._grow(demand)

    def dispatch(
        self, operation: Operation, tables: Tables, x: Tensor, probs: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        movers = self.backend.movers
        with _Turn(self, tables):
            rows = x.new_empty((tables.num_rows, x.shape[1]))
            row_probs = None if probs is None else probs.new_empty(tables.num_rows)
            x, probs = _dense_rows(x), _dense(probs)
            if self._has_peers:
                self._wait_done(sign(operation, x, probs))
                movers.stage(tables, x, probs)
                self._ready(tables)
            movers.pull(tables, x, probs, rows, row_probs)
            self._done()
        return rows, row_probs

    def dispatch_weighted(
        self, tables: Tables, x: Tensor, weights: Tensor, saved_rows: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The backward pass of a weighted combine; the weights' gradient needs `saved_rows`."""
        movers = self.backend.movers
        with _Turn(self, tables):
            rows = x.new_empty((tables.num_rows, x.shape[1]))
            dots = None if saved_rows is None else weights.new_empty(tables.num_rows)
            saved_rows = None if saved_rows is None else _dense_rows(saved_rows)
            x, weights = _dense_rows(x), weights.contiguous()
            if self._has_peers:
                self._wait_done(sign(Operation.COMBINE_BACKWARD, x, None))
                movers.stage(tables, x, None)
                self._ready(tables)
            movers.pull_weighted(tables, x, weights, rows, saved_rows, dots)
            self._done()
        return rows, dots

    def combine(
        self,
        operation: Operation,
        tables: Tables,
        rows: Tensor,
        weights: Tensor | None,
        row_probs: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        movers = self.backend.movers
        with _Turn(self, tables):
            y = rows.new_empty((tables.routing_shape[0], rows.shape[1]))
            probs = None if row_probs is None else row_probs.new_empty(tables.routing_shape)
            rows, weights, row_probs = _dense_rows(rows), _dense(weights), _dense(row_probs)
            if self._has_peers:
                self._wait_done(sign(operation, rows, row_probs))
                movers.push(tables, rows, weights, row_probs)
                self._ready(tables)
            movers.sum_slots(tables, rows, weights, row_probs, y, probs)
            self._done()
        return y, probs

    def check(self) -> None:
        with self._lock:
            self.raise_if_unusable()
            self.backend.drain()
            self.raise_if_unusable()

    def close(self) -> None:
        with self._lock:
            self._final_error = HybridEPError("This buffer is closed.")
            self._lifetime.end()

    def raise_if_unusable(self) -> None:
        if self._final_error is not None:
            raise copy.copy(self._final_error)
        if self.backend.failure.kind:
            raise self.backend.failure.error(self.settings.rank, self.settings.timeout)

    def _wait_done(self, signature: int) -> None:
        if self._has_peers:
            self._unfinished = signature
            self.backend.barrier.wait_done(signature)

    def _ready(self, tables: Tables | None) -> None:
        if self._has_peers:
            self.backend.barrier.ready(self._unfinished, tables)

    def _done(self) -> None:
        if self._has_peers:
            self.backend.barrier.done()
            self._unfinished = 0

    def _break_off(self, cause: object) -> None:
        """An exception has ended an operation half way, and this rank is out of step for good."""
        signature, self._unfinished = self._unfinished, 0
        if not self.backend.failure.kind:
            self._final_error = HybridEPError(
                f"{describe(signature)} was interrupted by {cause!r}, which left rank "
                f"{self.settings.rank} out of step with its peers. Build a new buffer."
            )
            self.backend.barrier.leave(signature)

    def _raise_if_misrouted(self, demand: Demand) -> None:
        if demand.bad_rank >= 0:
            raise RoutingError(
                f"rank {demand.bad_rank} routed a token to expert {demand.bad_id}, but ids must "
                f"be from 0 to {self.settings.num_experts - 1}, or -1 for no expert."
            )

    def _grow(self, demand: Demand) -> None:
        """Every rank saw the same demand, so all come here together, and fail together."""
        tokens, top_k = self.layout.max_tokens, max(self.layout.top_k, demand.top_k)
        if demand.tokens > tokens:
            # With room to spare, so that counts which creep upwards do not grow it every step.
            tokens = max(demand.tokens, tokens + tokens // 8)
            try:
                self._lay_out(tokens, top_k)
            except ValueError:
                tokens = demand.tokens
        try:
            self.layout = self._allocate(tokens, top_k, "plan (growing the buffer)")
        except PeerTimeout as error:
            self._final_error = copy.copy(error)
            raise

    def _lay_out(self, max_tokens: int, top_k: int) -> Layout:
        return lay_out(self.settings, max_tokens, top_k, self.backend.planner.region_bytes)

    def _allocate(self, max_tokens: int, top_k: int, during: str) -> Layout:
        layout = self._lay_out(max_tokens, top_k)
        self.backend.windows.grow(layout.nbytes, self._rendezvous, during)
        return layout


class _Turn:
    """One operation's sole use of the buffer.

    Dispatch modes see none of it. Selective checkpointing replays torch operations by count, and
    growing the buffer, for one, runs in the forward pass and not in its recomputation.
    """

    __slots__ = ("_exchange", "_hidden", "_tables")

    def __init__(self, exchange: Exchange, tables: Tables | None) -> None:
        self._exchange = exchange
        self._tables = tables

    def __enter__(self) -> None:
        exchange = self._exchange
        exchange._lock.acquire()
        self._hidden = torch._C._DisableTorchDispatch()
        self._hidden.__enter__()
        try:
            exchange.raise_if_unusable()
            exchange.backend.begin(self._tables)
        except BaseException:
            self._leave()
            raise

    def __exit__(self, _type: object, error: object, _traceback: object) -> None:
        exchange = self._exchange
        try:
            if exchange._unfinished:
                exchange._break_off(error)
            exchange.backend.end()
        finally:
            self._leave()

    def _leave(self) -> None:
        self._hidden.__exit__(None, None, None)
        self._exchange._lock.release()


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _dense_rows(matrix: Tensor) -> Tensor:
    """The movers take any distance between rows, but none within one."""
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()
