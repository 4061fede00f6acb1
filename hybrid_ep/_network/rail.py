"""A rank's link to the ranks at its position in the other nodes."""

from __future__ import annotations

import threading
import time
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._errors import HybridEPError, PeerTimeout
from .._failure import Failure
from .._rendezvous import Rendezvous
from .._settings import Settings
from .engines import Engine, GlooEngine, NcclEngine
from .roll_call import RollCall
from .watchdog import Watchdog


class Rail:
    """A transfer that fails raises nothing, and leaves anything in its target. It sets
    `failure.abandon` first, which the barrier's next `compare` turns into a failure."""

    def __init__(self, settings: Settings, rendezvous: Rendezvous, failure: Failure) -> None:
        """Collective. Raises on every rank or on none."""
        assert rendezvous.store is not None
        self._failure = failure
        self._engine = _connect(settings, rendezvous, rendezvous.store)
        self._roll_call = RollCall(settings, dist.PrefixStore("roll", rendezvous.store), failure)
        self._watchdog = Watchdog(settings.timeout, failure, self._engine, self._roll_call)

    def start(self, source: Tensor, target: Tensor, sent: list[int], received: list[int]) -> Any:
        """See `Engine`."""
        if self._stopped():
            return None
        try:
            return self._engine.start(source, target, sent, received)
        except RuntimeError as error:
            self._broke(error)
            return None

    def finish(self, transfer: Any) -> None:
        try:
            if transfer is not None:
                self._engine.finish(transfer, self._stopped)
        except RuntimeError as error:
            self._broke(error)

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


def _connect(settings: Settings, rendezvous: Rendezvous, store: dist.Store) -> Engine:
    store = dist.PrefixStore(f"rail/{settings.position}", store)
    engine_type = NcclEngine if settings.device.type == "cuda" else GlooEngine
    engine: Engine = rendezvous.build(lambda: engine_type(store, settings))
    outcome: list[Exception | None] = []

    def connect() -> None:
        try:
            engine.connect()
            outcome.append(None)
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=connect, name="hybrid_ep connect", daemon=True)
    thread.start()
    deadline = time.monotonic() + settings.timeout
    while thread.is_alive() and time.monotonic() < deadline:
        thread.join(0.1)
    problem = None
    if reason := outcome[0] if outcome else f"no connection within {settings.timeout:g} s":
        problem = (
            f"rank {settings.rank} could not connect to the other nodes ({reason}). Check "
            "NCCL_SOCKET_IFNAME and NCCL_IB_HCA, or on the CPU GLOO_SOCKET_IFNAME."
        )
    try:
        rendezvous.settle(problem, "Buffer()")
    except BaseException as error:
        if problem is None:
            engine.abort()
        elif isinstance(error, PeerTimeout):
            # Its peers were still trying to reach this rank.
            raise HybridEPError(f"Buffer(): {problem}") from error
        raise
    return engine
