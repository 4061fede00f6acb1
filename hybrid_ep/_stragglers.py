"""Which ranks the others wait for, and whether the routing is why. docs/running.md has the rules.

Ranks on different rails never meet, so whom a rank has waited for may only have been passing on a
delay. A rank is therefore judged by how much less it waits than the rank that waits most.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple

# Waiting matters from this many seconds, and from these shares of the transfers and of all time.
_LEAST_SECONDS, _OF_TRANSFER, _OF_ELAPSED = 0.05, 0.1, 0.03
_SLOW_OF_WAIT = 0.3  # a slow rank waits so much less than the rank that waits most
_ROUTING_OF_WAIT = 0.5  # the routing is the cause if it explains so much of the waiting
_UNEXPLAINED_OF_ELAPSED = 0.1  # with no slow rank, other waiting matters from here
_STANDARD_ERRORS = 3


class Call(NamedTuple):
    """One rank's view of a dispatch or a combine's backward pass, until its next call."""

    number: int
    forward: bool
    rows: int
    earlier_wait: float  # since the statistics began
    busy: float | None  # None if there has been no next call
    wait: float
    routed_rows: int | None = None  # before any balancing


class Record(NamedTuple):
    """One rank's. Times are in seconds."""

    wait: float
    transfer: float
    rows: int
    elapsed: float = 0
    dispatches: int = 0  # of which `calls` are a sample
    calls: Sequence[Call] = ()


class Findings(NamedTuple):
    slow_ranks: list[int]
    lateness: list[float]  # of each rank
    imbalance: float
    cause: str | None
    wait: float  # a rank's, on average
    routing_wait: float  # of that, what the rows explain
    routing_imbalance: float


def examine(records: Sequence[Record], resolution: float = 0) -> Findings:
    """`resolution` is the wait that the back end's own polling may account for."""
    by_number = [{call.number: call for call in record.calls} for record in records]
    common = sorted(set.intersection(*map(set, by_number)))
    calls = [[theirs[number] for theirs in by_number] for number in common]
    forward = [call for call in calls if call[0].forward]

    waits = [record.wait for record in records]
    parts = _waits_in_parts(waits, forward)

    def lasting(total: float, in_parts: list[float]) -> float:
        """Leaves out what happened only once, as when one rank started late or saved a file."""
        return min(total, len(parts) * median(in_parts))

    lateness = [
        lasting(max(waits) - wait, [max(part) - part[rank] for part in parts])
        for rank, wait in enumerate(waits)
    ]
    longest = lasting(max(waits), [max(part) for part in parts])
    wait = lasting(fmean(waits), [fmean(part) for part in parts])
    transfer = median(record.transfer for record in records)
    elapsed = max(max(record.elapsed, record.wait + record.transfer) for record in records)
    matters = max(_LEAST_SECONDS, resolution, _OF_TRANSFER * transfer, _OF_ELAPSED * elapsed)
    slow = [r for r, late in enumerate(lateness) if late >= max(matters, _SLOW_OF_WAIT * longest)]

    timed = [call for call in calls if all(each.busy is not None for each in call)]
    explained = sum(
        _explained([call for call in timed if call[0].forward == forward])
        for forward in (True, False)
    )
    explained = min(wait, explained * records[0].dispatches / max(1, len(calls)))
    cause = None
    if (slow or wait >= matters) and explained >= _ROUTING_OF_WAIT * wait:
        cause = "routing"
    elif slow or wait >= max(matters, transfer, _UNEXPLAINED_OF_ELAPSED * elapsed):
        cause = "machine"

    rows = [[each.rows for each in call] for call in forward] or [[each.rows for each in records]]
    routed = [
        [each.rows if each.routed_rows is None else each.routed_rows for each in call]
        for call in forward
    ]
    before, after = _imbalance(routed or rows), _imbalance(rows)
    return Findings(slow, lateness, after, cause, wait, explained, before)


def _imbalance(dispatches: list[list[int]]) -> float:
    return fmean([max(rows) / fmean(rows) for rows in dispatches if any(rows)] or [1])


def _waits_in_parts(waits: list[float], forward: list[list[Call]]) -> list[list[float]]:
    """Every rank's wait in each third of the time, if there were calls enough to cut it."""
    if len(forward) < 3:
        return [waits]
    cuts = [[each.earlier_wait for each in forward[len(forward) * n // 3]] for n in (1, 2)]
    return [
        [end - start for start, end in zip(starts, ends, strict=True)]
        for starts, ends in pairwise([[0.0] * len(waits), *cuts, waits])
    ]


def _explained(calls: list[list[Call]]) -> float:
    """A rank's wait, on average, for the busiest rank to work through its extra rows."""
    most_cost, total = _most_cost_of_a_row(calls), 0.0
    for call in calls:
        busiest = max(call, key=lambda each: each.rows)
        cost = min(most_cost, (busiest.busy or 0) / max(1, busiest.rows))
        total += fmean(min(each.wait, cost * (busiest.rows - each.rows)) for each in call)
    return total


def _most_cost_of_a_row(calls: list[list[Call]]) -> float:
    """A bound from how the ranks' times follow their rows. Each rank's mean and each call's are
    taken off first: a rank that is always slow and always busy proves nothing."""
    freedom = (len(calls) - 1) * (len(calls[0]) - 1) - 1 if calls else 0
    if freedom < 1:
        return math.inf
    rows = _centred([[each.rows for each in call] for call in calls])
    busy = _centred([[each.busy or 0 for each in call] for call in calls])
    spread = math.fsum(x * x for x in rows)
    if spread < 1e-3:  # rounding's
        return math.inf
    slope = math.fsum(x * y for x, y in zip(rows, busy, strict=True)) / spread
    misfit = math.fsum((y - slope * x) ** 2 for x, y in zip(rows, busy, strict=True))
    return max(0, slope + _STANDARD_ERRORS * math.sqrt(misfit / freedom / spread))


def _centred(table: list[list[float]]) -> list[float]:
    """All its values, less their rows' means and their columns'."""
    table = [[x - mean for x in row] for row, mean in zip(table, map(fmean, table), strict=True)]
    means = list(map(fmean, zip(*table, strict=True)))
    return [x - mean for row in table for x, mean in zip(row, means, strict=True)]
