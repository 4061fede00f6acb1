"""A whole group played by one process, with every rank's window in local memory.

The real planner and movers run, a step at a time for all ranks, so no barrier is needed. It shows
what the SMs can do with a group's work, and nothing about the links between cards.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..._core.config import Settings
from ..._core.layout import lay_out
from ..._core.payload import Cargo
from ..._core.tables import Request, Tables
from ..._protocol.backend import Backend
from ..._protocol.construction import find_backend
from ..._transport.windows import Windows


class SimulatedGroup:
    def __init__(self, settings: Settings) -> None:
        """`settings` are rank 0's."""
        backend_type = find_backend(settings.device)
        self._windows = Windows(backend_type.open_memory(settings.device), settings.ranks)
        self.backends: list[Backend[Any]] = [
            backend_type(replace(settings, rank=rank), self._windows)
            for rank in range(settings.ranks)
        ]
        planning_bytes = self.backends[0].planner.region_bytes
        self.layout = lay_out(settings, settings.max_tokens, settings.top_k, planning_bytes)
        self._windows.grow_alone(self.layout.nbytes)

    @property
    def nbytes(self) -> int:
        """Of one rank."""
        return int(self._windows.nbytes)

    @contextmanager
    def rank(self, rank: int, tables: Tables | None) -> Iterator[Backend[Any]]:
        backend = self.backends[rank]
        backend.begin(tables)
        try:
            yield backend
        finally:
            backend.end()

    def plan(self, routings: Sequence[Tensor], pad_multiple: int) -> list[Tables]:
        plans = [self.publish(rank, routing, pad_multiple) for rank, routing in enumerate(routings)]
        for rank, tables in enumerate(plans):
            self.complete(rank, tables)
        return plans

    def publish(self, rank: int, routing: Tensor, pad_multiple: int) -> Tables:
        tokens, columns = routing.shape
        request = Request(tokens, columns, routing.dtype is torch.bool, pad_multiple)
        with self.rank(rank, None) as backend:
            tables: Tables = backend.planner.new_tables(request, self.layout)
            backend.planner.publish(tables, routing.contiguous())
        return tables

    def complete(self, rank: int, tables: Tables) -> None:
        with self.rank(rank, None) as backend:
            backend.planner.count(tables)
            demand = backend.planner.demand(tables)
            if not self.layout.holds(demand.tokens, demand.top_k):
                raise ValueError(f"A simulated group cannot grow to meet {demand}.")
            backend.planner.fill(tables)

    def dispatch(
        self, plans: Sequence[Tables], xs: Sequence[Tensor], probs: Sequence[Tensor]
    ) -> list[Cargo]:
        cargoes = []
        for rank, (tables, x) in enumerate(zip(plans, xs, strict=True)):
            rows = x.new_empty(tables.num_rows, x.shape[1])
            cargoes.append(Cargo(x, rows, probs[rank], probs[rank].new_empty(tables.num_rows)))
            with self.rank(rank, tables) as backend:
                backend.movers.stage(tables, cargoes[rank])
        for rank, tables in enumerate(plans):
            with self.rank(rank, tables) as backend:
                backend.movers.pull(tables, cargoes[rank])
        return cargoes

    def combine(self, plans: Sequence[Tables], rows: Sequence[Tensor]) -> list[Tensor]:
        """Every rank's tokens."""
        for rank, tables in enumerate(plans):
            with self.rank(rank, tables) as backend:
                backend.movers.push(tables, rows[rank], None, None)
        results = []
        for rank, tables in enumerate(plans):
            y = rows[rank].new_empty(tables.request.tokens, rows[rank].shape[1])
            with self.rank(rank, tables) as backend:
                backend.movers.sum_slots(tables, rows[rank], None, None, y, None)
            results.append(y)
        return results

    def close(self) -> None:
        for backend in self.backends:
            backend.drain()
        self._windows.release()
