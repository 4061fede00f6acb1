"""A rank's link to the ranks with its local rank in the other nodes."""

from typing import Any

from torch import Tensor

from .._core.config import Config
from .._core.errors import HybridEPError
from .._core.status import Status
from .connect import connect
from .diagnosis import Diagnosis
from .rendezvous import Rendezvous
from .watchdog import Watchdog


class Rail:
    """A transfer that fails raises nothing, and leaves anything in its target. It sets
    `status.abort` first, which the barrier's `check_handshake` turns into a failure."""

    def __init__(
        self, config: Config, rendezvous: Rendezvous, status: Status, handshakes: Tensor
    ) -> None:
        """Collective. Raises on every rank or on none."""
        assert rendezvous.store is not None
        self._status = status
        self.handshakes_out, self.handshakes_in = handshakes.chunk(2)
        self._unfinished: dict[int, Any] = {}
        self._diagnosis = diagnosis = Diagnosis(config, rendezvous.store.part("diagnosis"), status)
        try:
            self._engine = connect(
                config, rendezvous, diagnosis, self.handshakes_out, self.handshakes_in
            )
        except BaseException:
            diagnosis.close()
            raise
        self._watchdog = Watchdog(config.timeout, status, self._engine, diagnosis)
        rendezvous.diagnose = lambda: diagnosis.verdict().ranks

    def start(self, source: Tensor, target: Tensor, sent: list[int], received: list[int]) -> Any:
        """See `Engine`."""
        if self._stopped():
            return None
        try:
            transfer = self._engine.start(source, target, sent, received)
        except RuntimeError as error:
            self._broke(error)
            return None
        self._unfinished[id(transfer)] = transfer
        return transfer

    def finish(self, transfer: Any) -> None:
        try:
            if transfer is not None:
                self._engine.finish(transfer, self._stopped)
        except RuntimeError as error:
            self._broke(error)
        self._unfinished.pop(id(transfer), None)

    def finish_all(self) -> None:
        """After `leave`, so that whoever waits for the stream also waits for these to stop."""
        for transfer in list(self._unfinished.values()):
            self.finish(transfer)

    def error(self) -> HybridEPError:
        """After a failure. Waits a few seconds at most for the group to agree on its cause."""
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

    def _stopped(self) -> int:
        return int(self._status.failure or self._status.abort)

    def _broke(self, error: RuntimeError) -> None:
        self._diagnosis.abort(str(error).strip().partition("\n")[0])
