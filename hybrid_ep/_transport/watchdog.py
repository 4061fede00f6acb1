"""The timeout between nodes. NCCL has none on the device, so a thread watches from the host."""

from __future__ import annotations

import contextlib
import threading
import time

from .._core.status import Failure
from .diagnosis import RollCall
from .engines import Engine
from .threads import Thread

_TICK_SECONDS = 0.05
_CLOSING_SECONDS = 2.0
_INTERRUPTIBLE_SECONDS = 1.0  # `kInterruptibleNs` in csrc/kernels/barrier.cu


class Watchdog:
    """It reads only the barrier's pulse, so it also sees the replays of a graph. It never uses the
    store, which may be what has stopped answering."""

    def __init__(
        self, timeout: float, failure: Failure, engine: Engine, roll_call: RollCall
    ) -> None:
        self._timeout = timeout
        self._failure = failure
        self._engine = engine
        self._roll_call = roll_call
        self._closing = threading.Event()
        self._thread = Thread("watchdog", self._run)
        self._thread.start()

    def close(self) -> None:
        """The wait is bounded, since closing must need no peer."""
        self._closing.set()
        self._thread.join(_CLOSING_SECONDS)

    def _run(self) -> None:
        healthy = self._watch()
        with contextlib.suppress(RuntimeError):
            if healthy:
                self._engine.close()
            else:
                # The alarm comes first: an aborted transfer looks finished to the stream.
                self._roll_call.alarm(None)
                self._engine.abort()

    def _watch(self) -> bool:
        """Until the buffer is closed (True) or has failed."""
        failure = self._failure
        pulse, since, next_prompt, interrupts = 0, 0.0, 0.0, 0
        while True:
            closing = self._closing.wait(_TICK_SECONDS)
            if failure.kind or failure.abandon:
                return False
            if closing:
                return True
            if not pulse or failure.pulse != pulse:
                pulse, since, next_prompt = failure.pulse, time.monotonic(), _TICK_SECONDS
                interrupts = failure.count_interrupts()
                continue
            waited = time.monotonic() - since
            # Read again: being preempted just now must not look like a timeout.
            if waited > self._timeout and failure.pulse == pulse:
                return False
            interrupted = failure.count_interrupts() > min(interrupts, failure.interrupts_seen)
            if interrupted and waited > _INTERRUPTIBLE_SECONDS:
                self._roll_call.leave()
                return False
            if waited >= next_prompt:
                self._roll_call.prompt()
                next_prompt = 2 * waited
