"""Where the ranks of a new buffer find each other, whatever earlier attempts left in the store.

One key of the group holds the random name of its *lobby*, and all of the buffer's keys lie under
that name. Each rank takes its seat there. A rank that finds its seat taken knows that the lobby is
a failed attempt's, and sends everyone on to the next. The dead keep their seats, so a full lobby
proves nothing: only the first meeting after it does, and that closes the lobby.
"""

import contextlib
import hashlib
import secrets
import zlib
from typing import Any

import torch.distributed as dist

from .._core.torch_private import group_store
from .store import Store

FULL = "full"
_NAME = "lobby"


class Lobby:
    """Its methods call the store, and may block for good."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._rank, self._ranks = group.rank(), group.size()
        self._group_store: Any
        self._group_store, self.job_ranks = _find_store(group)
        self._name = ""

    def enter(self, redirection: dict[str, bytes]) -> Store:
        """Takes a seat; a second call takes one in the next lobby. `FULL` is set once all have.

        Args:
            redirection: The keys that send the first meeting of a failed lobby on.
        """
        if self._name:
            self._name = self._next_name()
        else:
            self._name = self._group_store.compare_set(_NAME, "", secrets.token_hex(8)).decode()
        while True:
            store = Store(self._group_store, f"hybrid_ep/{self._name}")
            if store.keys.add(f"seat/{self._rank}", 1) == 1:
                if store.keys.add("seated", 1) == self._ranks:
                    store.keys.set(FULL, "")
                return store
            # Before closing: if this rank stops between the two, nobody is left behind here.
            store.keys.multi_set([*redirection, FULL], [*redirection.values(), b""])
            self.close()
            self._name = self._next_name()

    def close(self) -> None:
        """The group's next buffer starts in the next lobby."""
        self._group_store.compare_set(_NAME, self._name, self._next_name())

    def absent(self, store: Store) -> list[int]:
        return [rank for rank in range(self._ranks) if not store.keys.check([f"seat/{rank}"])]

    def _next_name(self) -> str:
        return hashlib.sha256(self._name.encode()).hexdigest()[:16]


def _find_store(group: dist.ProcessGroup) -> tuple[dist.Store, list[int]]:
    """A part of the store that only this group uses, and its ranks in the job if torch has them."""
    for held in _groups_within(group):
        with contextlib.suppress(KeyError, ValueError):  # torch's tables do not have it
            # Disjoint groups split from one parent can share a name, and with it a store.
            job_ranks = dist.get_process_group_ranks(held)
            prefix = f"hybrid_ep/{zlib.crc32(str(job_ranks).encode())}"
            return dist.PrefixStore(prefix, group_store(held)), job_ranks
        if (own := getattr(held, "get_group_store", lambda: None)()) is not None:
            return dist.PrefixStore("hybrid_ep", own), []
    raise ValueError(
        f"group is a {type(group).__name__} that has no store, and holds no group of its "
        f"{group.size()} ranks that has one. Pass a group from torch.distributed.new_group "
        "that has not been destroyed."
    )


def _groups_within(group: dist.ProcessGroup) -> list[dist.ProcessGroup]:
    """This one, and any of the same ranks that it wraps, as trainers do that rebuild theirs."""
    found = [group]
    for outer in found:
        found += [
            inner
            for inner in getattr(outer, "__dict__", {}).values()
            if isinstance(inner, dist.ProcessGroup)
            and (inner.rank(), inner.size()) == (group.rank(), group.size())
            and all(inner is not known for known in found)
        ]
    return found
