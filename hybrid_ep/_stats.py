"""Waiting apart from transfer: one rank's statistics, and a group's report."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean, median
from typing import Any

from ._core.config import Config
from ._core.counters import Counters, History
from ._core.members import Members
from ._protocol.exchange import Exchange
from ._stragglers import Call, Findings, Record, examine

# The rank that waits least is the slowest if the others' extra wait is at least this much of their
# whole wait, and of their transfers.
_OF_WAIT, _OF_TRANSFER = 0.2, 0.1

_HEADINGS: tuple[str, ...] = (
    *("rank", "job rank", "host", "calls", "wait ms", "transfer ms"),
    *("rows received", "dropped", "network MB", "waited most for"),
)
_BALANCING = (
    "Spare experts can even it out within a node: Buffer(..., spare_experts=2) and "
    "plan(..., balance=True)."
)
_UNUSED_BALANCING = (
    "No replica has evened it out. See that plans have balance=True, and that min_replica_rows is "
    "not too high. Rows move only within a node."
)
_MORE_BALANCING = (
    "More spare_experts, or a lower min_replica_rows, may even it out further within a node."
)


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
    rows_dropped: int = 0
    """Rows for this rank's experts that static plans had no room for."""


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
        counters.rows_dropped,
    )


@dataclass(frozen=True)
class Report:
    """Every rank's statistics, and what they show. `str()` is a table and a verdict for people."""

    stats: list[Stats]
    _examined: Findings | None = field(default=None, repr=False, compare=False)
    _config: Config | None = field(default=None, repr=False, compare=False)

    @property
    def slow_ranks(self) -> list[int]:
        """Every rank that the others persistently wait for, in ascending order."""
        return list(self._findings.slow_ranks)

    @property
    def slowest_rank(self) -> int | None:
        """The rank that waits least, if that makes it stand out from most of the others."""
        if len(self.stats) == 1:
            return None
        rank = min(range(len(self.stats)), key=lambda rank: self.stats[rank].wait_seconds)
        others = self.stats[:rank] + self.stats[rank + 1 :]
        wait = median(each.wait_seconds for each in others)
        least = max(_OF_WAIT * wait, _OF_TRANSFER * median(s.transfer_seconds for s in others))
        return rank if wait - self.stats[rank].wait_seconds > least else None

    @property
    def imbalance(self) -> float:
        """The busiest rank's rows over the mean, for each dispatch and then averaged."""
        return self._findings.imbalance

    @property
    def routing_imbalance(self) -> float:
        """The same before balancing: with every row at its expert's owner."""
        return self._findings.routing_imbalance

    @property
    def cause(self) -> str | None:
        """None if waiting is small, "routing" if the rows explain it, and otherwise "machine"."""
        return self._findings.cause

    def as_dict(self) -> dict[str, float]:
        """Numbers for TensorBoard or Weights & Biases. The names are the same in every report."""
        numbers: dict[str, float] = {"calls": max(each.calls for each in self.stats)}
        for name in ("wait_seconds", "transfer_seconds", "rows_received"):
            values = [getattr(each, name) for each in self.stats]
            numbers |= {f"{name}_mean": fmean(values), f"{name}_max": max(values)}
        slowest = self.slowest_rank
        return numbers | {
            "rows_dropped": sum(each.rows_dropped for each in self.stats),
            "network_bytes": sum(each.network_bytes for each in self.stats),
            "imbalance": self.imbalance,
            "routing_imbalance": self.routing_imbalance,
            "slow_ranks": len(self.slow_ranks),
            "slowest_rank": -1 if slowest is None else slowest,
            "cause_routing": int(self.cause == "routing"),
            "cause_machine": int(self.cause == "machine"),
        }

    def __str__(self) -> str:
        rows = [_HEADINGS]
        for rank, stats in enumerate(self.stats):
            longest = max(stats.waited_for)
            job_rank, host = self._members.by_rank.get(rank, ("-", None))
            rows.append(
                (
                    str(rank),
                    str(job_rank),
                    host or "-",
                    f"{stats.calls:,}",
                    f"{stats.wait_seconds * 1e3:,.1f}",
                    f"{stats.transfer_seconds * 1e3:,.1f}",
                    f"{stats.rows_received:,}",
                    f"{stats.rows_dropped:,}",
                    f"{stats.network_bytes / 1e6:,.1f}",
                    f"rank {stats.waited_for.index(longest)}" if longest else "-",
                )
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
        return "\n".join([*lines, *self._verdict()])

    @property
    def _members(self) -> Members:
        return self._config.members if self._config else Members()

    @cached_property
    def _findings(self) -> Findings:
        return self._examined or examine([_record(stats) for stats in self.stats])

    def _verdict(self) -> list[str]:
        found, name = self._findings, self._members.name
        lines = [
            f"The others waited {found.lateness[rank] * 1e3:,.1f} ms for {name(rank)}."
            for rank in found.slow_ranks
        ]
        if not lines and found.cause != "routing":
            lines.append("No rank keeps the others waiting.")
        if found.cause and not found.slow_ranks:
            lines.append(f"Ranks waited {found.wait * 1e3:,.1f} ms each, for one or another.")
        rows = f"In a dispatch, the busiest rank gets {found.imbalance:.2f} times the mean of rows."
        is_balanced = found.routing_imbalance != found.imbalance
        if is_balanced:
            rows += f" Without balancing it would get {found.routing_imbalance:.2f} times."
        if found.cause is None:
            return [*lines, rows]
        share = f"{found.routing_wait / (found.wait or 1):.0%} of the waiting"
        if found.cause == "routing":
            verdict = f"The rows explain {share}, so look at the routing."
            return [*lines, f"{rows} {verdict}", *self._advise_balancing(is_balanced)]
        where = "the slow ranks' machines" if found.slow_ranks else "the machines"
        verdict = f"The rows explain only {share}, so look at {where} and host code."
        return [*lines, f"{rows} {verdict}"]

    def _advise_balancing(self, is_balanced: bool) -> list[str]:
        if self._config is None or self._config.local_ranks == 1:
            return []
        if not self._config.spare_experts:
            return [_BALANCING]
        return [_MORE_BALANCING if is_balanced else _UNUSED_BALANCING]


def make_report(exchange: Exchange) -> Report:
    """Collective. Only one rank receives the samples and examines them."""
    config = exchange.config

    def read(group: list[list[int]]) -> list[Stats]:
        return [
            read_stats(Counters.from_words(words), replace(config, rank=rank))
            for rank, words in enumerate(group)
        ]

    def summarize(group: list[Any]) -> tuple[list[list[int]], Findings]:
        counters = [words for words, *_ in group]
        stats = read(counters)
        records = [_record(each, *theirs[1:]) for each, theirs in zip(stats, group, strict=True)]
        return counters, examine(records, stats[0].calls * exchange.backend.wait_resolution)

    counters, findings = exchange.report(_describe, summarize)
    return Report(read(counters), Findings(*findings), config)


def _describe(counters: Counters, history: History) -> list[Any]:
    """What `_record` needs. Times are in whole microseconds, which keeps the message short."""
    samples = [
        [s.number, s.forward, s.rows, s.routed_rows - s.rows]
        + [-(-ns // 1000) for ns in (s.waited_ns, s.span_ns, s.wait_ns)]
        for s in history.samples
        if s.number
    ]
    elapsed = (history.last_at - history.first_at) // 1000
    return [counters.words(), elapsed, history.since_reset, samples]


def _record(
    stats: Stats, elapsed: int = 0, dispatches: int = 0, samples: list[list[int]] | None = None
) -> Record:
    calls = []
    for number, forward, rows, given_away, before, span, wait in samples or ():
        times = before / 1e6, (span - wait) / 1e6 if span else None, wait / 1e6
        calls.append(Call(number, bool(forward), rows, *times, rows + given_away))
    totals = stats.wait_seconds, stats.transfer_seconds, stats.rows_received
    return Record(*totals, elapsed / 1e6, dispatches, calls)
