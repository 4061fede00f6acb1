"""Small messages between the ranks of a group, through its store: for windows and reports.

The group's own collectives would not do. They have no timeout of ours, cannot name who is missing,
and on NCCL they would build a communicator and queue behind the caller's traffic.
"""

import contextlib
import json
import time
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from .._core.errors import HybridEPError, PeerTimeout, RankMismatch, name_ranks
from .._core.torch_private import group_store

_EXIT_BARRIER_SECONDS = 2.0

T = TypeVar("T")


class Rendezvous:
    def __init__(self, group: dist.ProcessGroup | None, timeout: float) -> None:
        self.rank = 0 if group is None else group.rank()
        self.ranks = 1 if group is None else group.size()
        self.timeout = timeout
        self.store = None if group is None or self.ranks == 1 else _own_store(group)
        self._barriers = 0

    def all_gather(self, value: Any, during: str) -> list[Any]:
        """Every rank's value, which must survive JSON."""
        group = self._barrier([during, value], during, self.timeout)
        for rank, (theirs, _) in enumerate(group):
            if theirs != during:
                raise RankMismatch(
                    f"rank {self.rank} called {during}, but rank {rank} called {theirs}. Every "
                    "rank must make the same calls in the same order."
                )
        return [value for _, value in group]

    def all_gather_status(self, problem: str | None, during: str) -> None:
        """Ends a step: if it failed on any rank, it raises on all."""
        for theirs in self.all_gather(problem, during):
            if theirs:
                raise HybridEPError(f"{during}: {theirs}")

    def build(self, make: Callable[[], T], undo: Callable[[T], object] | None = None) -> T:
        """Collective. What `make` returns on every rank, or an error on every rank."""
        try:
            result = make()
        except (OSError, RuntimeError) as error:
            self.all_gather_status(f"rank {self.rank} could not start: {error}", "Buffer()")
            raise
        try:
            self.all_gather_status(None, "Buffer()")
        except BaseException:
            if undo:
                undo(result)
            raise
        return result

    def exit_barrier(self) -> None:
        """Collective, briefly. Keeps the store's host alive until all have read the last key."""
        with contextlib.suppress(PeerTimeout):
            self._barrier(
                ["exit barrier", None], "exit barrier", min(self.timeout, _EXIT_BARRIER_SECONDS)
            )

    def _barrier(self, value: Any, during: str, timeout: float) -> list[Any]:
        if self.store is None:
            return [value]
        self._barriers += 1
        keys = [f"{self._barriers}/{rank}" for rank in range(self.ranks)]
        deadline, pause = time.monotonic() + timeout, 1e-4
        try:
            self.store.set(keys[self.rank], json.dumps(value))
            # Polling, because the store's own wait is deaf to Ctrl-C and blocks its other users.
            while not self.store.check(keys):
                if time.monotonic() > deadline and (missing := self._missing(keys)):
                    raise PeerTimeout(
                        f"{during}: rank {self.rank} waited {timeout:g} s for "
                        f"{name_ranks(missing)}. Look there for a crash or a skipped call.",
                        missing,
                    )
                time.sleep(pause)
                pause = min(pause * 1.5, 0.02)
            group = [json.loads(theirs) for theirs in self.store.multi_get(keys)]
            # Everyone has read the message before, and a job may report for weeks.
            with contextlib.suppress(RuntimeError):
                self.store.delete_key(f"{self._barriers - 1}/{self.rank}")
            return group
        except dist.DistError as error:
            raise PeerTimeout(
                f"{during}: rank {self.rank} lost the group's store, whose host has probably "
                f"exited: {error}"
            ) from error

    def _missing(self, keys: list[str]) -> list[int]:
        assert self.store is not None
        return [rank for rank, key in enumerate(keys) if not self.store.check([key])]


def _own_store(group: dist.ProcessGroup) -> dist.Store:
    """A part of the group's store that only this buffer uses."""
    for held in _groups_within(group):
        with contextlib.suppress(KeyError, ValueError):  # torch's tables do not have it
            # Disjoint groups split from one parent can share a name, and with it a store.
            members = zlib.crc32(str(dist.get_process_group_ranks(held)).encode())
            store = dist.PrefixStore(f"hybrid_ep/{members}", group_store(held))
            break
        if (own := getattr(held, "get_group_store", lambda: None)()) is not None:
            store = dist.PrefixStore("hybrid_ep", own)
            break
    else:
        raise ValueError(
            f"group is a {type(group).__name__} that has no store, and holds no group of its "
            f"{group.size()} ranks that has one. Pass a group from torch.distributed.new_group "
            "that has not been destroyed."
        )
    # Construction is collective, so every rank's count of buffers is the same.
    return dist.PrefixStore(str(store.add(f"buffers/{group.rank()}", 1)), store)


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
