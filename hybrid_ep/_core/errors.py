"""The errors that are not a wrong argument."""

from collections.abc import Iterable

ABORTED_TEXT = "This buffer was aborted. Close it, and build a new one."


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


def needs_absent(name: str) -> str:
    """The end of a sentence about a rank whose peer has left the group."""
    return (
        f"needs {name}, which has exited or was interrupted, or has aborted its buffer. Its own "
        "error says why."
    )
