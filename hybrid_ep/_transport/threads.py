"""The package's threads, how others wait for them, and how they end with the interpreter.

Ctrl-C or a restart's asynchronous exception may hit a waiting thread at any instruction.
"""

import atexit
import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable

TICK_SECONDS = 0.05  # Python delivers an asynchronous exception only between waits
_STARTING_TICKS = 200
_EXIT_SECONDS = 5.0


class Event:
    """As `threading.Event`, whose lock such an exception can leave held for good."""

    def __init__(self) -> None:
        self._is_set = False
        self._bell = queue.SimpleQueue[None]()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        if not self._is_set:
            self._is_set = True
            self._bell.put(None)

    def clear(self) -> None:
        self._is_set = False

    def wait(self, timeout: float | None = None) -> bool:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while not self._is_set and (left := deadline - time.monotonic()) > 0:
            with contextlib.suppress(queue.Empty):
                self._bell.get(timeout=min(left, TICK_SECONDS))
        return self._is_set


class _Started(Event):
    """Before Python 3.12, a new thread can get the exception meant for the one that starts it. It
    then dies before it says that it has started, for which `threading` would wait for good."""

    def wait(self, timeout: float | None = None) -> bool:
        # Ticks, not seconds, so that a pause of the whole process does not count.
        for _ in range(_STARTING_TICKS):
            if super().wait(TICK_SECONDS):
                return True
        raise RuntimeError("a new thread ended before it could start")

    def _at_fork_reinit(self) -> None:
        """`threading` calls it in a forked child."""


class Thread(threading.Thread):
    """A daemon, since it may be waiting for a peer that has gone."""

    def __init__(self, name: str, target: Callable[[], object]) -> None:
        super().__init__(target=target, name=f"hybrid_ep {name}", daemon=True)
        self._started, self._finished = _Started(), Event()

    def run(self) -> None:
        try:
            super().run()
        finally:
            self._finished.set()

    def join(self, timeout: float | None = None) -> None:
        """Before Python 3.13, Ctrl-C in a plain `join` can mark a running thread as ended, and
        the exit would then not wait for it."""
        if self._finished.wait(timeout):
            super().join(timeout)


@atexit.register
def _let_threads_finish() -> None:
    """A daemon thread that comes back from torch while the interpreter is stopping aborts the
    process, and freeing a tensor is enough for that. Handlers run last to first, so by now every
    buffer has told its threads to end."""
    deadline = time.monotonic() + _EXIT_SECONDS
    # One thread may start another as it ends.
    while (left := deadline - time.monotonic()) > 0 and (
        running := [t for t in threading.enumerate() if isinstance(t, Thread) and t.is_alive()]
    ):
        running[0].join(left)
