"""Launches the scatter kernels that a cargo's form needs, for either hop."""

from __future__ import annotations

from .. import _C
from .._core.dtypes import TYPE_CODES
from .._core.layout import scales_offset
from .._core.payload import Cargo
from .structs import (
    NO_PADDING,
    NO_SPAN,
    NONE,
    Guards,
    Pair,
    Table,
    matrix_of,
    row_bytes_of,
    span_of,
    weights_of,
)
from .tables import CudaTables, Padding


class Scatter:
    def __init__(self, queue: _C.Queue, guards: Guards) -> None:
        self._queue = queue
        self._guard = guards

    def stage(
        self, cargo: Cargo, table: Table, first_token: int, to: Pair, probs: tuple[int, ...]
    ) -> None:
        x, scales, guard = cargo.x, cargo.scales, self._guard()
        places, value_bytes = (table, matrix_of(x, first_token), NONE, to), cargo.value_bytes
        if cargo.quantises:
            form = (TYPE_CODES[x.dtype], x.shape[1], False, False, *_behind(to, cargo), *NO_SPAN)
            self._queue.scatter_rows_fp8(*places, value_bytes, NO_PADDING, probs, guard, form)
        elif scales is not None or not cargo.in_place:
            self._queue.scatter_rows(*places, value_bytes, NO_PADDING, probs, guard)
        elif probs:
            self._queue.scatter_rows(*places, 0, NO_PADDING, probs, guard)
        if scales is not None:
            places = (table, matrix_of(scales, first_token), NONE, _behind(to, cargo))
            self._queue.scatter_rows(*places, row_bytes_of(scales), NO_PADDING, (), guard)

    def pull(
        self,
        tables: CudaTables,
        cargo: Cargo,
        table: Table,
        own_bank: Pair | None,
        windows: Pair,
        padding: Padding,
        probs: tuple[int, ...],
        last: bool,
    ) -> None:
        """Without `own_bank`, this rank's tokens come straight from the cargo. Only the last pull
        of an operation marks its results after a failure."""
        x, rows, row_scales = cargo.x, cargo.rows, cargo.row_scales
        own = own_bank or matrix_of(x)
        common = (table, own, windows, matrix_of(rows), row_bytes_of(rows), padding)
        counted = (cargo.is_call, tables.real_rows if cargo.is_forward else 0)
        guard = self._guard(rows, cargo.row_scalars, *counted) if last else self._guard()
        if cargo.weights is not None:
            saved = NONE if cargo.saved_rows is None else matrix_of(cargo.saved_rows)
            form = (TYPE_CODES[x.dtype], weights_of(cargo.weights), saved, weights_of(cargo.dots))
            self._queue.scatter_rows_weighted(*common, guard, *form)
        elif cargo.quantises:
            source = (TYPE_CODES[x.dtype], x.shape[1], own_bank is not None, row_scales is None)
            out = NONE if row_scales is None else matrix_of(row_scales)
            marked = span_of(row_scales) if last and self._guard.failed else NO_SPAN
            self._queue.scatter_rows_fp8(*common, probs, guard, (*source, *out, *marked))
        else:
            self._queue.scatter_rows(*common, probs, guard)
        if cargo.scales is not None and row_scales is not None:
            own = matrix_of(cargo.scales) if own_bank is None else _behind(own_bank, cargo)
            places = (table, own, _behind(windows, cargo), matrix_of(row_scales))
            guard = self._guard(row_scales if last else None)
            self._queue.scatter_rows(*places, row_bytes_of(row_scales), padding, (), guard)


def _behind(tokens: Pair, cargo: Cargo) -> Pair:
    """Where their scales lie."""
    return tokens[0] + scales_offset(cargo.value_bytes), tokens[1]
