"""How messages name a group's ranks: beside their ranks in the job, and their hosts."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from .errors import name_ranks


class Member(NamedTuple):
    job_rank: int
    host: str | None = None  # unknown until it has come to build the buffer


@dataclass(frozen=True)
class Members:
    by_rank: dict[int, Member] = field(default_factory=dict, hash=False)

    def name(self, *ranks: int) -> str:
        """'rank 1 (job rank 3 on a)', or 'ranks 0, 1 (job rank 2 on a; job rank 3 on b)'."""
        on_host: dict[str | None, list[int]] = {}
        for job_rank, host in filter(None, map(self.by_rank.get, sorted(ranks))):
            on_host.setdefault(host, []).append(job_rank)
        places = "; ".join(
            f"job {name_ranks(job_ranks)}{f' on {host}' if host else ''}"
            for host, job_ranks in on_host.items()
        )
        return f"{name_ranks(ranks)} ({places})" if places else name_ranks(ranks)

    def disagreement(self, values: Iterable[object]) -> str | None:
        """'8 on ranks 0, 1; 4 on rank 2', or None if all have one value."""
        holders: dict[object, list[int]] = {}
        for rank, value in enumerate(values):
            holders.setdefault(value, []).append(rank)
        if len(holders) < 2:
            return None
        return "; ".join(f"{value} on {self.name(*ranks)}" for value, ranks in holders.items())
