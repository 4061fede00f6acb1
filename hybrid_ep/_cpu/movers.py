"""Each phase of an exchange within one node."""

from __future__ import annotations

import torch
from torch import Tensor

from .._core.config import Settings
from .._core.layout import window_pitch
from .._core.payload import Cargo
from .._core.status import Failure
from .._transport.windows import Windows
from . import rows as move
from .counters import Metered, mover
from .memory import view
from .payload import load, loaded, poison_cargo_if_failed, unload, zero_idle_rows
from .rows import INTEGERS, bits, poison_if_failed
from .tables import CpuTables


class CpuMovers(Metered):
    def __init__(self, settings: Settings, windows: Windows, failure: Failure) -> None:
        super().__init__(settings, windows)
        self._rank = settings.rank
        self._windows = windows
        self._failure = failure

    @mover
    def stage(self, tables: CpuTables, cargo: Cargo) -> None:
        if self._failure.kind:
            return
        tokens, probs = len(cargo.x), cargo.probs
        if cargo.has_scales or not cargo.in_place:
            load(cargo, slice(None), self._staged(self._rank, tables, cargo)[:tokens])
        if probs is not None:
            staged = bits(probs)[tables.cells.clamp(min=0)]
            self._scalars(self._rank, tables, probs)[:tokens, : staged.shape[1]] = staged

    @mover
    def pull(self, tables: CpuTables, cargo: Cargo) -> None:
        if poison_cargo_if_failed(cargo, self._failure):
            return
        zero_idle_rows(cargo, tables)
        self._delivered(tables, cargo)
        probs, row_probs = cargo.probs, cargo.row_probs
        for source, routes in enumerate(tables.arrivals):
            arrivals, own = routes.kept(), source == self._rank
            unload(cargo, loaded(cargo) if own else self._staged(source, tables, cargo), arrivals)
            if probs is None or row_probs is None:
                continue
            at = (arrivals.tokens, arrivals.columns)
            if own:
                bits(row_probs)[arrivals.rows] = bits(probs)[tables.cells[at]]
            else:
                bits(row_probs)[arrivals.rows] = self._scalars(source, tables, probs)[at]

    @mover
    def push(
        self, tables: CpuTables, rows: Tensor, weights: Tensor | None, row_probs: Tensor | None
    ) -> None:
        if self._failure.kind:
            return
        for source, arrivals in enumerate(tables.arrivals):
            if source == self._rank:
                continue
            move.push(rows, weights, arrivals, self._slots(source, tables, rows))
            if row_probs is not None:
                scalars = self._scalars(source, tables, row_probs)
                scalars[arrivals.tokens, arrivals.columns] = move.returned_probs(
                    row_probs, arrivals
                )

    @mover
    def sum_slots(
        self,
        tables: CpuTables,
        rows: Tensor,
        weights: Tensor | None,
        row_probs: Tensor | None,
        y: Tensor,
        probs: Tensor | None,
    ) -> None:
        if poison_if_failed(self._failure, y, probs):
            return
        self._counters.calls += 1
        own, slots = tables.arrivals[self._rank], self._slots(self._rank, tables, rows)
        slots_per_token = tables.layout.slots_per_token
        move.sum_slots(rows, weights, own, slots, tables.slots_used, slots_per_token, y)
        if probs is None or row_probs is None:
            return
        tokens, width = tables.cells.shape
        by_route = self._scalars(self._rank, tables, probs)[:tokens, :width].clone()
        by_route[own.tokens, own.columns] = move.returned_probs(row_probs, own)
        routed = tables.cells >= 0
        bits(probs).zero_()[tables.cells[routed]] = by_route[routed]

    def _staged(self, rank: int, tables: CpuTables, cargo: Cargo) -> Tensor:
        offset, pitch = cargo.staging(tables.layout)
        return view(
            self._windows.address(rank, offset), torch.uint8, tables.layout.max_tokens, pitch
        )

    def _slots(self, rank: int, tables: CpuTables, like: Tensor) -> Tensor:
        count = tables.layout.max_tokens * tables.layout.slots_per_token
        pitch = window_pitch(like.shape[1] * like.itemsize) // like.itemsize
        address = self._windows.address(rank, tables.layout.slots_offset)
        return view(address, like.dtype, count, pitch)[:, : like.shape[1]]

    def _scalars(self, rank: int, tables: CpuTables, like: Tensor) -> Tensor:
        layout = tables.layout
        address = self._windows.address(rank, layout.scalars_offset)
        return view(address, INTEGERS[like.itemsize], layout.max_tokens, layout.top_k)
