"""The errors that are not a wrong argument."""

from collections.abc import Iterable


class HybridEPError(RuntimeError):
    """Something went wrong between ranks, or with the buffer's state."""


class RoutingError(HybridEPError):
    """An expert id is out of range. The buffer stays usable."""


class PeerTimeout(HybridEPError):
    """A peer did not arrive in time. Final: the buffer can only be closed."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks: list[int] = sorted(ranks)
        """The ranks of the group that did not arrive."""


class RankMismatch(HybridEPError):
    """Ranks met with different operations. Final: the buffer can only be closed."""


class CaptureError(HybridEPError):
    """A call cannot be captured in a CUDA graph. Nothing has been sent."""


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 3', or 'ranks 1, 3'."""
    listed = sorted(ranks)
    return f"rank{'s' * (len(listed) != 1)} {', '.join(map(str, listed))}"


def disagreement(by_rank: Iterable[object]) -> str | None:
    """'8 on ranks 0, 1; 4 on rank 2', or None if all have one value."""
    holders: dict[object, list[int]] = {}
    for rank, value in enumerate(by_rank):
        holders.setdefault(value, []).append(rank)
    if len(holders) < 2:
        return None
    return "; ".join(f"{value} on {name_ranks(ranks)}" for value, ranks in holders.items())
