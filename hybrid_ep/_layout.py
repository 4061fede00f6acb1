"""Where things lie in a window."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ._limits import MAX_ROUTES, MAX_TOKENS, MAX_TOP_K, WINDOW_STRIDE
from ._settings import Settings

CONTROL_BYTES = 16384
ROWS_OFFSET = CONTROL_BYTES
_WIDEST_SCALAR = 8


def round_up(value: int, multiple: int) -> int:
    return value + -value % multiple


def window_pitch(row_bytes: int) -> int:
    """Bytes from one row of a window to the next: whole 32-byte sectors, so none is shared."""
    return round_up(row_bytes, 32)


@dataclass(frozen=True)
class Layout:
    """Control, rows, scalars and planning, in that order; the same on every rank.

    The rows are staged tokens during a dispatch, and slots during a combine. A plan keeps the
    layout that it was made with. It fits any later window, and layouts may overlap each other
    freely, because no data stays in a window from one operation to the next.
    """

    max_tokens: int
    top_k: int
    slots_per_token: int
    scalars_offset: int
    planning_offset: int
    nbytes: int

    @property
    def routes(self) -> int:
        return self.max_tokens * self.top_k

    def holds(self, tokens: int, top_k: int) -> bool:
        return tokens <= self.max_tokens and top_k <= self.top_k


def lay_out(
    settings: Settings, max_tokens: int, top_k: int, planning_bytes: Callable[[int], int]
) -> Layout:
    """Raises ValueError past the limits. `planning_bytes` is the back end's, given the routes."""
    routes = max_tokens * top_k
    if max_tokens > MAX_TOKENS:
        raise ValueError(f"{max_tokens:,} tokens on a rank is past the limit of {MAX_TOKENS:,}.")
    if top_k > MAX_TOP_K:
        raise ValueError(f"{top_k:,} experts for a token is past the top_k limit of {MAX_TOP_K:,}.")
    if settings.ranks * routes > MAX_ROUTES:
        raise ValueError(
            f"{settings.ranks} ranks x {max_tokens:,} tokens x top_k {top_k} could put more than "
            f"the limit of {MAX_ROUTES:,} rows on one rank. Lower max_tokens or top_k."
        )
    # A rank's own rows bypass the window, so a token needs a slot for each *other* rank.
    slots = min(top_k, settings.ranks - 1)
    scalars = round_up(ROWS_OFFSET + max_tokens * slots * window_pitch(settings.row_bytes), 128)
    planning = round_up(scalars + routes * _WIDEST_SCALAR, 128)
    nbytes = planning + planning_bytes(routes)
    if nbytes > WINDOW_STRIDE:
        raise ValueError(
            f"{max_tokens:,} tokens x {slots} slots x {settings.row_bytes:,} bytes needs a window "
            f"of {nbytes:,} bytes, past the limit of {WINDOW_STRIDE:,}. Lower max_tokens."
        )
    return Layout(max_tokens, top_k, slots, scalars, planning, nbytes)
