"""When a back end's memory is given back: on closing, on being dropped, or not at all."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import weakref
from collections.abc import Callable

from torch import UntypedStorage

from .._transport.rail import Rail
from .._transport.rendezvous import Rendezvous
from .._transport.threads import Thread
from .backend import Backend

# What is queued may be data that a slightly slower peer needs.
_GRACE_SECONDS = 1.0
_LEAVING_SECONDS = 0.2


class Lifetime:
    """Windows are unmapped only once this rank's kernels have finished with them. Those may be
    waiting for a peer, and only `end` waits that long."""

    def __init__(self, owner: object, backend: Backend, rendezvous: Rendezvous) -> None:
        self.rail: Rail | None = None
        self._rendezvous = rendezvous
        self._backend: Backend | None = backend
        self._view: weakref.ref[UntypedStorage] | None = None
        # The release thread and the exit may both come for the back end. Nothing waits under it.
        self._taking = threading.RLock()
        # A forked child has the Python objects, but neither the mappings nor a CUDA context.
        self._pid = os.getpid()
        _once_collected(owner, self._dropped)
        atexit.register(self._exiting)

    def keep_mapped_for(self, storage: UntypedStorage | None) -> None:
        """The windows stay mapped for as long as this view of them is alive."""
        self._view = None if storage is None else weakref.ref(storage)

    def is_ending(self) -> bool:
        """After `end` has been called: whether it has yet to finish, in this process."""
        return self._live_backend() is not None

    def end(self) -> None:
        """If a wait is interrupted, nothing has been freed, and it may be called again."""
        if not (backend := self._live_backend()):
            return
        view = self._view() if self._view else None
        # The kernels of whoever held the view pass no event of ours.
        backend.drain(whole_device=self._view is not None and view is None)
        if self.rail:
            self.rail.close()
        if not self._take_backend():
            return
        atexit.unregister(self._exiting)
        self._rendezvous.close()
        if view is None:
            backend.windows.release()
        else:
            _once_collected(view, lambda: self._view_dropped(backend))

    def _view_dropped(self, backend: Backend) -> None:
        if os.getpid() == self._pid:
            backend.drain(whole_device=True)
            backend.windows.release()

    def _dropped(self) -> None:
        if not (backend := self._live_backend()):
            return
        if backend.wait_idle(_GRACE_SECONDS):
            self.end()
        else:
            # The process may be on its way out, and must not be held up.
            Thread("release", self.end).start()

    def _exiting(self) -> None:
        """The driver frees everything. But a library that synchronises the device as it shuts
        down would wait for our barrier, so that has to stop."""
        if not (self._live_backend() and (backend := self._take_backend())):
            return
        # After a CUDA fault there is nothing left to stop.
        with contextlib.suppress(OSError):
            if not backend.wait_idle(_GRACE_SECONDS):
                if self.rail:
                    self.rail.leave()
                backend.status.abort = 1
                backend.wait_idle(_LEAVING_SECONDS)
        if self.rail:
            self.rail.close()

    def _live_backend(self) -> Backend | None:
        return self._backend if os.getpid() == self._pid else None

    def _take_backend(self) -> Backend | None:
        with self._taking:
            backend, self._backend = self._backend, None
        return backend


def _once_collected(thing: object, action: Callable[[], None]) -> None:
    """The collector runs wherever Python allocates. A thread of ours may hold a lock there that
    `action` needs, or be the watchdog that would end its wait."""

    def act() -> None:
        if isinstance(threading.current_thread(), Thread):
            Thread("release", action).start()
        else:
            action()

    weakref.finalize(thing, act).atexit = False
