"""The package's threads, and how they end with the interpreter."""

import atexit
import threading
import time
from collections.abc import Callable

_EXIT_SECONDS = 5.0


class Thread(threading.Thread):
    """A daemon, since it may be waiting for a peer that has gone."""

    def __init__(self, name: str, target: Callable[[], object]) -> None:
        super().__init__(target=target, name=f"hybrid_ep {name}", daemon=True)
        self._finished = threading.Event()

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
        running := [thread for thread in threading.enumerate() if isinstance(thread, Thread)]
    ):
        running[0].join(left)
