"""A buffer's operations, one at a time: their results, their errors, and growing to fit."""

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
from ._network import Rail
from ._one_hop import OneHop
from ._rendezvous import Rendezvous
from ._settings import Settings
from ._signature import Operation, describe, sign, sign_plan
from ._two_hops import TwoHops


class Exchange:
    """Arguments are already checked. Results are allocated before anything is sent, so running
    out of memory for them leaves the buffer usable."""

    def __init__(self, settings: Settings, rendezvous: Rendezvous, backend: Backend[Any]) -> None:
        self.settings = settings
        self.backend = backend
        self._rendezvous = rendezvous
        self._lock = threading.RLock()
        self._final_error: HybridEPError | None = None
        self._unfinished = 0  # the signature of an operation that peers may be waiting on
        self._lifetime = Lifetime(self, backend)
        try:
            self.layout = self._allocate(settings.max_tokens, settings.top_k, "Buffer()")
            self._protocol: OneHop | TwoHops = OneHop(settings, backend)
            if settings.nodes > 1:
                rail = Rail(settings, rendezvous, backend.failure, backend.view_window())
                self._lifetime.rail = rail
                self._protocol = TwoHops(settings, backend, rail)
        except BaseException:
            self._lifetime.end()
            raise

    def plan(self, routing: Tensor, pad_multiple: int) -> Tables:
        planner, protocol = self.backend.planner, self._protocol
        with _Turn(self, None):
            while True:
                layout = self.layout
                self._unfinished = sign_plan(layout.max_tokens, layout.top_k)
                tables = protocol.publish(self._unfinished, routing, layout)
                planner.count(tables, pad_multiple)
                demand = planner.demand(tables)
                self.raise_if_unusable()
                fits = demand.bad_rank < 0 and layout.holds(demand.tokens, demand.top_k)
                if fits:
                    protocol.complete(tables, demand)
                protocol.done()
                self._unfinished = 0
                if fits:
                    return tables
                self._raise_if_misrouted(demand)
                self._grow(demand)

    def dispatch(
        self, operation: Operation, tables: Tables, x: Tensor, probs: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        with _Turn(self, tables):
            rows = x.new_empty((tables.num_rows, x.shape[1]))
            row_probs = None if probs is None else probs.new_empty(tables.num_rows)
            x, probs = _dense_rows(x), _dense(probs)
            self._unfinished = signature = sign(operation, x, probs)
            self._protocol.dispatch(signature, tables, x, probs, rows, row_probs)
            self._unfinished = 0
        return rows, row_probs

    def dispatch_weighted(
        self, tables: Tables, x: Tensor, weights: Tensor, saved_rows: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The backward pass of a weighted combine; the weights' gradient needs `saved_rows`."""
        with _Turn(self, tables):
            rows = x.new_empty((tables.num_rows, x.shape[1]))
            dots = None if saved_rows is None else weights.new_empty(tables.num_rows)
            saved_rows = None if saved_rows is None else _dense_rows(saved_rows)
            x, weights = _dense_rows(x), weights.contiguous()
            self._unfinished = signature = sign(Operation.COMBINE_BACKWARD, x, None)
            self._protocol.dispatch_weighted(signature, tables, x, weights, rows, saved_rows, dots)
            self._unfinished = 0
        return rows, dots

    def combine(
        self,
        operation: Operation,
        tables: Tables,
        rows: Tensor,
        weights: Tensor | None,
        row_probs: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        with _Turn(self, tables):
            y = rows.new_empty((tables.routing_shape[0], rows.shape[1]))
            probs = None if row_probs is None else row_probs.new_empty(tables.routing_shape)
            rows, weights, row_probs = _dense_rows(rows), _dense(weights), _dense(row_probs)
            self._unfinished = signature = sign(operation, rows, row_probs)
            self._protocol.combine(signature, tables, rows, weights, row_probs, y, probs)
            self._unfinished = 0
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
            raise self._protocol.error()

    def _break_off(self, cause: object) -> None:
        """An exception has ended an operation half way, and this rank is out of step for good."""
        signature, self._unfinished = self._unfinished, 0
        if self.settings.ranks > 1 and not self.backend.failure.kind:
            self._final_error = HybridEPError(
                f"{describe(signature)} was interrupted by {cause!r}, which left rank "
                f"{self.settings.rank} out of step with its peers. Build a new buffer."
            )
            self._protocol.leave(signature)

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
