"""Each phase of a round between nodes, as one of the two movers with that round's table.

Tables count a relay's tokens through all the rounds, but a bank holds one round's. So the addresses
given for banks and slots are where the first round's would lie, if this round's lay at their start.
"""

from __future__ import annotations

from torch import Tensor

from .. import _C
from .._core.config import Settings
from .._core.dtypes import TYPE_CODES
from .._core.layout import BANKS_OFFSET, tail_offset
from .._core.payload import Cargo
from .._core.rounds import Round
from .._transport.windows import Windows
from .scatter import Scatter
from .structs import (
    NO_PADDING,
    NONE,
    PULL_PROBS,
    PUSH_PROBS,
    RETURN_PROBS,
    STAGE_PROBS,
    Guards,
    Pair,
    Table,
    matrix_of,
    row_bytes_of,
    visits_of,
    weights_of,
)
from .tables import CudaTables


class CudaRailMovers:
    def __init__(
        self, settings: Settings, queue: _C.Queue, windows: Windows, guards: Guards
    ) -> None:
        self._queue = queue
        self._scatter = Scatter(queue, guards)
        self._first_rows = windows.address(0, BANKS_OFFSET)
        self._own_rows = windows.address(settings.position, BANKS_OFFSET)
        self._guard = guards

    def stage(self, tables: CudaTables, this: Round, pitch: int, cargo: Cargo) -> None:
        probs = self._own_probs(STAGE_PROBS, tables, this, pitch, cargo.token_bytes, cargo.probs)
        table = _departures(tables, this)
        self._scatter.stage(cargo, table, this.first_token, (self._own_rows, pitch), probs)

    def pull(self, tables: CudaTables, this: Round, pitch: int, cargo: Cargo) -> None:
        self._scatter.pull(
            tables,
            cargo,
            visits_of(tables, tables.pulls, tables.pull_bounds, this.number),
            _relayed(self._own_rows, tables, this, pitch),
            _relayed(self._first_rows, tables, this, pitch),
            tables.padding if this.number == 0 else NO_PADDING,
            self._relayed_probs(
                PULL_PROBS, tables, this, pitch, cargo.token_bytes, cargo.row_probs
            ),
            this.last,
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
        self._queue.sum_rows(
            visits_of(tables, tables.pushes, tables.push_bounds, this.number),
            matrix_of(rows),
            NONE,
            NONE,
            _slots(self._first_rows, tables, this, pitch),
            row_bytes_of(rows),
            TYPE_CODES[rows.dtype],
            weights_of(weights),
            self._relayed_probs(PUSH_PROBS, tables, this, pitch, row_bytes_of(rows), row_probs),
            self._guard(),
        )

    def sum_slots(
        self, tables: CudaTables, this: Round, pitch: int, rows: Tensor, weights: Tensor | None
    ) -> None:
        terms = tables.terms + 4 * this.number * tables.banks.span * tables.width
        self._queue.sum_rows(
            (0, 0, terms, this.relayed, tables.width),
            matrix_of(rows),
            _slots(self._own_rows, tables, this, pitch),
            (self._own_rows + tables.banks.relayed_row(this.number) * pitch, pitch),
            NONE,
            row_bytes_of(rows),
            TYPE_CODES[rows.dtype],
            weights_of(weights),
            (),
            self._guard(),
        )

    def sum_nodes(
        self, tables: CudaTables, this: Round, pitch: int, y: Tensor, probs: Tensor | None
    ) -> None:
        self._queue.sum_rows(
            _departures(tables, this),
            (self._own_rows, pitch),
            NONE,
            matrix_of(y, this.first_token),
            NONE,
            row_bytes_of(y),
            TYPE_CODES[y.dtype],
            NONE,
            self._own_probs(RETURN_PROBS, tables, this, pitch, row_bytes_of(y), probs),
            self._guard(y, probs, calls=1) if this.last else self._guard(),
        )

    def _own_probs(
        self,
        step: int,
        tables: CudaTables,
        this: Round,
        pitch: int,
        token_bytes: int,
        probs: Tensor | None,
    ) -> tuple[int, ...]:
        if probs is None:
            return ()
        columns = probs.shape[1]
        skipped = 4 * this.first_token * tables.width
        by_token = probs.data_ptr() + this.first_token * columns * probs.itemsize
        tails = self._own_rows + tail_offset(token_bytes)
        places = (step, probs.itemsize, by_token, 0, tails, pitch)
        sizes = (this.tokens, columns, tables.width, 0)
        return (*places, *sizes, tables.own_cells + skipped, 0, tables.own_spots + skipped, 0, 0)

    def _relayed_probs(
        self,
        step: int,
        tables: CudaTables,
        this: Round,
        pitch: int,
        token_bytes: int,
        row_probs: Tensor | None,
    ) -> tuple[int, ...]:
        if row_probs is None:
            return ()
        tails = _relayed(self._first_rows, tables, this, pitch)[0] + tail_offset(token_bytes)
        places = (step, row_probs.itemsize, 0, row_probs.data_ptr(), tails, pitch)
        sizes = (0, 0, tables.width, tables.entry_bounds + 4 * this.number)
        return (*places, *sizes, 0, 0, 0, tables.origins, tables.rows)


def _departures(tables: CudaTables, this: Round) -> Table:
    terms = tables.own_terms + 4 * this.first_token * tables.width
    return (0, 0, terms, this.tokens, tables.width)


def _relayed(window_rows: int, tables: CudaTables, this: Round, pitch: int) -> Pair:
    row = tables.banks.relayed_row(this.number) - this.number * tables.banks.span
    return window_rows + row * pitch, pitch


def _slots(window_rows: int, tables: CudaTables, this: Round, pitch: int) -> Pair:
    earlier = this.number * tables.banks.span * tables.layout.slots_per_token
    return window_rows + (tables.banks.slots_row - earlier) * pitch, pitch
