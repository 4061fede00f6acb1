"""The barrier of csrc/kernels/barrier.cu, step for step, between processes."""

from __future__ import annotations

import ctypes
import threading
import time

from torch import Tensor

from .._core.config import Settings
from .._core.limits import MAX_NODE_SIZE
from .._core.payload import Cargo
from .._core.status import ABANDONED, MISMATCH, RAIL_MISMATCH, TIMEOUT, Failure, RankSet
from .._transport.windows import Windows
from .counters import Metered
from .payload import poison_cargo_if_failed
from .tables import CpuTables

_TIMED_OUT, _LEFT = 1, 2  # `GaveUp`


class _Mailbox(ctypes.Structure):
    _fields_ = (
        ("ready", ctypes.c_uint64),
        ("signature", ctypes.c_uint64),
        ("plan", ctypes.c_uint64),
        ("done", ctypes.c_uint64),
        ("gave_up", ctypes.c_uint64),
        ("spoiled", ctypes.c_uint64),
        ("missing", RankSet),
    )


class _Control(ctypes.Structure):
    _fields_ = (
        ("epoch", ctypes.c_uint64),
        ("notes", ctypes.c_uint64),
        ("mailboxes", _Mailbox * MAX_NODE_SIZE),
    )


class _Note(ctypes.Structure):
    _fields_ = (
        ("signature", ctypes.c_uint64),
        ("plan", ctypes.c_uint64),
        ("number", ctypes.c_uint64),
    )


class CpuBarrier(Metered):
    def __init__(self, settings: Settings, windows: Windows, failure: Failure) -> None:
        super().__init__(settings, windows)
        self._rank = rank = settings.position
        self._nodes = settings.nodes
        self._timeout = settings.timeout
        self._failure = failure
        self._fence_lock = threading.Lock()
        controls = [_Control.from_address(windows.address(r)) for r in range(settings.node_size)]
        peers = [peer for peer in range(settings.node_size) if peer != rank]
        self._control = controls[rank]
        self._inboxes = {peer: self._control.mailboxes[peer] for peer in peers}
        self._outboxes = [controls[peer].mailboxes[rank] for peer in peers]

    @property
    def epoch(self) -> int:
        return int(self._control.epoch)

    def wait_done(self, signature: int) -> None:
        if not self._failure.kind:
            self._await("done", self.epoch, signature)

    def ready(self, signature: int, tables: CpuTables | None) -> None:
        if self._failure.kind:
            return
        epoch, plan = self.epoch + 1, _identity(tables)
        self._control.epoch = epoch
        self._failure.pulse = time.monotonic_ns()
        self._tell_peers("ready", epoch, signature=signature, plan=plan)
        if not self._await("ready", epoch, signature):
            return
        for peer, box in self._inboxes.items():
            if (box.signature, box.plan) != (signature, plan):
                self._differ(MISMATCH, peer, signature, plan, box)
                return

    def lend(self, signature: int) -> None:
        self.wait_done(signature)
        if self._failure.kind:
            self._tell_peers("spoiled", 1, missing=self._failure.missing)
            self._fence()  # the flags, before the fill

    def done(self, signature: int = 0, cargo: Cargo | None = None) -> None:
        if self._failure.kind:
            return
        self._fence()  # this rank's reads, before those of the flags
        lenders = [peer for peer, box in self._inboxes.items() if box.spoiled]
        self._tell_peers("done", self.epoch)
        if cargo and lenders:
            self._give_up_with(lenders[0], signature)
            poison_cargo_if_failed(cargo, self._failure)

    def leave(self, signature: int) -> None:
        if not self._failure.kind:
            self._give_up(_LEFT, [self._rank], signature)

    def write_notes(self, signature: int, tables: CpuTables | None, notes: Tensor) -> None:
        self._control.notes += 1
        number = 0 if self._failure.kind or self._failure.abandon else self._control.notes
        self._notes(notes)[:] = [_Note(signature, _identity(tables), number)] * self._nodes
        self._failure.operations = (self._control.notes + 1) // 2
        self._failure.pulse = time.monotonic_ns()
        if self._control.notes % 2:
            self._counters.began = self._counters.stepped = time.monotonic_ns()

    def compare_notes(self, signature: int, tables: CpuTables | None, notes: Tensor) -> None:
        arrived, plan = self._notes(notes), _identity(tables)
        if self._control.notes % 2 and not self._failure.kind:
            waited = time.monotonic_ns() - self._counters.stepped
            self._counters.wait_ns += waited
            self._counters.rail_wait_ns += waited
        if self._failure.abandon or any(note.number != self._control.notes for note in arrived):
            self.leave(signature)
        for node, note in enumerate(arrived):
            if not self._failure.kind and (note.signature, note.plan) != (signature, plan):
                self._tell_peers("gave_up", _LEFT, missing=RankSet.of([self._rank]))
                self._differ(RAIL_MISMATCH, node, signature, plan, note)

    def rest(self, network_bytes: int) -> None:
        self._failure.pulse = 0
        self._counters.span_ns += time.monotonic_ns() - self._counters.began
        self._counters.network_bytes += network_bytes

    def _notes(self, notes: Tensor) -> ctypes.Array[_Note]:
        return (_Note * self._nodes).from_address(notes.data_ptr())

    def _differ(
        self, kind: int, peer: int, signature: int, plan: int, theirs: _Mailbox | _Note
    ) -> None:
        self._failure.plan = plan
        self._failure.peer_signature, self._failure.peer_plan = theirs.signature, theirs.plan
        self._fail(kind, peer, signature)

    def _give_up(self, why: int, missing: list[int], signature: int) -> None:
        self._failure.missing = RankSet.of(missing)
        self._tell_peers("gave_up", why, missing=self._failure.missing)
        self._fail(ABANDONED if why == _LEFT else TIMEOUT, self._rank, signature)

    def _give_up_with(self, quitter: int, signature: int) -> None:
        self._failure.missing = self._inboxes[quitter].missing
        self._fail(TIMEOUT, quitter, signature)

    def _tell_peers(self, flag: str, value: int, **fields: object) -> None:
        for box in self._outboxes:
            for name, field in fields.items():
                setattr(box, name, field)
        self._fence()  # this rank's reads and writes, before the flag
        for box in self._outboxes:
            setattr(box, flag, value)

    def _await(self, flag: str, epoch: int, signature: int) -> bool:
        start, pause = time.monotonic(), 1e-5
        missing: list[int] = []
        while True:
            waited = time.monotonic() - start
            self._count_wait(missing)
            reasons = {peer: box.gave_up for peer, box in self._inboxes.items()}
            self._fence()  # a peer's giving up, before its last flags
            missing = [peer for peer, box in self._inboxes.items() if getattr(box, flag) < epoch]
            self._fence()  # the flags, before what they vouch for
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
            if self._failure.abandon:
                self.leave(signature)
                return False
            time.sleep(pause)
            pause = min(1.5 * pause, 2e-3)

    def _count_wait(self, missing: list[int]) -> None:
        """The time since the last look, when these were missing."""
        counters, now = self._counters, time.monotonic_ns()
        for peer in missing:
            counters.waited_for_ns[peer] += now - counters.stepped
        counters.wait_ns += now - counters.stepped if missing else 0
        counters.stepped = now

    def _fail(self, kind: int, peer: int, signature: int) -> None:
        self._failure.peer, self._failure.signature = peer, signature
        self._failure.kind = kind

    def _fence(self) -> None:
        """Python has no fence. A release followed by an acquire is one, on x86 and on Arm."""
        for _ in range(2):
            with self._fence_lock:
                pass


def _identity(tables: CpuTables | None) -> int:
    return 0 if tables is None else tables.identity
