"""A rank's link to the ranks at its position in the other nodes."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._core.config import Settings
from .._core.errors import HybridEPError
from .._core.layout import NOTE_BYTES, NOTES_OFFSET
from .._core.status import Failure
from .connect import connect
from .diagnosis import RollCall
from .rendezvous import Rendezvous
from .watchdog import Watchdog


class Rail:
    """A transfer that fails raises nothing, and leaves anything in its target. It sets
    `failure.abandon` first, which the barrier's `compare_notes` turns into a failure."""

    def __init__(
        self, settings: Settings, rendezvous: Rendezvous, failure: Failure, window: Tensor
    ) -> None:
        """Collective. Raises on every rank or on none."""
        assert rendezvous.store is not None
        self._failure = failure
        notes = window[NOTES_OFFSET:][: 2 * settings.nodes * NOTE_BYTES]
        self.notes_out, self.notes_in = notes.chunk(2)
        self._engine = connect(settings, rendezvous, self.notes_out, self.notes_in)
        self._unfinished: dict[int, Any] = {}
        self._roll_call = RollCall(settings, dist.PrefixStore("roll", rendezvous.store), failure)
        self._watchdog = Watchdog(settings.timeout, failure, self._engine, self._roll_call)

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
        return self._roll_call.error()

    def leave(self) -> None:
        """Tells the group that this rank has broken off an operation."""
        self._roll_call.leave()

    def close(self) -> None:
        self._watchdog.close()
        self._roll_call.close()

    def _stopped(self) -> int:
        return int(self._failure.kind or self._failure.abandon)

    def _broke(self, error: RuntimeError) -> None:
        self._roll_call.alarm(str(error).strip().partition("\n")[0])
