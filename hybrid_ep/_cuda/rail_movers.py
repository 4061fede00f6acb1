"""Each phase of a round between nodes, as one of the two movers with that round's table.

Tables count a relay's tokens through all the rounds, but a bank holds one round's. So the addresses
given for banks and slots are where the first round's would lie, if this round's lay at their start.
"""

from __future__ import annotations

from torch import Tensor

from .. import _C
from .._layout import ROWS_OFFSET, tail_offset
from .._rounds import Round
from .._settings import Settings
from .._signature import TYPE_CODES
from .._window import Windows
from .structs import (
    NONE,
    PULL_PROBS,
    PUSH_PROBS,
    RETURN_PROBS,
    STAGE_PROBS,
    Guard,
    Pair,
    guard_of,
    matrix_of,
    padding_of,
    row_bytes_of,
    weights_of,
)
from .tables import CudaTables

_ITEM_BYTES, _ORIGIN_BYTES = 16, 8
_Table = tuple[int, int, int, int]


class CudaRailMovers:
    def __init__(self, settings: Settings, queue: _C.Queue, windows: Windows) -> None:
        self._queue = queue
        self._first_rows = windows.address(0, ROWS_OFFSET)
        self._own_rows = windows.address(settings.position, ROWS_OFFSET)
        self._guard = guard_of(settings, windows)

    def stage(
        self, tables: CudaTables, this: Round, pitch: int, x: Tensor, probs: Tensor | None
    ) -> None:
        self._queue.scatter_rows(
            _departures(tables, this),
            _own_tokens(this, x),
            NONE,
            (self._own_rows, pitch),
            row_bytes_of(x),
            NONE,
            self._own_probs(STAGE_PROBS, tables, this, pitch, x, probs),
            self._guard(None, None),
        )

    def pull(
        self, tables: CudaTables, this: Round, pitch: int, rows: Tensor, row_probs: Tensor | None
    ) -> None:
        self._queue.scatter_rows(
            *self._pull(tables, this, pitch, rows),
            self._relayed_probs(PULL_PROBS, tables, this, pitch, rows, row_probs),
            self._results(this, rows, row_probs),
        )

    def pull_weighted(
        self,
        tables: CudaTables,
        this: Round,
        pitch: int,
        weights: Tensor,
        rows: Tensor,
        saved_rows: Tensor | None,
        dots: Tensor | None,
    ) -> None:
        self._queue.scatter_rows_weighted(
            *self._pull(tables, this, pitch, rows),
            self._results(this, rows, dots),
            TYPE_CODES[rows.dtype],
            weights_of(weights),
            NONE if saved_rows is None else matrix_of(saved_rows),
            weights_of(dots),
        )

    def push(
        self,
        tables: CudaTables,
        this: Round,
        pitch: int,
        rows: Tensor,
        weights: Tensor | None,
        row_probs: Tensor | None,
    ) -> None:
        start, end = tables.round_starts[this.number : this.number + 2]
        self._queue.sum_rows(
            (tables.pushes + _ITEM_BYTES * start.push, tables.rows, end.push - start.push, 0),
            matrix_of(rows),
            NONE,
            NONE,
            _slots(self._first_rows, tables, this, pitch),
            row_bytes_of(rows),
            TYPE_CODES[rows.dtype],
            weights_of(weights),
            self._relayed_probs(PUSH_PROBS, tables, this, pitch, rows, row_probs),
            self._guard(None, None),
        )

    def sum_slots(
        self, tables: CudaTables, this: Round, pitch: int, rows: Tensor, weights: Tensor | None
    ) -> None:
        terms = tables.terms + 4 * this.number * tables.banks.span * tables.width
        self._queue.sum_rows(
            (0, terms, this.relayed, tables.width),
            matrix_of(rows),
            _slots(self._own_rows, tables, this, pitch),
            (self._own_rows + tables.banks.relayed_row(this.number) * pitch, pitch),
            NONE,
            row_bytes_of(rows),
            TYPE_CODES[rows.dtype],
            weights_of(weights),
            (),
            self._guard(None, None),
        )

    def sum_nodes(
        self, tables: CudaTables, this: Round, pitch: int, y: Tensor, probs: Tensor | None
    ) -> None:
        self._queue.sum_rows(
            _departures(tables, this),
            (self._own_rows, pitch),
            NONE,
            _own_tokens(this, y),
            NONE,
            row_bytes_of(y),
            TYPE_CODES[y.dtype],
            NONE,
            self._own_probs(RETURN_PROBS, tables, this, pitch, y, probs),
            self._results(this, y, probs),
        )

    def _pull(
        self, tables: CudaTables, this: Round, pitch: int, rows: Tensor
    ) -> tuple[_Table, Pair, Pair, Pair, int, Pair]:
        start, end = tables.round_starts[this.number : this.number + 2]
        return (
            (tables.pulls + _ITEM_BYTES * start.pull, tables.rows, end.pull - start.pull, 0),
            _relayed(self._own_rows, tables, this, pitch),
            _relayed(self._first_rows, tables, this, pitch),
            (rows.data_ptr(), row_bytes_of(rows)),
            row_bytes_of(rows),
            padding_of(tables) if this.number == 0 else NONE,
        )

    def _results(self, this: Round, rows: Tensor, scalars: Tensor | None) -> Guard:
        return self._guard(rows, scalars) if this.last else self._guard(None, None)

    def _own_probs(
        self,
        step: int,
        tables: CudaTables,
        this: Round,
        pitch: int,
        matrix: Tensor,
        probs: Tensor | None,
    ) -> tuple[int, ...]:
        if probs is None:
            return ()
        own, columns = tables.departures, probs.shape[1]
        skipped = 4 * this.first_token * tables.width
        by_token = probs.data_ptr() + this.first_token * columns * probs.itemsize
        tails = self._own_rows + tail_offset(row_bytes_of(matrix))
        places = (step, probs.itemsize, by_token, 0, tails, pitch)
        sizes = (this.tokens, columns, tables.width, 0)
        return (*places, *sizes, own.cells + skipped, 0, own.spots + skipped, 0, 0)

    def _relayed_probs(
        self,
        step: int,
        tables: CudaTables,
        this: Round,
        pitch: int,
        matrix: Tensor,
        row_probs: Tensor | None,
    ) -> tuple[int, ...]:
        if row_probs is None:
            return ()
        start, end = tables.round_starts[this.number : this.number + 2]
        tails = _relayed(self._first_rows, tables, this, pitch)[0] + tail_offset(
            row_bytes_of(matrix)
        )
        places = (step, row_probs.itemsize, 0, row_probs.data_ptr(), tails, pitch)
        sizes = (0, 0, tables.width, end.entry - start.entry)
        origins, rows = tables.origins + _ORIGIN_BYTES * start.entry, tables.rows + 4 * start.entry
        return (*places, *sizes, 0, 0, 0, origins, rows)


def _departures(tables: CudaTables, this: Round) -> _Table:
    terms = tables.departures.terms + 4 * this.first_token * tables.width
    return (0, terms, this.tokens, tables.width)


def _own_tokens(this: Round, matrix: Tensor) -> Pair:
    address, pitch = matrix_of(matrix)
    return address + this.first_token * pitch, pitch


def _relayed(window_rows: int, tables: CudaTables, this: Round, pitch: int) -> Pair:
    row = tables.banks.relayed_row(this.number) - this.number * tables.banks.span
    return window_rows + row * pitch, pitch


def _slots(window_rows: int, tables: CudaTables, this: Round, pitch: int) -> Pair:
    earlier = this.number * tables.banks.span * tables.layout.slots_per_token
    return window_rows + (tables.banks.slots_row - earlier) * pitch, pitch
