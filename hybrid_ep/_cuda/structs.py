"""Tensors as the small structs of csrc/kernels/movers.h."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from .. import _C
from .._settings import Settings
from .._signature import TYPE_CODES
from .._window import Windows
from .tables import CudaTables

STAGE_PROBS, PULL_PROBS, PUSH_PROBS, RETURN_PROBS = range(1, 5)  # `ProbStep`
Pair = tuple[int, int]
Guard = tuple[int, int, int, int, int]
NONE = (0, 0)


def row_bytes_of(matrix: Tensor) -> int:
    return matrix.shape[1] * matrix.itemsize


def matrix_of(matrix: Tensor) -> Pair:
    return matrix.data_ptr(), matrix.stride(0) * matrix.itemsize


def weights_of(weights: Tensor | None) -> Pair:
    return NONE if weights is None else (weights.data_ptr(), TYPE_CODES[weights.dtype])


def padding_of(tables: CudaTables) -> Pair:
    return tables.rows + 4 * tables.entries, tables.num_rows - tables.entries


def guard_of(
    settings: Settings, windows: Windows
) -> Callable[[Tensor | None, Tensor | None], Guard]:
    """Makes the guard of a mover with these results."""
    if settings.ranks == 1:
        return lambda rows, scalars: (0, 0, 0, 0, 0)
    failed = windows.address(settings.position, _C.FAILED_OFFSET)
    return lambda rows, scalars: (failed, *_span(rows), *_span(scalars))


def _span(tensor: Tensor | None) -> Pair:
    return NONE if tensor is None else (tensor.data_ptr(), tensor.nbytes)
