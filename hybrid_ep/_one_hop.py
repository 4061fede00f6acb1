"""The protocol within one node: wait until the window is free, write, *ready*, read, *done*."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ._backend import Backend, Demand, Tables
from ._errors import HybridEPError
from ._layout import Layout
from ._settings import Settings


class OneHop:
    """A rank that is alone skips the first three steps, and the last."""

    def __init__(self, settings: Settings, backend: Backend[Any]) -> None:
        self._settings = settings
        self._backend = backend
        self._has_peers = settings.ranks > 1

    def publish(self, signature: int, routing: Tensor, layout: Layout) -> Tables:
        barrier = self._backend.barrier
        if self._has_peers:
            barrier.wait_done(signature)
        tables: Tables = self._backend.planner.publish(routing, layout)
        if self._has_peers:
            barrier.ready(signature, None)
        return tables

    def complete(self, tables: Tables, demand: Demand) -> None:
        self._backend.planner.fill(tables)

    def done(self) -> None:
        if self._has_peers:
            self._backend.barrier.done()

    def dispatch(
        self,
        signature: int,
        tables: Tables,
        x: Tensor,
        probs: Tensor | None,
        rows: Tensor,
        row_probs: Tensor | None,
    ) -> None:
        self._stage(signature, tables, x, probs)
        self._backend.movers.pull(tables, x, probs, rows, row_probs)
        self.done()

    def dispatch_weighted(
        self,
        signature: int,
        tables: Tables,
        x: Tensor,
        weights: Tensor,
        rows: Tensor,
        saved_rows: Tensor | None,
        dots: Tensor | None,
    ) -> None:
        self._stage(signature, tables, x, None)
        self._backend.movers.pull_weighted(tables, x, weights, rows, saved_rows, dots)
        self.done()

    def combine(
        self,
        signature: int,
        tables: Tables,
        rows: Tensor,
        weights: Tensor | None,
        row_probs: Tensor | None,
        y: Tensor,
        probs: Tensor | None,
    ) -> None:
        barrier, movers = self._backend.barrier, self._backend.movers
        if self._has_peers:
            barrier.wait_done(signature)
            movers.push(tables, rows, weights, row_probs)
            barrier.ready(signature, tables)
        movers.sum_slots(tables, rows, weights, row_probs, y, probs)
        self.done()

    def leave(self, signature: int) -> None:
        self._backend.barrier.leave(signature)

    def error(self) -> HybridEPError:
        return self._backend.failure.error(self._settings)

    def _stage(self, signature: int, tables: Tables, x: Tensor, probs: Tensor | None) -> None:
        if self._has_peers:
            self._backend.barrier.wait_done(signature)
            self._backend.movers.stage(tables, x, probs)
            self._backend.barrier.ready(signature, tables)
