"""Connecting every rail, with an outcome that the whole group agrees on."""

import contextlib
import time

from torch import Tensor

from .._core.config import Config
from .diagnosis import Diagnosis
from .engines import Engine, GlooEngine, NcclEngine
from .rendezvous import Rendezvous
from .store import call
from .threads import TICK_SECONDS, Thread

_DURING = "Buffer()"
# The meeting outlasts the attempts, so that nobody blames a rank that was waiting for another.
_MEETING_SECONDS = 3.0
_ABORT_SECONDS = 30.0
_ENDING_SECONDS = 1.0


def connect(
    config: Config, rendezvous: Rendezvous, diagnosis: Diagnosis, source: Tensor, target: Tensor
) -> Engine:
    """Collective. Raises on every rank or on none."""
    store, deadline = rendezvous.store, time.monotonic() + config.timeout
    assert store is not None
    # Words, not the exception: its traceback would keep the communicator alive in a cycle.
    errors: list[str] = []
    engine: Engine | None = None

    def attempt() -> None:
        assert engine is not None
        try:
            engine.connect(source, target)
        except Exception as error:
            errors.append(str(error) or type(error).__name__)

    thread = Thread("connect", attempt)
    # An engine that waits for a peer's key holds up every other user of its connection.
    rail = store.part(f"rail/{config.local_rank}")
    with rendezvous.using_store(_DURING):
        keys = call(lambda: rail.reconnected(config.timeout).keys, deadline)
    try:
        try:
            on_gpu = config.device.type == "cuda"
            engine = NcclEngine(keys, config) if on_gpu else GlooEngine(keys, rail.keys, config)
        except RuntimeError as error:
            errors.append(str(error))
        else:
            thread.start()
        while thread.is_alive() and not (errors or diagnosis.is_aborted):
            if time.monotonic() > deadline:
                errors.append(f"no connection within {config.timeout:g} s")
            thread.join(TICK_SECONDS)
        problem = None
        if errors:
            diagnosis.abort(None)  # which ends the others' attempts
            problem = (
                f"{config.name} could not connect to the other nodes ({errors[0]}). Check "
                "NCCL_SOCKET_IFNAME and NCCL_IB_HCA, or on the CPU GLOO_SOCKET_IFNAME."
            )
        patience = max(0.0, deadline - time.monotonic()) + _MEETING_SECONDS
        rendezvous.all_gather(None, _DURING, problem=problem, timeout=patience)
    except BaseException:
        if engine is not None:
            _abort(engine)
            thread.join(_ENDING_SECONDS)
        raise
    assert engine is not None
    return engine


def _abort(engine: Engine) -> None:
    """A transfer over a broken link would hold the device for good. The abort may fail or hang in
    its turn, and the caller must still hear the first cause."""

    def abort() -> None:
        with contextlib.suppress(RuntimeError):
            engine.abort()

    thread = Thread("abort", abort)
    thread.start()
    thread.join(_ABORT_SECONDS)
