"""Tensors as the small structs of csrc/kernels/movers.h."""

from __future__ import annotations

from torch import Tensor

from .. import _C
from .._core.config import Settings
from .._core.counters import COUNTERS_OFFSET
from .._core.dtypes import TYPE_CODES, poison_byte
from .._transport.windows import Windows
from .tables import CudaTables

STAGE_PROBS, PULL_PROBS, PUSH_PROBS, RETURN_PROBS = range(1, 5)  # `ProbStep`
Pair = tuple[int, int]
Table = tuple[int, int, int, int, int]
Guard = tuple[int, ...]
NONE = (0, 0)
NO_PADDING = (0, 0, 0, 0)
NO_SPAN = (0, 0, 0)


def row_bytes_of(matrix: Tensor) -> int:
    return matrix.shape[1] * matrix.itemsize


def matrix_of(matrix: Tensor, first_row: int = 0) -> Pair:
    # Indexing the tuple is faster than parsing an argument.
    pitch = matrix.stride()[0] * matrix.itemsize
    return matrix.data_ptr() + first_row * pitch, pitch


def weights_of(weights: Tensor | None) -> Pair:
    return NONE if weights is None else (weights.data_ptr(), TYPE_CODES[weights.dtype])


def visits_of(tables: CudaTables, items: int, bounds: int, round_number: int = 0) -> Table:
    return items, bounds + 4 * round_number, tables.rows, tables.most_visits, 0


def span_of(result: Tensor | None) -> tuple[int, int, int]:
    if result is None:
        return NO_SPAN
    if result.is_contiguous() and not result.storage_offset():
        return result.data_ptr(), result.nbytes, poison_byte(result.dtype)
    whole = result.untyped_storage()  # of which these are some columns
    return whole.data_ptr(), whole.nbytes(), poison_byte(result.dtype)


class Guards:
    """Makes the movers' `Guard`s."""

    def __init__(self, settings: Settings, windows: Windows) -> None:
        self.counters = windows.address(settings.position, COUNTERS_OFFSET)
        has_peers = settings.ranks > 1
        self.failed = windows.address(settings.position, _C.FAILED_OFFSET) if has_peers else 0

    def __call__(
        self,
        rows: Tensor | None = None,
        scalars: Tensor | None = None,
        calls: int = 0,
        real_rows: int = 0,
    ) -> Guard:
        """For a mover that completes these results, and so many calls."""
        if not self.failed:
            return 0, 0, 0, 0, 0, 0, 0, self.counters, calls, real_rows
        return self.failed, *span_of(rows), *span_of(scalars), self.counters, calls, real_rows
