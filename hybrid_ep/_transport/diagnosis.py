"""Failure diagnosis: who is to blame for a failure among several nodes.

A rank meets only its node and its rail, and those that it waits for may be waiting too. So the
first to fail sets an abort flag in the group's store, every rank that lives answers, and all take
one verdict. Until then, each rank listens for the flag, which costs a `TCPStore` nothing.
"""

import contextlib
import json
import math
import time
from typing import NamedTuple

import torch.distributed as dist

from .._core.config import Config
from .._core.errors import HybridEPError, PeerTimeout, RankMismatch, needs_absent
from .._core.members import Members
from .._core.signature import describe
from .._core.status import Status
from .store import Store, StoreLost
from .threads import TICK_SECONDS, Event, Thread

_ABORT = "abort"
# A rank that is silent for this long after it could have seen the flag is taken for dead.
_ANSWER_SECONDS = 3.0
# Any other store has to be asked: this often by the whole job, within these limits for a rank.
_POLLS_A_SECOND, _LEAST_PERIOD, _MOST_PERIOD = 8, 1.0, 60.0
_CLOSING_SECONDS = 1.0


class Answer(NamedTuple):
    """Where a rank was when it last saw no abort flag."""

    operations: int  # begun
    busy: bool
    network_error: str | None = None


class Verdict(NamedTuple):
    text: str
    ranks: list[int]
    mismatch: bool = False


def judge(answers: list[Answer | None], members: Members) -> Verdict:
    """None for a rank that did not answer."""
    heard = {rank: answer for rank, answer in enumerate(answers) if answer}
    if silent := [rank for rank in range(len(answers)) if rank not in heard]:
        return Verdict(
            f"the group waited for {members.name(*silent)}, from which there is no answer. Look "
            "there for a crash, an exit, or a buffer closed early.",
            silent,
        )
    latest = max(answer.operations for answer in heard.values())
    behind = [rank for rank, answer in heard.items() if answer.operations < latest]
    # One that was still in an earlier operation may have been held up there by another.
    if late := [rank for rank in behind if not heard[rank].busy] or behind:
        return Verdict(
            f"the group gave up waiting for {members.name(*late)}. Look there for a skipped call, "
            "or raise `timeout` if it is only slow.",
            late,
        )
    errors = (
        f" On {members.name(rank)}: {answer.network_error}"
        for rank, answer in heard.items()
        if answer.network_error
    )
    return Verdict(
        "every rank had arrived, but the operation did not finish. Look for a fault of the "
        f"network or of a GPU.{next(errors, '')}",
        [],
    )


class Diagnosis:
    def __init__(self, config: Config, store: Store, status: Status) -> None:
        self._config = config
        self._store = store
        self._status = status
        self.is_aborted = self._left = self._closing = False
        self._network_error: str | None = None
        self._verdict: Verdict | None = None
        self._deadline = math.inf
        job_ranks = dist.get_world_size() if dist.is_initialized() else config.ranks
        self._period = min(max(job_ranks / _POLLS_A_SECOND, _LEAST_PERIOD), _MOST_PERIOD)
        self._patience = _ANSWER_SECONDS + (_LEAST_PERIOD if store.address else self._period)
        self._is_listening = store.listen(_ABORT, time.monotonic() + config.timeout)
        self._wake = Event()
        self._thread = Thread("failure diagnosis", self._run)

    def start(self) -> None:
        self._thread.start()

    def prompt(self) -> None:
        """This rank is being kept waiting: if it has to ask for the abort flag, it does so now."""
        self._wake.set()

    def abort(self, network_error: str | None) -> None:
        """Stops this rank's waiting, and then the group's."""
        self._network_error = self._network_error or network_error
        self.is_aborted = True
        self._status.abort = 1
        self._wake.set()

    def leave(self) -> None:
        self._left = self._left or not self.is_aborted
        self.abort(None)

    def stop_waiting(self) -> None:
        """From any thread: nobody wants the verdict any more."""
        self._deadline = 0.0

    def error(self) -> HybridEPError:
        verdict = self.verdict()
        if mismatch := self._status.mismatch(self._config):
            return mismatch
        if verdict.mismatch:
            return RankMismatch(verdict.text)
        operation = describe(self._status.signature)
        return PeerTimeout(
            f"{operation}: {self._config.name} stopped, as {verdict.text}", verdict.ranks
        )

    def verdict(self) -> Verdict:
        """Waits a few seconds at most for the group to agree."""
        self.abort(None)
        self._deadline = min(self._deadline, time.monotonic() + 2 * self._patience)
        while self._thread.is_alive() and time.monotonic() < self._deadline:
            self._thread.join(TICK_SECONDS)
        return self._verdict or Verdict(
            "a peer is lost, and so is the group's store, which would have named it. Look for a "
            "crash at the store's host, usually the job's first rank.",
            [],
        )

    def close(self) -> None:
        self._closing = True
        self._wake.set()
        self._thread.join(_CLOSING_SECONDS)

    def _run(self) -> None:
        # A job needs no store once it is set up, so losing it is no failure by itself.
        with contextlib.suppress(RuntimeError, StoreLost):
            try:
                if answer := self._listen() if self._is_listening else self._poll():
                    self._verdict = self._confer(answer)
            finally:
                self._store.hang_up()

    def _listen(self) -> Answer | None:
        while not (self.is_aborted or self._closing):
            if not self._is_listening:
                self._wake.wait()
                self._wake.clear()
                continue
            try:
                if self._store.hear(TICK_SECONDS):
                    answer = self._where()
                    self.abort(None)
                    return answer
            except StoreLost:
                self._is_listening = False
        return self._where() if self.is_aborted else None

    def _poll(self) -> Answer | None:
        answer, store = Answer(0, False), self._store.reconnected(self._patience)
        while True:
            # A job that has destroyed its groups is ending, and its store may be gone.
            if not self._wake.wait(self._period) and not dist.is_initialized():
                continue
            self._wake.clear()
            aborted = self.is_aborted
            if self._closing and not aborted:
                return None
            now = self._where()
            if store.keys.check([_ABORT]):
                self.abort(None)
                return answer
            answer = now
            if aborted:
                return answer

    def _where(self) -> Answer:
        return Answer(self._status.operations, bool(self._status.heartbeat))

    def _confer(self, answer: Answer) -> Verdict:
        # The program may be waiting on the shared connection, and would seem dead.
        unobstructed = self._store.unobstructed(self._patience)
        config, keys = self._config, unobstructed.keys
        if not self._is_listening:
            self._store.hang_up()
            self._store = unobstructed
        store = self._store

        def propose(verdict: Verdict) -> None:
            """The first proposal stands. Torch's older server wakes nobody for `compare_set`."""
            keys.set("verdict", keys.compare_set("verdict", "", json.dumps(verdict)))

        # A rank that knows the cause says so before it answers, so no guess can come first.
        if mismatch := self._status.mismatch(config):
            propose(Verdict(str(mismatch), [], mismatch=True))
        elif self._left:
            propose(Verdict(f"it {needs_absent(config.name)}", [config.rank]))
        keys.set(_ABORT, "")
        answer = answer._replace(network_error=self._network_error)
        keys.append("answers", f"{json.dumps([config.rank, answer])}\n")
        judging = keys.add("answered", 1) == config.ranks
        # Once it has answered this, the socket is free for another key.
        if self._is_listening:
            store.wait(_ABORT, time.monotonic() + self._patience, self._raise_if_closing)
        deadline, elections = time.monotonic() + self._patience, 0
        # One rank reads the answers for all. It may die too, so another follows each second.
        while not (judging or store.wait("verdict", deadline + elections, self._raise_if_closing)):
            elections += 1
            judging = keys.add(f"judge/{elections}", 1) == 1
        if judging:
            heard = dict(map(json.loads, keys.get("answers").splitlines()))
            answers = [Answer(*heard[r]) if r in heard else None for r in range(config.ranks)]
            propose(judge(answers, config.members))
        return Verdict(*json.loads(keys.get("verdict")))

    def _raise_if_closing(self) -> None:
        if self._closing:
            raise StoreLost("the buffer is closed")
