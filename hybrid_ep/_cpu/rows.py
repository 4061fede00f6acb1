"""What the movers do to rows, with torch operations. They round where the kernels do."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from .._failure import Failure
from .memory import prefer_huge_pages
from .planner import Arrivals

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PIECE_VALUES = 2**17  # temporaries of this size stay in the cache


def bits(scalars: Tensor) -> Tensor:
    """Probs travel as integers, which works for every float type and rounds nothing."""
    return scalars.view(-1).view(INTEGERS[scalars.itemsize])


def poison_if_failed(failure: Failure, *results: Tensor | None) -> bool:
    if not failure.kind:
        return False
    for result in results:
        if result is not None:
            result.fill_(float("nan"))
    return True


def start_results(padding: Tensor, rows: Tensor, scalars: Tensor | None) -> None:
    """Zeroes the padding."""
    prefer_huge_pages(rows)
    rows[padding] = 0
    if scalars is not None:
        bits(scalars)[padding] = 0


def scatter(tokens: Tensor, arrivals: Arrivals, rows: Tensor) -> None:
    tokens, rows = _words(tokens, rows)
    for piece in _pieces(len(arrivals.rows), rows):
        rows.index_copy_(0, arrivals.rows[piece], tokens.index_select(0, arrivals.tokens[piece]))


def scatter_weighted(
    tokens: Tensor,
    arrivals: Arrivals,
    weights: Tensor,
    rows: Tensor,
    saved_rows: Tensor | None,
    dots: Tensor | None,
) -> None:
    for piece in _pieces(len(arrivals.rows), rows):
        wide, into = widen(tokens.index_select(0, arrivals.tokens[piece])), arrivals.rows[piece]
        rows[into] = (wide * weights[into, None].to(wide.dtype)).to(rows.dtype)
        if dots is not None and saved_rows is not None:
            dots[into] = (wide * saved_rows[into]).sum(1).to(dots.dtype)


def add_rows(
    sums: Tensor, into: Tensor, rows: Tensor, chosen: Tensor, weights: Tensor | None
) -> None:
    """sums[into] += rows[chosen] * weights[chosen], in order."""
    for piece in _pieces(len(chosen), rows):
        terms = widen(rows.index_select(0, chosen[piece]))
        if weights is not None:
            terms *= weights[chosen[piece], None].to(terms.dtype)
        sums.index_add_(0, into[piece], terms)


def push(rows: Tensor, weights: Tensor | None, arrivals: Arrivals, slots: Tensor) -> None:
    used, visit = arrivals.slots.unique_consecutive(return_inverse=True)
    sums = new_sums(len(used), rows)
    add_rows(sums, visit, rows, arrivals.rows, weights)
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
    try:
        return tokens.view(torch.int64), rows.view(torch.int64)
    except RuntimeError:
        return tokens, rows
