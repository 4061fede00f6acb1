"""Finding the nodes, by trying to map each other's memory. No name or attribute is trusted."""

import contextlib
import secrets
from collections.abc import Collection, Sequence
from typing import NamedTuple

from .._core.errors import name_ranks
from .._core.limits import MAX_LOCAL_RANKS, MAX_NODES
from .ipc import Memory, Sharing
from .rendezvous import Rendezvous

_DURING = "Buffer()"
_MARK_BYTES = 16


class Nodes(NamedTuple):
    """Nodes are runs of adjacent ranks, all of one size. The same on every rank."""

    size: int
    fabric: bool  # whether their ranks share memory by fabric handles, not descriptors
    is_slow: bool
    finding: str  # what was found, and why


class _Trial(NamedTuple):
    reach: list[set[int]]  # for each rank, those whose memory it could read
    obstacle: str | None  # the first of any rank


def find_nodes(memory: Memory, rendezvous: Rendezvous, ranks_per_node: int | None) -> Nodes:
    """Collective. Raises on every rank or on none."""
    ranks = rendezvous.ranks
    candidates = [_candidates(rank, ranks, ranks_per_node) for rank in range(ranks)]
    best = largest_node(candidates)
    trial, fabric = _Trial([set(theirs) for theirs in candidates], None), False
    if best > 1:
        trial = _try(memory, rendezvous, candidates[rendezvous.rank], fabric=False)
    size = largest_node(trial.reach)
    if size < best:
        wider = _try(memory, rendezvous, candidates[rendezvous.rank], fabric=True)
        if (wider_size := largest_node(wider.reach)) > size:
            trial, fabric, size = wider, True, wider_size
    if ranks // size > MAX_NODES:
        raise ValueError(
            f"The group is {ranks // size} nodes of {size}, past the limit of {MAX_NODES} nodes. "
            f"{_describe(trial, size, slow=True)}"
        )
    wanted = min(ranks, ranks_per_node or 2)
    slow = size < wanted or any(len(reach) > size for reach in trial.reach)
    return Nodes(size, fabric, slow, _describe(trial, size, slow))


def largest_node(reach: Sequence[Collection[int]]) -> int:
    """The largest size for which every run of adjacent ranks is within each member's reach."""

    def works(size: int) -> bool:
        return len(reach) % size == 0 and all(
            rank // size * size + local_rank in theirs
            for rank, theirs in enumerate(reach)
            for local_rank in range(size)
        )

    return next(filter(works, range(min(len(reach), MAX_LOCAL_RANKS), 0, -1)))


def _candidates(rank: int, ranks: int, ranks_per_node: int | None) -> range:
    first, end = max(0, rank - MAX_LOCAL_RANKS + 1), min(ranks, rank + MAX_LOCAL_RANKS)
    if ranks_per_node is None:
        return range(first, end)
    start = rank - rank % ranks_per_node
    return range(max(first, start), min(end, start + ranks_per_node))


def _try(memory: Memory, rendezvous: Rendezvous, candidates: range, *, fabric: bool) -> _Trial:
    """Each rank writes a random mark in a small allocation, and looks for those of the others."""
    nbytes, mark = memory.granularity, secrets.token_bytes(_MARK_BYTES)

    def unreserve(base: int) -> None:
        memory.unreserve(base, len(candidates) * nbytes)

    with contextlib.ExitStack() as cleanup:
        base = rendezvous.build(lambda: memory.reserve(len(candidates) * nbytes), undo=unreserve)
        cleanup.callback(unreserve, base)
        addresses = {peer: base + index * nbytes for index, peer in enumerate(candidates)}
        sharing = Sharing(memory, rendezvous, fabric, addresses, nbytes)
        cleanup.callback(sharing.unmap)
        sharing.run(mark, _DURING)
        seen = []
        for peer in sharing.mapped:
            with contextlib.suppress(OSError):
                seen.append([peer, memory.read(addresses[peer], _MARK_BYTES).hex()])
        group = rendezvous.all_gather(
            [mark.hex(), seen, next(iter(sharing.problems.values()), None)], _DURING
        )
    reach = [
        {rank} | {peer for peer, found in seen if found == group[peer][0]}
        for rank, (_, seen, _) in enumerate(group)
    ]
    return _Trial(reach, next((obstacle for _, _, obstacle in group if obstacle), None))


def _describe(trial: _Trial, size: int, slow: bool) -> str:
    ranks = len(trial.reach)
    sets = list(dict.fromkeys(name_ranks(reach) for reach in trial.reach if len(reach) > 1))
    found = "No two ranks share memory."
    if sets:
        found = f"Memory is shared among {'; among '.join(sets[:4])}{'; ...' * (len(sets) > 4)}."
    if slow:
        found += (
            f" Nodes must be runs of adjacent ranks, all of one size, so these {ranks} ranks work "
            f"as {ranks // size} nodes of {size}, and more tokens than need be may cross the "
            "network."
        )
    return f"{found} The first obstacle: {trial.obstacle}" if trial.obstacle else found
