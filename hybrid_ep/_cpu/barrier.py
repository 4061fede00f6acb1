"""The barrier of csrc/device/barrier.cuh and handshake.cuh, step for step, between processes."""

import threading
import time
from collections.abc import Callable

from .._core.config import Config
from .._core.status import ABORTED, MISMATCH, RAIL_MISMATCH, TIMEOUT, RankSet, Status
from .._core.tables import Tables
from .._transport.windows import Windows
from .layout import Arrival, Handshake, Header, Mailbox

_TIMED_OUT, _LEFT = 1, 2  # `GaveUp`
LONGEST_PAUSE = 2e-3  # seconds between two looks at the peers


class CpuBarrier:
    def __init__(self, config: Config, windows: Windows, status: Status) -> None:
        self._local_rank = own = config.local_rank
        self._nodes = config.nodes
        self._timeout = config.timeout
        self._status = status
        self._fence_lock = threading.Lock()
        headers = [Header.from_address(windows.address(n)) for n in range(config.local_ranks)]
        peers = [peer for peer in range(config.local_ranks) if peer != own]
        self._header, self._counters = headers[own], headers[own].counters
        self._inboxes = {peer: self._header.mailboxes[peer] for peer in peers}
        self._outboxes = [headers[peer].mailboxes[own] for peer in peers]

    def meet(self, signature: int, tables: Tables | None) -> None:
        if self._status.failure:
            return
        epoch, plan = self._header.epoch + 1, _identity(tables)
        self._status.heartbeat = time.monotonic_ns()
        arrivals = [box.arrivals[epoch % 2] for box in self._outboxes]
        for arrival in arrivals:
            arrival.signature, arrival.plan = signature, plan
        self._fence()  # this rank's reads and writes, before its arrival
        for arrival in arrivals:
            arrival.epoch = epoch
        if not self._await(lambda box: box.arrivals[epoch % 2].epoch == epoch, signature):
            return
        self._header.epoch = epoch
        for peer, box in self._inboxes.items():
            theirs = box.arrivals[epoch % 2]
            if (theirs.signature, theirs.plan) != (signature, plan):
                self._differ(MISMATCH, peer, signature, plan, theirs)
                return

    def signal_chunk(self, chunk: int) -> None:
        self._fence()  # the chunk, before its signal
        for box in self._outboxes:
            box.signals[chunk] = self._header.epoch

    def await_chunk(self, signature: int, chunk: int) -> bool:
        """False on failure."""
        epoch = self._header.epoch
        return self._await(lambda box: box.signals[chunk] >= epoch, signature, is_timed=False)

    def acquire_input(self, signature: int) -> None:
        epoch = self._header.pulled
        if self._status.failure or not self._await(lambda box: box.pulled >= epoch, signature):
            self._tell_peers("invalidated", 1, missing=self._status.missing)
            self._fence()  # the flags, before the fill

    def end_pulling(self, signature: int) -> None:
        """Frees the peers' zero-copy inputs. Fails if one has changed too soon."""
        self._fence()  # this rank's reads, before those of the flags
        invalidated = [peer for peer, box in self._inboxes.items() if box.invalidated]
        if self._nodes == 1:
            self._header.pulled = self._header.epoch
            self._tell_peers("pulled", self._header.epoch)
        if invalidated:
            self._give_up_with(invalidated[0], signature)

    def leave(self, signature: int) -> None:
        if not self._status.failure:
            self._give_up(_LEFT, [self._local_rank], signature)

    def write_handshake(self, signature: int, tables: Tables | None, opens: bool) -> None:
        header, status = self._header, self._status
        header.handshakes_sent += 1
        if opens:
            status.operations = header.operations = header.operations + (not status.failure)
            self._counters.began = self._counters.stepped = time.monotonic_ns()
        status.heartbeat = time.monotonic_ns()
        if status.abort:
            self.leave(signature)
        number = 0 if status.failure else header.handshakes_sent
        handshake = Handshake(signature, _identity(tables), number)
        header.handshakes[: self._nodes] = [handshake] * self._nodes

    def check_handshake(self, signature: int, tables: Tables | None, opens: bool) -> None:
        number, plan = self._header.handshakes_sent, _identity(tables)
        arrived = self._header.handshakes[self._nodes : 2 * self._nodes]
        if opens and not self._status.failure:
            waited = time.monotonic_ns() - self._counters.stepped
            self._counters.wait_ns += waited
            self._counters.rail_wait_ns += waited
        if self._status.abort or any(theirs.number != number for theirs in arrived):
            self.leave(signature)
        for node, theirs in enumerate(arrived):
            if not self._status.failure and (theirs.signature, theirs.plan) != (signature, plan):
                self._tell_giving_up(_LEFT, [self._local_rank])
                self._differ(RAIL_MISMATCH, node, signature, plan, theirs)

    def end_operation(self, network_bytes: int) -> None:
        self._status.heartbeat = 0
        self._counters.span_ns += time.monotonic_ns() - self._counters.began
        self._counters.network_bytes += network_bytes

    def _differ(
        self, kind: int, peer: int, signature: int, plan: int, theirs: Arrival | Handshake
    ) -> None:
        self._status.plan = plan
        self._status.peer_signature, self._status.peer_plan = theirs.signature, theirs.plan
        self._fail(kind, peer, signature)

    def _tell_giving_up(self, why: int, missing: list[int]) -> None:
        self._status.missing = RankSet.of(missing)
        self._tell_peers("gave_up", why, missing=self._status.missing)
        if self._nodes > 1:
            self._tell_peers("invalidated", 1)  # transfers that have started go on

    def _give_up(self, why: int, missing: list[int], signature: int) -> None:
        self._tell_giving_up(why, missing)
        self._fail(ABORTED if why == _LEFT else TIMEOUT, self._local_rank, signature)

    def _give_up_with(self, quitter: int, signature: int) -> None:
        self._status.missing = self._inboxes[quitter].missing
        self._fail(TIMEOUT, quitter, signature)

    def _tell_peers(self, flag: str, value: int, **fields: object) -> None:
        for box in self._outboxes:
            for name, field in fields.items():
                setattr(box, name, field)
        self._fence()  # this rank's reads and writes, before the flag
        for box in self._outboxes:
            setattr(box, flag, value)

    def _await(
        self, has_come: Callable[[Mailbox], bool], signature: int, is_timed: bool = True
    ) -> bool:
        start, pause = time.monotonic(), 1e-5
        missing: list[int] = []
        while True:
            waited = time.monotonic() - start
            if is_timed:
                self._count_wait(missing)
            reasons = {peer: box.gave_up for peer, box in self._inboxes.items()}
            self._fence()  # a peer's giving up, before its last flags
            missing = [peer for peer, box in self._inboxes.items() if not has_come(box)]
            self._fence()  # the flags, before the data that they announce
            quitters = [
                peer
                for peer, why in reasons.items()
                if why == _TIMED_OUT or (why == _LEFT and peer in missing)
            ]
            if quitters:
                self._give_up_with(quitters[0], signature)
                return False
            if not missing:
                return True
            if waited > self._timeout:
                self._give_up(_TIMED_OUT, missing, signature)
                return False
            if self._status.abort:
                self.leave(signature)
                return False
            if aborted := [peer for peer in self._inboxes if self._header.aborted[peer]]:
                self._status.missing = RankSet.of(aborted[:1])
                self._fail(TIMEOUT, aborted[0], signature)
                return False
            time.sleep(pause)
            pause = min(1.5 * pause, LONGEST_PAUSE)

    def _count_wait(self, missing: list[int]) -> None:
        """The time since the last look, when these were missing."""
        counters, now = self._counters, time.monotonic_ns()
        for peer in missing:
            counters.waited_for_ns[peer] += now - counters.stepped
        counters.wait_ns += now - counters.stepped if missing else 0
        counters.stepped = now

    def _fail(self, kind: int, peer: int, signature: int) -> None:
        self._status.peer, self._status.signature = peer, signature
        self._status.failure = kind

    def _fence(self) -> None:
        """Python has no fence. A release followed by an acquire is one, on x86 and on Arm."""
        for _ in range(2):
            with self._fence_lock:
                pass


def _identity(tables: Tables | None) -> int:
    return 0 if tables is None else int(tables.indices.identity)
