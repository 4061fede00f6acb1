"""The protocol within one node: wait until the window is free, write, *ready*, read, *done*."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._core.config import Settings
from .._core.errors import HybridEPError
from .._core.payload import Cargo
from .._core.tables import Demand, Tables
from .backend import Backend


class OneHop:
    """A rank that is alone skips the first three steps, and the last."""

    def __init__(self, settings: Settings, backend: Backend[Any]) -> None:
        self._settings = settings
        self._backend = backend
        self._has_peers = settings.ranks > 1

    def publish(self, signature: int, tables: Tables, routing: Tensor) -> None:
        barrier = self._backend.barrier
        if self._has_peers:
            barrier.wait_done(signature)
        self._backend.planner.publish(tables, routing)
        if self._has_peers:
            barrier.ready(signature, None)

    def schedule(self, tables: Tables, demand: Demand | None) -> None:
        """There are no rounds."""

    def done(self) -> None:
        if self._has_peers:
            self._backend.barrier.done()

    def dispatch(self, signature: int, tables: Tables, cargo: Cargo) -> None:
        barrier, movers = self._backend.barrier, self._backend.movers
        if self._has_peers:
            barrier.wait_done(signature)
            movers.stage(tables, cargo)
            barrier.ready(signature, tables)
        movers.pull(tables, cargo)
        if self._has_peers:
            barrier.done(signature, None if cargo.has_scales else cargo)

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
