"""Each phase of an exchange within one node."""

from __future__ import annotations

import torch
from torch import Tensor

from .._failure import Failure
from .._layout import ROWS_OFFSET, window_pitch
from .._settings import Settings
from .._window import Windows
from . import rows as move
from .memory import view
from .planner import CpuTables
from .rows import INTEGERS, bits, poison_if_failed


class CpuMovers:
    def __init__(self, settings: Settings, windows: Windows, failure: Failure) -> None:
        self._rank = settings.rank
        self._windows = windows
        self._failure = failure

    @torch.no_grad()
    def stage(self, tables: CpuTables, x: Tensor, probs: Tensor | None) -> None:
        if self._failure.kind:
            return
        self._rows(self._rank, tables, x)[: len(x)] = x
        if probs is not None:
            staged = bits(probs)[tables.cells.clamp(min=0)]
            self._scalars(self._rank, tables, probs)[: len(x), : staged.shape[1]] = staged

    @torch.no_grad()
    def pull(
        self,
        tables: CpuTables,
        x: Tensor,
        probs: Tensor | None,
        rows: Tensor,
        row_probs: Tensor | None,
    ) -> None:
        if poison_if_failed(self._failure, rows, row_probs):
            return
        move.start_results(tables.padding, rows, row_probs)
        for source, arrivals in enumerate(tables.arrivals):
            move.scatter(self._tokens(source, tables, x), arrivals, rows)
            if probs is None or row_probs is None:
                continue
            routes = (arrivals.tokens, arrivals.columns)
            if source == self._rank:
                bits(row_probs)[arrivals.rows] = bits(probs)[tables.cells[routes]]
            else:
                bits(row_probs)[arrivals.rows] = self._scalars(source, tables, probs)[routes]

    @torch.no_grad()
    def pull_weighted(
        self,
        tables: CpuTables,
        x: Tensor,
        weights: Tensor,
        rows: Tensor,
        saved_rows: Tensor | None,
        dots: Tensor | None,
    ) -> None:
        if poison_if_failed(self._failure, rows, dots):
            return
        move.start_results(tables.padding, rows, dots)
        for source, arrivals in enumerate(tables.arrivals):
            tokens = self._tokens(source, tables, x)
            move.scatter_weighted(tokens, arrivals, weights, rows, saved_rows, dots)

    @torch.no_grad()
    def push(
        self, tables: CpuTables, rows: Tensor, weights: Tensor | None, row_probs: Tensor | None
    ) -> None:
        if self._failure.kind:
            return
        for source, arrivals in enumerate(tables.arrivals):
            if source == self._rank:
                continue
            move.push(rows, weights, arrivals, self._rows(source, tables, rows))
            if row_probs is not None:
                scalars = self._scalars(source, tables, row_probs)
                scalars[arrivals.tokens, arrivals.columns] = bits(row_probs)[arrivals.rows]

    @torch.no_grad()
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
        own, slots = tables.arrivals[self._rank], self._rows(self._rank, tables, rows)
        slots_per_token = tables.layout.slots_per_token
        move.sum_slots(rows, weights, own, slots, tables.slots_used, slots_per_token, y)
        if probs is None or row_probs is None:
            return
        tokens, width = tables.cells.shape
        by_route = self._scalars(self._rank, tables, probs)[:tokens, :width].clone()
        by_route[own.tokens, own.columns] = bits(row_probs)[own.rows]
        routed = tables.cells >= 0
        bits(probs).zero_()[tables.cells[routed]] = by_route[routed]

    def _tokens(self, source: int, tables: CpuTables, x: Tensor) -> Tensor:
        return x if source == self._rank else self._rows(source, tables, x)

    def _rows(self, rank: int, tables: CpuTables, like: Tensor) -> Tensor:
        count = tables.layout.max_tokens * tables.layout.slots_per_token
        pitch = window_pitch(like.shape[1] * like.itemsize) // like.itemsize
        address = self._windows.address(rank, ROWS_OFFSET)
        return view(address, like.dtype, count, pitch)[:, : like.shape[1]]

    def _scalars(self, rank: int, tables: CpuTables, like: Tensor) -> Tensor:
        layout = tables.layout
        address = self._windows.address(rank, layout.scalars_offset)
        return view(address, INTEGERS[like.itemsize], layout.max_tokens, layout.top_k)
