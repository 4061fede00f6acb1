"""Waiting apart from transfer: one rank's statistics, and a group's report."""

from dataclasses import dataclass
from statistics import median

from ._core.config import Config
from ._core.status import Counters

# The rank that waits least is the slowest if the others' extra wait is at least this much of their
# whole wait, and of their transfers.
_OF_WAIT, _OF_TRANSFER = 0.2, 0.1
_MORE_ROWS = 1.1


@dataclass(frozen=True)
class Stats:
    """What a rank has done since its buffer was built or reset, replays of graphs included."""

    calls: int
    """Plans, dispatches, combines, and their backward passes."""
    wait_seconds: float
    """Spent waiting for peers to arrive."""
    transfer_seconds: float
    """Spent moving rows."""
    waited_for: list[float]
    """The wait for each rank of the group. Waits overlap, and a rail's is counted for all of it."""
    rows_received: int
    """Real rows that forward dispatches have delivered here."""
    network_bytes: int
    """Of rows, scales and probs sent to other nodes."""


def read_stats(counters: Counters, config: Config) -> Stats:
    waited_for = [0.0] * config.ranks
    for rank in range(config.ranks):
        node, local_rank = divmod(rank, config.local_ranks)
        if node == config.node:
            waited_for[rank] = counters.waited_for_ns[local_rank] / 1e9
        elif local_rank == config.local_rank:
            waited_for[rank] = counters.rail_wait_ns / 1e9
    # No kernel of ours runs during a transfer over the network.
    transfer = counters.span_ns - counters.wait_ns if config.nodes > 1 else counters.mover_ns
    return Stats(
        counters.calls,
        counters.wait_ns / 1e9,
        max(0, transfer) / 1e9,
        waited_for,
        counters.rows_received,
        counters.network_bytes,
    )


@dataclass(frozen=True)
class Report:
    """Every rank's statistics. `str()` is a table for people."""

    stats: list[Stats]

    @property
    def slowest_rank(self) -> int | None:
        """The rank that the others wait for, if one stands out.

        It is the one that waits least. Ranks on different rails never meet, so whom a rank has
        waited for may only have been passing on the delay.
        """
        if len(self.stats) == 1:
            return None
        rank = min(range(len(self.stats)), key=lambda rank: self.stats[rank].wait_seconds)
        wait = self._others(rank, "wait_seconds")
        least = max(_OF_WAIT * wait, _OF_TRANSFER * self._others(rank, "transfer_seconds"))
        return rank if wait - self.stats[rank].wait_seconds > least else None

    def __str__(self) -> str:
        rows = [
            (
                "rank",
                "calls",
                "wait ms",
                "transfer ms",
                "rows received",
                "network MB",
                "waited most for",
            )
        ]
        for rank, stats in enumerate(self.stats):
            longest = max(stats.waited_for)
            rows.append(
                (
                    str(rank),
                    f"{stats.calls:,}",
                    f"{stats.wait_seconds * 1e3:,.1f}",
                    f"{stats.transfer_seconds * 1e3:,.1f}",
                    f"{stats.rows_received:,}",
                    f"{stats.network_bytes / 1e6:,.1f}",
                    f"rank {stats.waited_for.index(longest)}" if longest else "-",
                )
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
        return "\n".join([*lines, self._verdict()])

    def _verdict(self) -> str:
        rank = self.slowest_rank
        if rank is None:
            return "No rank keeps the others waiting."
        slowest, usual = self.stats[rank], self._others(rank, "rows_received")
        lag = self._others(rank, "wait_seconds") - slowest.wait_seconds
        cause = (
            "more rows than the others ({}), so look at the routing"
            if slowest.rows_received > _MORE_ROWS * usual
            else "no more rows than the others ({}), so look at its machine or its host code"
        ).format(f"{slowest.rows_received:,} against {usual:,.0f}")
        return f"The others waited {lag * 1e3:,.1f} ms for rank {rank}.\nIt received {cause}."

    def _others(self, rank: int, name: str) -> float:
        values = [getattr(stats, name) for other, stats in enumerate(self.stats) if other != rank]
        return float(median(values))
