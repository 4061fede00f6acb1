"""Each phase of an exchange, as one of the two movers with its table (csrc/kernels/movers.h)."""

from __future__ import annotations

from torch import Tensor

from .. import _C
from .._layout import ROWS_OFFSET, window_pitch
from .._settings import Settings
from .._signature import TYPE_CODES
from .._window import Windows
from .structs import (
    NONE,
    PULL_PROBS,
    PUSH_PROBS,
    RETURN_PROBS,
    STAGE_PROBS,
    Pair,
    guard_of,
    matrix_of,
    padding_of,
    row_bytes_of,
    weights_of,
)
from .tables import CudaTables


class CudaMovers:
    def __init__(self, settings: Settings, queue: _C.Queue, windows: Windows) -> None:
        self._queue = queue
        self._first_window = windows.base
        self._own_window = windows.address(settings.position)
        self._guard = guard_of(settings, windows)

    def stage(self, tables: CudaTables, x: Tensor, probs: Tensor | None) -> None:
        row_bytes = row_bytes_of(x)
        self._queue.scatter_rows(
            (0, 0, tables.routing_shape[0], 1),
            matrix_of(x),
            NONE,
            _window_rows(self._own_window, row_bytes),
            row_bytes,
            NONE,
            _probs(STAGE_PROBS, tables, probs, None, self._own_window),
            self._guard(None, None),
        )

    def pull(
        self,
        tables: CudaTables,
        x: Tensor,
        probs: Tensor | None,
        rows: Tensor,
        row_probs: Tensor | None,
    ) -> None:
        self._queue.scatter_rows(
            *self._pull(tables, x, rows),
            _probs(PULL_PROBS, tables, probs, row_probs, self._first_window),
            self._guard(rows, row_probs),
        )

    def pull_weighted(
        self,
        tables: CudaTables,
        x: Tensor,
        weights: Tensor,
        rows: Tensor,
        saved_rows: Tensor | None,
        dots: Tensor | None,
    ) -> None:
        self._queue.scatter_rows_weighted(
            *self._pull(tables, x, rows),
            self._guard(rows, dots),
            TYPE_CODES[x.dtype],
            weights_of(weights),
            NONE if saved_rows is None else matrix_of(saved_rows),
            weights_of(dots),
        )

    def push(
        self, tables: CudaTables, rows: Tensor, weights: Tensor | None, row_probs: Tensor | None
    ) -> None:
        row_bytes = row_bytes_of(rows)
        self._queue.sum_rows(
            (tables.pushes, tables.rows, tables.remote_visits, 0),
            matrix_of(rows),
            NONE,
            NONE,
            _window_rows(self._first_window, row_bytes),
            row_bytes,
            TYPE_CODES[rows.dtype],
            weights_of(weights),
            _probs(PUSH_PROBS, tables, None, row_probs, self._first_window),
            self._guard(None, None),
        )

    def sum_slots(
        self,
        tables: CudaTables,
        rows: Tensor,
        weights: Tensor | None,
        row_probs: Tensor | None,
        y: Tensor,
        probs: Tensor | None,
    ) -> None:
        row_bytes = row_bytes_of(rows)
        self._queue.sum_rows(
            (0, tables.terms, tables.routing_shape[0], tables.width),
            matrix_of(rows),
            _window_rows(self._own_window, row_bytes),
            (y.data_ptr(), row_bytes),
            NONE,
            row_bytes,
            TYPE_CODES[rows.dtype],
            weights_of(weights),
            _probs(RETURN_PROBS, tables, probs, row_probs, self._own_window),
            self._guard(y, probs),
        )

    def _pull(
        self, tables: CudaTables, x: Tensor, rows: Tensor
    ) -> tuple[tuple[int, int, int, int], Pair, Pair, Pair, int, Pair]:
        row_bytes = row_bytes_of(x)
        return (
            (tables.pulls, tables.rows, tables.visits, 0),
            matrix_of(x),
            _window_rows(self._first_window, row_bytes),
            (rows.data_ptr(), row_bytes),
            row_bytes,
            padding_of(tables),
        )


def _window_rows(window: int, row_bytes: int) -> Pair:
    return window + ROWS_OFFSET, window_pitch(row_bytes)


def _probs(
    step: int, tables: CudaTables, by_token: Tensor | None, by_row: Tensor | None, window: int
) -> tuple[int, ...]:
    either = by_row if by_token is None else by_token
    if either is None:
        return ()
    return (
        step,
        either.itemsize,
        0 if by_token is None else by_token.data_ptr(),
        0 if by_row is None else by_row.data_ptr(),
        window + tables.layout.scalars_offset,
        0,
        *tables.routing_shape,
        tables.width,
        tables.entries,
        tables.cells,
        tables.terms,
        0,
        tables.origins,
        tables.rows,
    )
