"""The movers with torch operations. They round where the kernels do."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from .._failure import Failure
from .._layout import ROWS_OFFSET, window_pitch
from .._settings import Settings
from .._window import Windows
from .memory import view
from .planner import Arrivals, CpuTables

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class CpuMovers:
    def __init__(self, settings: Settings, windows: Windows, failure: Failure) -> None:
        self._rank = settings.rank
        self._windows = windows
        self._failure = failure

    @torch.no_grad()
    def stage(self, tables: CpuTables, x: Tensor, probs: Tensor | None) -> None:
        if self._poison_if_failed():
            return
        self._rows(self._rank, tables, x)[: len(x)] = x
        if probs is not None:
            staged = _bits(probs)[tables.cells.clamp(min=0)]
            self._scalars(self._rank, tables, probs)[: len(staged)] = staged

    @torch.no_grad()
    def pull(
        self,
        tables: CpuTables,
        x: Tensor,
        probs: Tensor | None,
        rows: Tensor,
        row_probs: Tensor | None,
    ) -> None:
        if self._poison_if_failed(rows, row_probs):
            return
        rows.zero_()
        for arrivals, tokens in self._visitors(tables, x):
            rows[arrivals.rows] = tokens
        if probs is None or row_probs is None:
            return
        result = _bits(row_probs).zero_()
        for source, arrivals in enumerate(tables.arrivals):
            if source == self._rank:
                result[arrivals.rows] = _bits(probs)[tables.cells[arrivals.routes]]
            else:
                result[arrivals.rows] = self._scalars(source, tables, probs)[arrivals.routes]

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
        if self._poison_if_failed(rows, dots):
            return
        rows.zero_()
        if dots is not None:
            dots.zero_()
        for arrivals, tokens in self._visitors(tables, x):
            wide = _widen(tokens)
            rows[arrivals.rows] = (wide * weights[arrivals.rows, None].to(wide.dtype)).to(x.dtype)
            if dots is not None and saved_rows is not None:
                dots[arrivals.rows] = (wide * saved_rows[arrivals.rows]).sum(1).to(dots.dtype)

    @torch.no_grad()
    def push(
        self, tables: CpuTables, rows: Tensor, weights: Tensor | None, row_probs: Tensor | None
    ) -> None:
        if self._poison_if_failed():
            return
        for source, arrivals in enumerate(tables.arrivals):
            if source == self._rank:
                continue
            slots, visit = arrivals.slots.unique_consecutive(return_inverse=True)
            sums = _sum_rows(rows, weights, arrivals, visit, len(slots))
            self._rows(source, tables, rows)[slots] = sums.to(rows.dtype)
            if row_probs is not None:
                scalars = self._scalars(source, tables, row_probs)
                scalars[arrivals.routes] = _bits(row_probs)[arrivals.rows]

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
        if self._poison_if_failed(y, probs):
            return
        own, slots_per_token = tables.arrivals[self._rank], tables.layout.slots_per_token
        sums = _sum_rows(rows, weights, own, own.tokens, len(y))
        slots = self._rows(self._rank, tables, rows)
        for slot in range(slots_per_token):
            (tokens,) = (tables.slots_used > slot).nonzero(as_tuple=True)
            sums[tokens] += slots[tokens * slots_per_token + slot]
        y.copy_(sums)
        if probs is None or row_probs is None:
            return
        by_route = self._scalars(self._rank, tables, probs)[: len(tables.cells)].clone()
        by_route[own.routes] = _bits(row_probs)[own.rows]
        routed = tables.cells >= 0
        _bits(probs).zero_()[tables.cells[routed]] = by_route[routed]

    def _visitors(self, tables: CpuTables, x: Tensor) -> Iterator[tuple[Arrivals, Tensor]]:
        """For each source, the token of each of its routes to this rank."""
        for source, arrivals in enumerate(tables.arrivals):
            tokens = x if source == self._rank else self._rows(source, tables, x)
            yield arrivals, tokens[arrivals.tokens]

    def _rows(self, rank: int, tables: CpuTables, like: Tensor) -> Tensor:
        count = tables.layout.max_tokens * tables.layout.slots_per_token
        pitch = window_pitch(like.shape[1] * like.itemsize) // like.itemsize
        address = self._windows.address(rank, ROWS_OFFSET)
        return view(address, like.dtype, count, pitch)[:, : like.shape[1]]

    def _scalars(self, rank: int, tables: CpuTables, like: Tensor) -> Tensor:
        address = self._windows.address(rank, tables.layout.scalars_offset)
        return view(address, _INTEGERS[like.itemsize], tables.layout.routes)

    def _poison_if_failed(self, *results: Tensor | None) -> bool:
        if not self._failure.kind:
            return False
        for result in results:
            if result is not None:
                result.fill_(float("nan"))
        return True


def _bits(scalars: Tensor) -> Tensor:
    """Probs travel as integers, which works for every float type and rounds nothing."""
    return scalars.view(-1).view(_INTEGERS[scalars.itemsize])


def _widen(rows: Tensor) -> Tensor:
    return rows if rows.dtype is torch.float64 else rows.float()


def _sum_rows(
    rows: Tensor, weights: Tensor | None, arrivals: Arrivals, into: Tensor, count: int
) -> Tensor:
    terms = _widen(rows[arrivals.rows])
    if weights is not None:
        terms = terms * weights[arrivals.rows, None].to(terms.dtype)
    return terms.new_zeros((count, rows.shape[1])).index_add_(0, into, terms)
