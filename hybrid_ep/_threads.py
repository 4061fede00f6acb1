"""The package's threads, and how they end with the interpreter."""

from __future__ import annotations

import atexit
import threading
import time
from collections.abc import Callable

_EXIT_SECONDS = 5.0


class Thread(threading.Thread):
    """A daemon, since it may be waiting for a peer that has gone."""

    def __init__(self, name: str, target: Callable[[], object]) -> None:
        super().__init__(target=target, name=f"hybrid_ep {name}", daemon=True)


@atexit.register
def _let_threads_finish() -> None:
    """A daemon thread that comes back from torch while the interpreter is stopping aborts the
    process, and freeing a tensor is enough for that. Handlers run last to first, so by now every
    buffer has told its threads to end."""
    deadline = time.monotonic() + _EXIT_SECONDS
    for thread in threading.enumerate():
        if isinstance(thread, Thread) and thread.is_alive():
            thread.join(max(0.0, deadline - time.monotonic()))
