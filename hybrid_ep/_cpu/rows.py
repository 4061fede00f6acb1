"""What the movers do to rows, with torch operations. They round where the kernels do."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .._core.dtypes import ELEMENT_TYPES
from .tables import Arrivals

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PIECE_VALUES = 2**17  # temporaries of this size stay in the cache


def bits(scalars: Tensor) -> Tensor:
    """Probs travel as integers, which works for every float type and rounds nothing."""
    return scalars.view(-1).view(INTEGERS[scalars.itemsize])


def as_bytes(matrix: Tensor) -> Tensor:
    """A view. Torch's own refuses the strides that it gives to some empty and narrow matrices."""
    size, (rows, columns) = matrix.itemsize, matrix.shape
    place = (matrix.storage_offset() * size, (rows, columns * size), (matrix.stride(0) * size, 1))
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(matrix.untyped_storage(), *place)


def typed(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Contiguous bytes as a type."""
    return matrix.view(dtype) if matrix.numel() else matrix.to(dtype)


def poison(*results: Tensor | None) -> None:
    for result in results:
        if result is not None:
            matrix = result if result.dim() == 2 else result[None]
            as_bytes(matrix).fill_(ELEMENT_TYPES[result.dtype].poison)


def gather(matrix: Tensor, chosen: Tensor | slice, out: Tensor) -> None:
    matrix, out = _words(matrix, out)
    out.copy_(matrix[chosen] if isinstance(chosen, slice) else matrix.index_select(0, chosen))


def returned_probs(row_probs: Tensor, arrivals: Arrivals) -> Tensor:
    """As bits. A dropped route's is zero."""
    kept = arrivals.rows >= 0
    returned = bits(row_probs).new_zeros(len(kept))
    return returned.masked_scatter_(kept, bits(row_probs)[arrivals.rows[kept]])


def scatter(tokens: Tensor, arrivals: Arrivals, rows: Tensor) -> None:
    tokens, rows = _words(tokens, rows)
    for piece in _pieces(len(arrivals.rows), rows):
        rows.index_copy_(0, arrivals.rows[piece], tokens.index_select(0, arrivals.tokens[piece]))


def scatter_weighted(
    read_tokens: Callable[[Tensor], Tensor],
    arrivals: Arrivals,
    weights: Tensor,
    rows: Tensor,
    saved_rows: Tensor | None,
    dots: Tensor | None,
) -> None:
    for piece in _pieces(len(arrivals.rows), rows):
        wide = widen(read_tokens(arrivals.tokens[piece]))
        into = arrivals.rows[piece]
        rows[into] = (wide * weights[into, None].to(wide.dtype)).to(rows.dtype)
        if dots is not None and saved_rows is not None:
            dots[into] = (wide * saved_rows[into]).sum(1).to(dots.dtype)


def add_rows(
    sums: Tensor, into: Tensor, rows: Tensor, chosen: Tensor, weights: Tensor | None
) -> None:
    """sums[into] += rows[chosen] * weights[chosen], in order. A row of -1 adds nothing."""
    into, chosen = into[chosen >= 0], chosen[chosen >= 0]
    for piece in _pieces(len(chosen), rows):
        sources = widen(rows.index_select(0, chosen[piece]))
        if weights is not None:
            sources *= weights[chosen[piece], None].to(sources.dtype)
        sums.index_add_(0, into[piece], sources)


def push(rows: Tensor, weights: Tensor | None, arrivals: Arrivals, slots: Tensor) -> None:
    used, token = arrivals.slots.unique_consecutive(return_inverse=True)
    sums = new_sums(len(used), rows)
    add_rows(sums, token, rows, arrivals.rows, weights)
    slots[used] = sums.to(rows.dtype)


def sum_slots(
    rows: Tensor,
    weights: Tensor | None,
    own: Arrivals,
    slots: Tensor,
    slots_used: Tensor,
    slots_per_token: int,
    out: Tensor,
) -> None:
    sums = new_sums(len(out), rows)
    add_rows(sums, own.tokens, rows, own.rows, weights)
    for slot in range(slots_per_token):
        (tokens,) = (slots_used > slot).nonzero(as_tuple=True)
        add_rows(sums, tokens, slots, tokens * slots_per_token + slot, None)
    out.copy_(sums)


def widen(rows: Tensor) -> Tensor:
    return rows if rows.dtype is torch.float64 else rows.float()


def new_sums(count: int, like: Tensor) -> Tensor:
    return widen(like[:0]).new_zeros((count, like.shape[1]))


def _pieces(count: int, like: Tensor) -> Iterator[slice]:
    step = max(1, _PIECE_VALUES // max(1, like.shape[1]))
    return (slice(first, first + step) for first in range(0, count, step))


def _words(tokens: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Torch copies by the element, so the wider the better."""
    for word in (torch.int64, torch.int16):
        with contextlib.suppress(RuntimeError):
            return tokens.view(word), rows.view(word)
    return tokens, rows
