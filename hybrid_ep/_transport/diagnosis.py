"""Failure diagnosis: who is to blame for a failure among several nodes.

A rank meets only its node and its rail, and those that it waits for may be waiting too. So the
first to fail sets an abort flag in the group's store, every rank that lives answers, and all take
one verdict.
"""

import contextlib
import json
import threading
import time
from typing import NamedTuple

import torch.distributed as dist

from .._core.config import Config
from .._core.errors import HybridEPError, PeerTimeout, RankMismatch, name_ranks
from .._core.signature import describe
from .._core.status import Status
from .threads import Thread

_POLL_SECONDS = 1.0
_ANSWER_SECONDS = (
    4.0  # a rank that is silent for this long after the abort flag is set is taken for dead
)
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


def judge(answers: list[Answer | None]) -> Verdict:
    """None for a rank that did not answer."""
    heard = {rank: answer for rank, answer in enumerate(answers) if answer}
    if silent := [rank for rank in range(len(answers)) if rank not in heard]:
        return Verdict(
            f"the group waited for {name_ranks(silent)}, from which there is no answer. Look "
            "there for a crash, an exit, or a buffer closed early.",
            silent,
        )
    latest = max(answer.operations for answer in heard.values())
    behind = [rank for rank, answer in heard.items() if answer.operations < latest]
    # One that was still in an earlier operation may have been held up there by another.
    if late := [rank for rank in behind if not heard[rank].busy] or behind:
        return Verdict(
            f"the group gave up waiting for {name_ranks(late)}. Look there for a skipped call, "
            "or raise `timeout` if it is only slow.",
            late,
        )
    errors = (f" Rank {rank}: {a.network_error}" for rank, a in heard.items() if a.network_error)
    return Verdict(
        "every rank had arrived, but the operation did not finish. Look for a fault of the "
        f"network or of a GPU.{next(errors, '')}",
        [],
    )


class Diagnosis:
    def __init__(self, config: Config, store: dist.Store, status: Status) -> None:
        self._config = config
        self._store = store
        self._status = status
        self._aborted = self._left = self._closing = False
        self._network_error: str | None = None
        self._verdict: Verdict | None = None
        self._deadline = float("inf")
        self._wake = threading.Event()
        self._thread = Thread("failure diagnosis", self._run)
        self._thread.start()

    def prompt(self) -> None:
        """This rank is being kept waiting: look for the abort flag now."""
        self._wake.set()

    def abort(self, network_error: str | None) -> None:
        """Stops this rank's waiting, and then the group's."""
        self._network_error = self._network_error or network_error
        self._aborted = True
        self._status.abort = 1
        self._wake.set()

    def leave(self) -> None:
        self._left = not self._aborted
        self.abort(None)

    def error(self) -> HybridEPError:
        self.abort(None)
        self._deadline = min(self._deadline, time.monotonic() + 2 * _ANSWER_SECONDS)
        self._thread.join(max(0.0, self._deadline - time.monotonic()))
        if mismatch := self._status.mismatch(self._config):
            return mismatch
        verdict = self._verdict or Verdict(
            "a peer is lost, and so is the group's store, which would have named it. Look for a "
            "crash at the store's host, usually the job's first rank.",
            [],
        )
        if verdict.mismatch:
            return RankMismatch(verdict.text)
        operation = describe(self._status.signature)
        return PeerTimeout(
            f"{operation}: rank {self._config.rank} stopped, as {verdict.text}", verdict.ranks
        )

    def close(self) -> None:
        self._closing = True
        self._wake.set()
        self._thread.join(_CLOSING_SECONDS)

    def _run(self) -> None:
        # A job needs no store once it is set up, so losing it is no failure by itself.
        with contextlib.suppress(RuntimeError):
            if answer := self._await_abort():
                self._verdict = self._confer(answer)

    def _await_abort(self) -> Answer | None:
        answer = Answer(0, False)
        while True:
            # A job that has destroyed its groups is ending, and its store may be gone.
            if not self._wake.wait(_POLL_SECONDS) and not dist.is_initialized():
                continue
            self._wake.clear()
            aborted = self._aborted
            if self._closing and not aborted:
                return None
            now = Answer(self._status.operations, bool(self._status.heartbeat))
            if self._store.check(["abort"]):
                self.abort(None)
                return answer
            answer = now
            if aborted:
                return answer

    def _confer(self, answer: Answer) -> Verdict | None:
        store, rank = self._store, self._config.rank
        # A rank that knows the cause says so before it answers, so no guess can come first.
        if mismatch := self._status.mismatch(self._config):
            self._propose(Verdict(str(mismatch), [], mismatch=True))
        elif self._left:
            text = f"it needs rank {rank}, which has exited or was interrupted."
            self._propose(Verdict(f"{text} Its own error says why.", [rank]))
        store.set("abort", "")
        answer = answer._replace(network_error=self._network_error)
        store.set(f"answer/{rank}", json.dumps(answer))
        judging = store.add("answers", 1) == self._config.ranks
        deadline, elections = time.monotonic() + _ANSWER_SECONDS, 0
        while not store.check(["verdict"]):
            if self._closing:
                return None
            # One rank reads the answers for all. It may die too, so another follows each second.
            if time.monotonic() > deadline + elections:
                elections += 1
                judging |= store.add(f"judge/{elections}", 1) == 1
            if judging:
                peers = range(self._config.ranks)
                self._propose(judge([self._answer(f"answer/{peer}") for peer in peers]))
            else:
                time.sleep(0.05)
        return Verdict(*json.loads(store.get("verdict")))

    def _answer(self, key: str) -> Answer | None:
        return Answer(*json.loads(self._store.get(key))) if self._store.check([key]) else None

    def _propose(self, verdict: Verdict) -> None:
        """The first proposal stands."""
        self._store.compare_set("verdict", "", json.dumps(verdict))
