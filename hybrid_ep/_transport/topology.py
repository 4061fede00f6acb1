"""Finding the nodes, by trying to map each other's memory. No name or attribute is trusted."""

import contextlib
import secrets
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from .._core.limits import MAX_LOCAL_RANKS, MAX_NODES
from .._core.members import Members
from .ipc import Memory, Offer, Sharing
from .rendezvous import Rendezvous

_DURING = "Buffer()"
_MARK_BYTES = 8


class Nodes(NamedTuple):
    """Nodes are runs of adjacent ranks, all of one size. The same on every rank."""

    size: int
    fabric: bool  # whether their ranks share memory by fabric handles, not descriptors
    is_slow: bool
    finding: str  # what was found, and why


class _Sight(NamedTuple):
    """What one rank's trial has shown."""

    reach: list[int]  # the ranks whose memory it could read
    refusal: str | None
    unreachable: str | None


class Survey:
    """Each rank writes a random mark in a small allocation, and looks for those of the others:
    first by descriptor, and where that falls short over a fabric. A trial's offers travel with the
    meeting before it, which saves the store one."""

    def __init__(self, memory: Memory, rendezvous: Rendezvous, ranks_per_node: int | None) -> None:
        self._memory = memory
        self._rendezvous = rendezvous
        self._ranks_per_node = ranks_per_node
        self._candidates = _candidates(rendezvous.rank, rendezvous.ranks, ranks_per_node)
        self._mark = secrets.token_hex(_MARK_BYTES)
        self._cleanup = contextlib.ExitStack()

    def offer(self) -> Any:
        """What the others need from this rank."""
        self._on_host = self._cleanup.enter_context(self._sharing(fabric=False))
        self._on_fabric = self._cleanup.enter_context(self._sharing(fabric=True))
        return [self._mark, self._offer(self._on_host)]

    def find_nodes(self, group: list[Any]) -> Nodes:
        """Collective, with every rank's `offer`. Raises on every rank or on none."""
        meet, ranks = self._rendezvous.all_gather, self._rendezvous.ranks
        on_host, on_fabric = self._on_host, self._on_fabric
        marks, offers = map(list, zip(*group, strict=True))
        given = on_host.give(offers)
        on_host.attach(offers, meet(given, _DURING, problem=on_host.shortage))
        own, offer = self._look(on_host, marks), Offer(None)
        if len(own.reach) < len(self._candidates):
            offer = self._offer(on_fabric)
        is_broken = bool(offer.problem) and not on_fabric.has_no_fabric
        group = meet([own, offer, is_broken], _DURING, problem=on_host.shortage)
        sights, offers = [_Sight(*theirs[0]) for theirs in group], [theirs[1] for theirs in group]
        size, fabric = largest_node([set(sight.reach) for sight in sights]), False
        obstacles = [_first_obstacle(sights), next(filter(None, (o[1] for o in offers)), None)]
        if any(handle for handle, _ in offers):
            on_fabric.attach(offers, [])
            wider = [_Sight(*theirs) for theirs in meet(self._look(on_fabric, marks), _DURING)]
            obstacles[1] = _first_obstacle(wider)
            if (wider_size := largest_node([set(sight.reach) for sight in wider])) > size:
                sights, fabric, size, obstacles[0] = wider, True, wider_size, None
        slow = size < min(ranks, self._ranks_per_node or 2) or any(
            len(sight.reach) > size for sight in sights
        )
        finding = _describe(self._rendezvous.members, sights, size, slow, obstacles)
        if ranks // size > MAX_NODES:
            raise ValueError(
                f"The group is {ranks // size} nodes of {size}, past the limit of {MAX_NODES} "
                f"nodes. {finding}"
            )
        return Nodes(size, fabric, slow or any(theirs[2] for theirs in group), finding)

    def close(self) -> None:
        self._cleanup.close()

    @contextlib.contextmanager
    def _sharing(self, *, fabric: bool) -> Iterator[Sharing]:
        memory, candidates, nbytes = self._memory, self._candidates, self._memory.granularity
        base = memory.reserve(len(candidates) * nbytes)
        addresses = {peer: base + index * nbytes for index, peer in enumerate(candidates)}
        sharing = Sharing(memory, self._rendezvous, fabric, addresses, nbytes)
        try:
            yield sharing
        finally:
            sharing.close()
            sharing.unmap()
            memory.unreserve(base, len(candidates) * nbytes)

    def _offer(self, sharing: Sharing) -> Offer:
        is_alone = len(self._candidates) == 1
        return Offer(None) if is_alone else sharing.offer(bytes.fromhex(self._mark))

    def _look(self, sharing: Sharing, marks: list[str]) -> _Sight:
        reach = {self._rendezvous.rank}
        for peer in sharing.mapped:
            with contextlib.suppress(OSError):
                if self._memory.read(sharing.addresses[peer], _MARK_BYTES).hex() == marks[peer]:
                    reach.add(peer)
        return _Sight(sorted(reach), sharing.refusal, sharing.unreachable)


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


def _first_obstacle(sights: list[_Sight]) -> str | None:
    """That another host is out of reach is the least telling."""
    reasons = [sight.refusal for sight in sights] + [sight.unreachable for sight in sights]
    return next(filter(None, reasons), None)


def _describe(
    members: Members, sights: list[_Sight], size: int, slow: bool, obstacles: list[str | None]
) -> str:
    reaches = dict.fromkeys(tuple(sight.reach) for sight in sights if len(sight.reach) > 1)
    sets = [members.name(*reach) for reach in reaches]
    found = "No two ranks share memory."
    if sets:
        found = f"Memory is shared among {'; among '.join(sets[:4])}{'; ...' * (len(sets) > 4)}."
    if slow:
        rule = "Nodes must be runs of adjacent ranks, all of one size, so" if sets else "So"
        found += (
            f" {rule} these {len(sights)} ranks work as {len(sights) // size} nodes of {size}, and "
            "more tokens than need be may cross the network."
        )
    for way, obstacle in zip(("within a host", "over a fabric"), obstacles, strict=True):
        found += f" The first obstacle {way}: {obstacle}" if obstacle else ""
    return found
