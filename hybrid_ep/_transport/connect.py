"""Connecting every rail, with an outcome that the whole group agrees on."""

import contextlib
import time
from collections.abc import Callable

import torch.distributed as dist
from torch import Tensor

from .._core.config import Config
from .._core.errors import PeerTimeout
from .diagnosis import Diagnosis
from .engines import Engine
from .rendezvous import Rendezvous
from .store import call
from .threads import TICK_SECONDS, Thread

# Both stores have the rail's keys. The first has a connection of its own, for waiting on.
OpenEngine = Callable[[dist.Store, dist.Store], Engine]

_DURING = "Buffer()"
# The meeting outlasts the attempts, so that nobody blames a rank that was waiting for another.
_MEETING_SECONDS = 3.0
_ABORT_SECONDS = 30.0
_ENDING_SECONDS = 1.0


def connect(
    config: Config,
    rendezvous: Rendezvous,
    diagnosis: Diagnosis,
    open_engine: OpenEngine,
    handshakes: Tensor,
) -> Engine:
    """Collective. Raises on every rank or on none."""
    assert rendezvous.store is not None
    # An engine that waits for a peer's key holds up every other user of its connection.
    rail = rendezvous.store.part(f"rail/{config.local_rank}")
    with rendezvous.using_store(_DURING):
        deadline = time.monotonic() + config.timeout
        engine = open_engine(
            call(lambda: rail.reconnected(config.timeout).keys, deadline), rail.keys
        )
    attempt_together(
        config,
        rendezvous,
        diagnosis,
        lambda: engine.connect(*handshakes.chunk(2)),
        _DURING,
        "could not connect to the other nodes ({}). Check NCCL_SOCKET_IFNAME and NCCL_IB_HCA, or "
        "on the CPU GLOO_SOCKET_IFNAME.",
        undo=lambda: _abort(engine),
    )
    return engine


def attempt_together(
    config: Config,
    rendezvous: Rendezvous,
    diagnosis: Diagnosis,
    action: Callable[[], None],
    during: str,
    complaint: str,
    undo: Callable[[], None] | None = None,
) -> None:
    """Makes a collective call of the engine, which may block for good, on a thread of its own. It
    raises on every rank or on none, and `undo`, or else the watchdog, then aborts the engine."""
    deadline = time.monotonic() + config.timeout
    # Words, not the exception: its traceback would keep the communicator alive in a cycle.
    errors: list[str] = []

    def attempt() -> None:
        try:
            action()
        except Exception as error:
            errors.append(str(error) or type(error).__name__)

    thread = Thread("connect", attempt)
    try:
        thread.start()
        while thread.is_alive() and not (errors or diagnosis.is_aborted):
            if time.monotonic() > deadline:
                errors.append(f"no connection within {config.timeout:g} s")
            thread.join(TICK_SECONDS)
        problem = None
        if errors:
            diagnosis.abort(None)  # which ends the others' attempts
            problem = f"{config.name} {complaint.format(errors[0])}"
        patience = max(0.0, deadline - time.monotonic()) + _MEETING_SECONDS
        rendezvous.all_gather(None, during, problem=problem, timeout=patience)
        if thread.is_alive() or errors:  # it was cut short by a failure from before
            verdict = diagnosis.verdict()
            raise PeerTimeout(f"{during}: {config.name} stopped, as {verdict.text}", verdict.ranks)
    except BaseException:
        (undo or diagnosis.leave)()
        thread.join(_ENDING_SECONDS)
        raise


def _abort(engine: Engine) -> None:
    """A transfer over a broken link would hold the device for good. The abort may fail or hang in
    its turn, and the caller must still hear the first cause."""

    def abort() -> None:
        with contextlib.suppress(RuntimeError, OSError):
            engine.abort()

    thread = Thread("abort", abort)
    thread.start()
    thread.join(_ABORT_SECONDS)
