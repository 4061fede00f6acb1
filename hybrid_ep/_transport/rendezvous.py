"""Small messages between the ranks of a group, through its store: for windows and reports.

The group's own collectives would not do. They have no timeout of ours, cannot name who is missing,
and on NCCL they would build a communicator and queue behind the caller's traffic.

A *meeting* costs a rank four operations, however large the group and however long the wait. Each
rank appends its entry to a log and counts itself. The last reads the log and sets the outcome,
which the others wait for and read.
"""

import contextlib
import json
import socket
import time
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from .._core.errors import ABORTED_TEXT, HybridEPError, PeerTimeout, RankMismatch, needs_absent
from .._core.members import Member, Members
from .lobby import FULL, Lobby
from .store import Store, StoreLost, call
from .threads import Thread

_EXIT_BARRIER_SECONDS = 2.0
_TELLING_SECONDS = 2.0
# For what follows a wait that has used up the timeout. Every rank of a job may be asking then.
_GRACE_SECONDS = 5.0

T = TypeVar("T")
Summarize = Callable[[list[Any]], Any]


class _Entry(NamedTuple):
    meeting: int
    rank: int
    during: str
    problem: str | None
    value: Any
    member: Member | None  # at the first meeting


class _Outcome(NamedTuple):
    """With no calls, the meeting is off: `problem` says why, or the lobby was a stale one."""

    calls: list[str] | None = None
    problem: str | None = None
    values: Any = None
    members: Any = None
    missing: list[int] | None = None

    def encode(self) -> bytes:
        return zlib.compress(json.dumps(self).encode())


class Rendezvous:
    def __init__(self, group: dist.ProcessGroup | None, timeout: float) -> None:
        self.rank = 0 if group is None else group.rank()
        self.ranks = 1 if group is None else group.size()
        self.timeout = timeout
        self.store: Store | None = None  # from the first meeting on
        # Among several nodes, some that miss a meeting may only be waiting for another.
        self.diagnose: Callable[[], list[int]] = list
        self._lobby = None if group is None or self.ranks == 1 else Lobby(group)
        job_ranks = self._lobby.job_ranks if self._lobby else []
        own = Member(dist.get_rank() if dist.is_initialized() else self.rank, socket.gethostname())
        self.members = Members(dict(enumerate(map(Member, job_ranks))) | {self.rank: own})
        self.name = self.members.name(self.rank)
        self._begun = self._finished = self._exits = 0  # meetings, and exit barriers
        self._has_left = False
        self._telling: Thread | None = None

    def all_gather(
        self,
        value: Any,
        during: str,
        *,
        problem: str | None = None,
        summarize: Summarize = list,
        timeout: float | None = None,
    ) -> Any:
        """Every rank's value, which must survive JSON, or what one rank's `summarize` makes of
        them. If any rank brings a problem, all raise it."""
        own = _Entry(self._begun + 1, self.rank, during, problem, value, None)
        if self.ranks == 1:
            outcome = _sum_up([own], summarize)
        else:
            deadline = time.monotonic() + (timeout or self.timeout)
            with self.using_store(during):
                meet = self._meet if self._finished else self._meet_first
                outcome = meet(own, summarize, deadline)
        if outcome.calls is None:
            raise PeerTimeout(f"{during}: {self.name} {outcome.problem}", outcome.missing or ())
        for rank, theirs in enumerate(outcome.calls):
            if theirs != during:
                raise RankMismatch(
                    f"{self.name} called {during}, but {self.members.name(rank)} called {theirs}. "
                    "Every rank must make the same calls in the same order."
                )
        if outcome.problem:
            raise HybridEPError(f"{during}: {outcome.problem}")
        return outcome.values

    def all_gather_status(self, problem: str | None, during: str) -> None:
        """Ends a step: if it failed on any rank, it raises on all."""
        self.all_gather(None, during, problem=problem)

    def build(self, make: Callable[[], T]) -> T:
        """What `make` returns. If it fails, the others hear so at the meeting that must follow."""
        try:
            return make()
        except (OSError, RuntimeError) as error:
            self.all_gather_status(f"{self.name} could not start: {error}", "Buffer()")
            raise

    def exit_barrier(self) -> None:
        """Collective, briefly. Keeps the store's host alive until all have read the last key."""
        if (store := self.store) is None:
            return
        self._exits += 1
        number, deadline = self._exits, time.monotonic() + min(self.timeout, _EXIT_BARRIER_SECONDS)

        def arrive() -> bool:
            is_last: bool = store.keys.add("exits", 1) == number * self.ranks
            if is_last:
                store.keys.delete_key(f"exit/{number - 1}")
                store.keys.set(f"exit/{number}", "")
            return is_last

        with contextlib.suppress(StoreLost):
            if not call(arrive, deadline, self._raise_if_left):
                store.wait(f"exit/{number}", deadline, self._raise_if_left)

    def close(self) -> None:
        # A worker of `multiprocessing` ends without waiting for threads. The news would be lost,
        # and half a record in a `FileStore` keeps every other rank from reading it.
        if self._telling is not None:
            self._telling.join(_TELLING_SECONDS)
        if self.store is not None:
            self.store.hang_up()

    def leave(self, missing: list[int] | None = None) -> None:
        """From any thread. This rank will attend no more meetings, and the others are told so in
        the background. `missing` are the ranks that it gave up on, if it is not itself at fault."""
        has_left, self._has_left = self._has_left, True
        # Before the first meeting is over, the news might reach a later attempt.
        if has_left or not self._finished or (store := self.store) is None:
            return
        problem = needs_absent(self.name)
        if missing:
            problem = (
                f"stopped because {self.name} had given up waiting for "
                f"{self.members.name(*missing)}. Look there for a crash or a skipped call."
            )
        outcome = _Outcome(problem=problem, missing=missing or [self.rank]).encode()
        keys = [f"outcome/{number}" for number in range(self._finished + 1, self._begun + 2)]

        def tell() -> None:
            with contextlib.suppress(RuntimeError):
                through = store.unobstructed(_EXIT_BARRIER_SECONDS)
                through.keys.multi_set(keys, [outcome] * len(keys))

        self._telling = Thread("store", tell)
        self._telling.start()

    @contextlib.contextmanager
    def using_store(self, during: str) -> Iterator[None]:
        try:
            yield
        except StoreLost as error:
            self._has_left = True
            raise PeerTimeout(
                f"{during}: {self.name} lost the group's store ({error}). Look for a crash or a "
                "stall at the store's host, usually the job's first rank or its launcher."
            ) from None

    def _meet_first(self, own: _Entry, summarize: Summarize, deadline: float) -> _Outcome:
        lobby = self._lobby
        assert lobby is not None
        own = own._replace(member=self.members.by_rank[self.rank])
        while True:
            self.close()
            self.store = store = call(
                lambda: lobby.enter({"outcome/1": _Outcome().encode()}), deadline
            )
            if not store.wait(FULL, deadline):
                # Only a store that still answers is given the time to be asked about each rank.
                call(partial(store.keys.check, [FULL]), self._with_grace(deadline))
                if absent := call(partial(lobby.absent, store), time.monotonic() + self.timeout):
                    return self._give_up(absent)
                # The last to come has stopped since. Any rank left waiting here would seem absent.
                call(partial(store.keys.set, FULL, ""), self._with_grace(deadline))
            outcome = self._meet(own, summarize, self._with_grace(deadline))
            if outcome.calls is not None:
                self.members = Members(dict(enumerate(Member(*each) for each in outcome.members)))
            if outcome != _Outcome():
                return outcome

    def _meet(self, own: _Entry, summarize: Summarize, deadline: float) -> _Outcome:
        store, tick = self.store, self._raise_if_left
        assert store is not None
        self._begun = number = own.meeting
        # Two logs in turn: a rank that stalls before it clears one must not clear the next's.
        log, key, line = f"log/{number % 2}", f"outcome/{number}", f"{json.dumps(own)}\n"

        def read_log() -> list[_Entry]:
            entries = (_Entry(*json.loads(line)) for line in store.keys.get(log).splitlines())
            return sorted((e for e in entries if e.meeting == number), key=lambda e: e.rank)

        def arrive() -> bytes | None:
            if number > 2 and number % self.ranks == self.rank:
                # Everyone has read it, and a job may report for weeks.
                store.keys.delete_key(f"outcome/{number - 2}")
            store.keys.append(log, line)
            if store.keys.add("arrivals", 1) != number * self.ranks:
                return None
            outcome = _sum_up(read_log(), summarize).encode()
            if number == 1 and self._lobby:
                self._lobby.close()
            store.keys.multi_set([log, key], [b"", outcome])
            return outcome

        def give_up() -> tuple[list[_Entry], bool]:
            return read_log(), store.keys.check([key])

        tick()
        encoded = call(arrive, deadline, tick)
        if encoded is None and not store.wait(key, deadline, tick):
            deadline = self._with_grace(deadline)
            entries, is_over = call(give_up, deadline, tick)
            if not is_over:
                if absent := set(range(self.ranks)) - {entry.rank for entry in entries}:
                    return self._give_up(sorted(absent))
                # The last to come has stopped since. All go on to the next meeting, which names it.
                encoded = _sum_up(entries, summarize).encode()
                call(partial(store.keys.set, key, encoded), deadline, tick)
        encoded = encoded or call(lambda: store.keys.get(key), deadline, tick)
        tick()  # or this rank could take the news of its own leaving for a peer's
        outcome = _Outcome(*json.loads(zlib.decompress(encoded)))
        if outcome.calls is not None:
            self._finished = number
        return outcome

    def _with_grace(self, deadline: float) -> float:
        return max(deadline, time.monotonic() + min(self.timeout, _GRACE_SECONDS))

    def _give_up(self, absent: list[int]) -> _Outcome:
        if len(absent) > 1:
            absent = self.diagnose() or absent
        self.leave(absent)
        problem = (
            f"waited {self.timeout:g} s for {self.members.name(*absent)}. Look there for a crash "
            "or a skipped call."
        )
        return _Outcome(problem=problem, missing=absent)

    def _raise_if_left(self) -> None:
        if self._has_left:
            raise HybridEPError(ABORTED_TEXT)


def _sum_up(entries: list[_Entry], summarize: Summarize) -> _Outcome:
    calls = [entry.during for entry in entries]
    problem = next((entry.problem for entry in entries if entry.problem), None)
    is_sound = len(set(calls)) == 1 and problem is None
    values = summarize([entry.value for entry in entries]) if is_sound else None
    return _Outcome(calls, problem, values, [entry.member for entry in entries if entry.member])
