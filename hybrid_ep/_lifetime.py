"""When a back end's memory is given back: on closing, on being dropped, or not at all."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import weakref
from typing import Any

from ._backend import Backend

# What is queued may be data that a slightly slower peer needs.
_GRACE_SECONDS = 1.0
_LEAVING_SECONDS = 0.2


class Lifetime:
    """Windows are unmapped only once this rank's kernels have finished with them. Those may be
    waiting for a peer, and only `end` waits that long."""

    def __init__(self, owner: object, backend: Backend[Any]) -> None:
        self._backend: Backend[Any] | None = backend
        # A forked child has the Python objects, but neither the mappings nor a CUDA context.
        self._pid = os.getpid()
        weakref.finalize(owner, self._dropped).atexit = False
        atexit.register(self._exiting)

    def end(self) -> None:
        """If it is interrupted, nothing has been freed, and it may be called again."""
        if backend := self._live_backend():
            backend.drain()
            self._backend = None
            atexit.unregister(self._exiting)
            backend.windows.release()

    def _dropped(self) -> None:
        if not (backend := self._live_backend()):
            return
        if backend.wait_idle(_GRACE_SECONDS):
            self.end()
        else:
            # The process may be on its way out, and must not be held up.
            threading.Thread(target=self.end, name="hybrid_ep release", daemon=True).start()

    def _exiting(self) -> None:
        """The driver frees everything. But a library that synchronises the device as it shuts
        down would wait for our barrier, so that has to stop."""
        # After a CUDA fault there is nothing left to stop.
        with contextlib.suppress(OSError):
            if backend := self._live_backend():
                backend.wait_idle(_GRACE_SECONDS)
                backend.abandon()
                backend.wait_idle(_LEAVING_SECONDS)

    def _live_backend(self) -> Backend[Any] | None:
        return self._backend if os.getpid() == self._pid else None
