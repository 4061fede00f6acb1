"""Each phase of an exchange, as one of the two movers with its table (csrc/kernels/movers.h)."""

from __future__ import annotations

from torch import Tensor

from .. import _C
from .._layout import ROWS_OFFSET, window_pitch
from .._settings import Settings
from .._signature import TYPE_CODES
from .._window import Windows
from .tables import CudaTables

_STAGE_PROBS, _PULL_PROBS, _PUSH_PROBS, _RETURN_PROBS = range(1, 5)  # `ProbStep`
_Pair = tuple[int, int]
_NONE = (0, 0)


class CudaMovers:
    def __init__(self, settings: Settings, queue: _C.Queue, windows: Windows) -> None:
        self._queue = queue
        self._first_window = windows.base
        self._own_window = windows.address(settings.rank)
        self._failed = self._own_window + _C.FAILED_OFFSET if settings.ranks > 1 else 0

    def stage(self, tables: CudaTables, x: Tensor, probs: Tensor | None) -> None:
        row_bytes = _row_bytes(x)
        self._queue.scatter_rows(
            (0, 0, tables.routing_shape[0], 1),
            _matrix(x),
            _NONE,
            _window_rows(self._own_window, row_bytes),
            row_bytes,
            _NONE,
            _probs(_STAGE_PROBS, tables, probs, None, self._own_window),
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
            _probs(_PULL_PROBS, tables, probs, row_probs, self._first_window),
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
            _weights(weights),
            _NONE if saved_rows is None else _matrix(saved_rows),
            _weights(dots),
        )

    def push(
        self, tables: CudaTables, rows: Tensor, weights: Tensor | None, row_probs: Tensor | None
    ) -> None:
        row_bytes = _row_bytes(rows)
        self._queue.sum_rows(
            (tables.pushes, tables.rows, tables.remote_visits, 0),
            _matrix(rows),
            _NONE,
            _NONE,
            _window_rows(self._first_window, row_bytes),
            row_bytes,
            TYPE_CODES[rows.dtype],
            _weights(weights),
            _probs(_PUSH_PROBS, tables, None, row_probs, self._first_window),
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
        row_bytes = _row_bytes(rows)
        self._queue.sum_rows(
            (0, tables.terms, tables.routing_shape[0], tables.width),
            _matrix(rows),
            _window_rows(self._own_window, row_bytes),
            (y.data_ptr(), row_bytes),
            _NONE,
            row_bytes,
            TYPE_CODES[rows.dtype],
            _weights(weights),
            _probs(_RETURN_PROBS, tables, probs, row_probs, self._own_window),
            self._guard(y, probs),
        )

    def _pull(
        self, tables: CudaTables, x: Tensor, rows: Tensor
    ) -> tuple[tuple[int, int, int, int], _Pair, _Pair, _Pair, int, _Pair]:
        row_bytes = _row_bytes(x)
        return (
            (tables.pulls, tables.rows, tables.visits, 0),
            _matrix(x),
            _window_rows(self._first_window, row_bytes),
            (rows.data_ptr(), row_bytes),
            row_bytes,
            (tables.rows + 4 * tables.entries, tables.num_rows - tables.entries),
        )

    def _guard(self, rows: Tensor | None, scalars: Tensor | None) -> tuple[int, int, int, int, int]:
        if not self._failed:
            return (0, 0, 0, 0, 0)
        return (self._failed, *_span(rows), *_span(scalars))


def _row_bytes(matrix: Tensor) -> int:
    return matrix.shape[1] * matrix.itemsize


def _matrix(matrix: Tensor) -> _Pair:
    return matrix.data_ptr(), matrix.stride(0) * matrix.itemsize


def _window_rows(window: int, row_bytes: int) -> _Pair:
    return window + ROWS_OFFSET, window_pitch(row_bytes)


def _span(tensor: Tensor | None) -> _Pair:
    return _NONE if tensor is None else (tensor.data_ptr(), tensor.nbytes)


def _weights(weights: Tensor | None) -> _Pair:
    return _NONE if weights is None else (weights.data_ptr(), TYPE_CODES[weights.dtype])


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
        *tables.routing_shape,
        tables.width,
        tables.entries,
        tables.cells,
        tables.terms,
        tables.origins,
        tables.rows,
    )
