"""Connecting every rail, with an outcome that the whole group agrees on."""

import contextlib
import time
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._core.config import Config
from .engines import Engine, GlooEngine, NcclEngine
from .rendezvous import Rendezvous
from .threads import Thread

_BROKEN = "could not connect"
_ABORT_SECONDS = 30.0
_ENDING_SECONDS = 1.0


def connect(config: Config, rendezvous: Rendezvous, source: Tensor, target: Tensor) -> Engine:
    """Collective. Raises on every rank or on none."""
    store = rendezvous.store
    assert store is not None
    engine_type = NcclEngine if config.device.type == "cuda" else GlooEngine
    engine: Engine = rendezvous.build(
        lambda: engine_type(dist.PrefixStore(f"rail/{config.local_rank}", _clone(store)), config)
    )
    # Words, not the exception: its traceback would keep the communicator alive in a cycle.
    errors: list[str] = []

    def attempt() -> None:
        try:
            engine.connect(source, target)
        except Exception as error:
            errors.append(str(error) or type(error).__name__)

    thread = Thread("connect", attempt)
    try:
        thread.start()
        in_time = _await(thread, store, config.timeout)
        problem = None
        if errors or not in_time:
            store.set(_BROKEN, "")
            cause = errors[0] if errors else f"no connection within {config.timeout:g} s"
            problem = (
                f"rank {config.rank} could not connect to the other nodes ({cause}). Check "
                "NCCL_SOCKET_IFNAME and NCCL_IB_HCA, or on the CPU GLOO_SOCKET_IFNAME."
            )
        rendezvous.all_gather_status(problem, "Buffer()")
    except BaseException:
        _abort(engine)
        thread.join(_ENDING_SECONDS)
        raise
    return engine


def _await(attempt: Thread, store: dist.Store, timeout: float) -> bool:
    """Until it has ended or another rank's has failed. False if the time ran out first."""
    deadline = time.monotonic() + timeout
    attempt.join(0.1)
    while attempt.is_alive() and not store.check([_BROKEN]):
        if time.monotonic() > deadline:
            return False
        attempt.join(0.1)
    return True


def _abort(engine: Engine) -> None:
    """A transfer over a broken link would hold the device for good. The abort may fail or hang in
    its turn, and the caller must still hear the first cause."""

    def abort() -> None:
        with contextlib.suppress(RuntimeError):
            engine.abort()

    thread = Thread("abort", abort)
    thread.start()
    thread.join(_ABORT_SECONDS)


def _clone(store: Any) -> Any:
    """An engine that waits for a peer's key blocks every other user of its connection. Before
    torch 2.8 there is no second one to be had, and that lasts until the store's own timeout."""
    try:
        return store.clone()
    except (AttributeError, RuntimeError):
        return store
