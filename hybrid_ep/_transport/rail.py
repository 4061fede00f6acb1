"""A rank's link to the ranks with its local rank in the other nodes."""

import contextlib
from typing import cast

from torch import Tensor

from .._core.config import Config
from .._core.errors import HybridEPError
from .._core.status import Status
from .connect import OpenEngine, attempt_together, connect
from .diagnosis import Diagnosis
from .engines import OneSidedEngine
from .rendezvous import Rendezvous
from .watchdog import Watchdog


class Rail:
    """The back end makes the transfers. This connects its engine, watches it, and ends it."""

    def __init__(
        self,
        config: Config,
        rendezvous: Rendezvous,
        status: Status,
        open_engine: OpenEngine,
        handshakes: Tensor,
    ) -> None:
        """Collective. Raises on every rank or on none."""
        assert rendezvous.store is not None
        self._config, self._rendezvous = config, rendezvous
        self._diagnosis = diagnosis = Diagnosis(config, rendezvous.store.part("diagnosis"), status)
        # Starting a thread is a wait, which an exception may end with the thread running.
        with contextlib.ExitStack() as undo:
            undo.callback(diagnosis.close)
            diagnosis.start()
            self.engine = connect(config, rendezvous, diagnosis, open_engine, handshakes)
            self.is_one_sided = self.engine.is_one_sided
            self._watchdog = Watchdog(config.timeout, status, self.engine, diagnosis)
            undo.callback(self._watchdog.close)
            undo.callback(diagnosis.leave)  # so that the engine is aborted, which needs no peer
            self._watchdog.start()
            rendezvous.diagnose = lambda: diagnosis.verdict().ranks
            undo.pop_all()

    def set_registered(self, registered: bool, during: str) -> None:
        """Collective. Lets a one-sided engine put to the window, or takes it away once every rank
        is idle. It fails on every rank or on none, and for good."""
        if self.is_one_sided:
            engine = cast(OneSidedEngine, self.engine)
            attempt_together(
                self._config,
                self._rendezvous,
                self._diagnosis,
                engine.register if registered else engine.deregister,
                during,
                "could not register its window with the network ({}). Build a new buffer.",
            )

    def error(self) -> HybridEPError:
        """After a failure. Waits a few seconds at most for the group to agree on its cause."""
        self._diagnosis.abort(self.engine.poll())
        return self._diagnosis.error()

    def leave(self) -> None:
        """Tells the group that this rank has broken off an operation."""
        self._diagnosis.leave()

    def abort(self) -> None:
        """As `leave`, from any thread, and with no more waiting for a verdict."""
        self._diagnosis.leave()
        self._diagnosis.stop_waiting()

    def close(self) -> None:
        self._watchdog.close()
        self._diagnosis.close()
