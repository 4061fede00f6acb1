"""The timeout between nodes. NCCL has none on the device, so a thread watches from the host."""

import contextlib
import time

from .._core.status import Status
from .diagnosis import Diagnosis
from .engines import Engine
from .threads import TICK_SECONDS, Event, Thread

_CLOSING_SECONDS = 2.0
_INTERRUPTIBLE_SECONDS = 1.0  # `kInterruptibleNs` in csrc/device/barrier.cuh


class Watchdog:
    """It reads only the barrier's heartbeat, so it also sees the replays of a graph. It never uses
    the store, which may be what has stopped answering."""

    def __init__(
        self, timeout: float, status: Status, engine: Engine, diagnosis: Diagnosis
    ) -> None:
        self._timeout = timeout
        self._status = status
        self._engine = engine
        self._diagnosis = diagnosis
        self._closing = Event()
        self._thread = Thread("watchdog", self._run)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        """The wait is bounded, since closing must need no peer."""
        self._closing.set()
        self._thread.join(_CLOSING_SECONDS)

    def _run(self) -> None:
        healthy = self._watch()
        with contextlib.suppress(RuntimeError, OSError):
            if healthy:
                self._engine.close()
            else:
                # The abort flag comes first: an aborted transfer looks finished to the stream.
                self._diagnosis.abort(self._engine.poll())
                self._engine.abort()

    def _watch(self) -> bool:
        """Until the buffer is closed (True) or has failed."""
        status = self._status
        heartbeat, since, next_prompt, interrupts = 0, 0.0, 0.0, 0
        while True:
            closing = self._closing.wait(TICK_SECONDS)
            if status.failure or status.abort:
                return False
            if closing:
                return True
            if not heartbeat or status.heartbeat != heartbeat:
                heartbeat, since, next_prompt = status.heartbeat, time.monotonic(), TICK_SECONDS
                interrupts = status.count_interrupts()
                continue
            if self._engine.poll():
                return False
            waited = time.monotonic() - since
            # Read again: being preempted just now must not look like a timeout.
            if waited > self._timeout and status.heartbeat == heartbeat:
                return False
            interrupted = status.count_interrupts() > min(interrupts, status.interrupts_seen)
            if interrupted and waited > _INTERRUPTIBLE_SECONDS:
                self._diagnosis.leave()
                return False
            if waited >= next_prompt:
                self._diagnosis.prompt()
                next_prompt = 2 * waited
