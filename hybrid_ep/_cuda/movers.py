"""Each phase of an exchange, as one of the two movers with its table (csrc/kernels/movers.h)."""

from __future__ import annotations

from torch import Tensor

from .. import _C
from .._core.config import Settings
from .._core.dtypes import TYPE_CODES
from .._core.layout import window_pitch
from .._core.payload import Cargo
from .._transport.windows import Windows
from .scatter import Scatter
from .structs import (
    NONE,
    PULL_PROBS,
    PUSH_PROBS,
    RETURN_PROBS,
    STAGE_PROBS,
    Guards,
    Pair,
    matrix_of,
    row_bytes_of,
    visits_of,
    weights_of,
)
from .tables import CudaTables


class CudaMovers:
    def __init__(
        self, settings: Settings, queue: _C.Queue, windows: Windows, guards: Guards
    ) -> None:
        self._queue = queue
        self._scatter = Scatter(queue, guards)
        self._first_window = windows.base
        self._own_window = windows.address(settings.position)
        self._guard = guards
        self._has_peers = settings.ranks > 1

    def stage(self, tables: CudaTables, cargo: Cargo) -> None:
        probs = _probs(STAGE_PROBS, tables, cargo.probs, None, self._own_window)
        table = (0, 0, 0, tables.request.tokens, 1)
        self._scatter.stage(cargo, table, 0, _staged(self._own_window, tables, cargo), probs)

    def pull(self, tables: CudaTables, cargo: Cargo) -> None:
        windows = _staged(self._first_window, tables, cargo) if self._has_peers else NONE
        self._scatter.pull(
            tables,
            cargo,
            visits_of(tables, tables.pulls, tables.pull_bounds),
            None,
            windows,
            tables.padding,
            _probs(PULL_PROBS, tables, cargo.probs, cargo.row_probs, self._first_window),
            last=True,
        )

    def push(
        self, tables: CudaTables, rows: Tensor, weights: Tensor | None, row_probs: Tensor | None
    ) -> None:
        row_bytes = row_bytes_of(rows)
        self._queue.sum_rows(
            visits_of(tables, tables.pushes, tables.push_bounds),
            matrix_of(rows),
            NONE,
            NONE,
            _slots(self._first_window, tables, row_bytes),
            row_bytes,
            TYPE_CODES[rows.dtype],
            weights_of(weights),
            _probs(PUSH_PROBS, tables, None, row_probs, self._first_window),
            self._guard(),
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
            (0, 0, tables.terms, tables.request.tokens, tables.width),
            matrix_of(rows),
            _slots(self._own_window, tables, row_bytes),
            (y.data_ptr(), row_bytes),
            NONE,
            row_bytes,
            TYPE_CODES[rows.dtype],
            weights_of(weights),
            _probs(RETURN_PROBS, tables, probs, row_probs, self._own_window),
            self._guard(y, probs, calls=1),
        )


def _staged(window: int, tables: CudaTables, cargo: Cargo) -> Pair:
    offset, pitch = cargo.staging(tables.layout)
    return window + offset, pitch


def _slots(window: int, tables: CudaTables, row_bytes: int) -> Pair:
    return window + tables.layout.slots_offset, window_pitch(row_bytes)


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
        *tables.routes,
    )
