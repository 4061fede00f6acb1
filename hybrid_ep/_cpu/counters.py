"""Keeping the counters of csrc/counters.h."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from .._core.config import Settings
from .._core.counters import COUNTERS_OFFSET, Counters
from .._core.payload import Cargo
from .._transport.windows import Windows
from .tables import CpuTables

_Method = TypeVar("_Method", bound=Callable[..., None])


class Metered:
    """A part that keeps counters."""

    def __init__(self, settings: Settings, windows: Windows) -> None:
        self._counters = Counters.from_address(windows.address(settings.position, COUNTERS_OFFSET))

    def _delivered(self, tables: CpuTables, cargo: Cargo) -> None:
        self._counters.calls += cargo.is_call
        if cargo.is_call and cargo.is_forward:
            self._counters.rows_received += tables.num_rows - len(tables.idle_rows)


def mover(method: _Method) -> _Method:
    """Times it, and hides it from autograd."""

    @functools.wraps(method)
    def timed(self: Metered, *arguments: Any) -> None:
        start, counters = time.monotonic_ns(), self._counters
        with torch.no_grad():
            method(self, *arguments)
        counters.stepped = time.monotonic_ns()
        counters.mover_ns += counters.stepped - start

    return cast(_Method, timed)
