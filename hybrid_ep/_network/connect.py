"""Connecting every rail, with an outcome that the whole group agrees on."""

from __future__ import annotations

import time
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._rendezvous import Rendezvous
from .._settings import Settings
from .._threads import Thread
from .engines import Engine, GlooEngine, NcclEngine

_BROKEN = "could not connect"
_ABORT_SECONDS = 1.0


def connect(settings: Settings, rendezvous: Rendezvous, source: Tensor, target: Tensor) -> Engine:
    """Collective. Raises on every rank or on none."""
    store = rendezvous.store
    assert store is not None
    engine_type = NcclEngine if settings.device.type == "cuda" else GlooEngine
    engine: Engine = rendezvous.build(
        lambda: engine_type(dist.PrefixStore(f"rail/{settings.position}", _clone(store)), settings)
    )
    outcome: list[Exception | None] = []

    def attempt() -> None:
        try:
            engine.connect(source, target)
            outcome.append(None)
        except Exception as error:
            outcome.append(error)

    thread = Thread("connect", attempt)
    thread.start()
    deadline, reason = time.monotonic() + settings.timeout, None
    thread.join(0.1)
    while thread.is_alive() and not store.check([_BROKEN]):
        if time.monotonic() > deadline:
            reason = f"no connection within {settings.timeout:g} s"
            break
        thread.join(0.1)
    problem = None
    if cause := reason or (outcome and outcome[0]):
        store.set(_BROKEN, "")
        problem = (
            f"rank {settings.rank} could not connect to the other nodes ({cause}). Check "
            "NCCL_SOCKET_IFNAME and NCCL_IB_HCA, or on the CPU GLOO_SOCKET_IFNAME."
        )
    try:
        rendezvous.settle(problem, "Buffer()")
    except BaseException:
        # A transfer over a broken link would hold the device for good.
        engine.abort()
        thread.join(_ABORT_SECONDS)
        raise
    return engine


def _clone(store: Any) -> Any:
    """An engine that waits for a peer's key blocks every other user of its connection. Before
    torch 2.8 there is no second one to be had, and that lasts until the store's own timeout."""
    try:
        return store.clone()
    except (AttributeError, RuntimeError):
        return store
