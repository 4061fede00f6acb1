"""A plan's index tables on the device. csrc/tables.h and csrc/kernels/plan.h describe them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .._backend import Tables


class Departures(NamedTuple):
    """This rank's own routes among several nodes: the tables of `SplitParams`."""

    routing_shape: torch.Size
    memory: Tensor
    cells: int
    terms: int
    spots: int


class RoundStart(NamedTuple):
    """Mirrors `RoundStart` in csrc/kernels/plan.h."""

    entry: int
    pull: int
    push: int


@dataclass(slots=True)
class CudaTables(Tables):
    """Two allocations, and the address of each table in them."""

    stream: int  # the one that they were allocated on
    width: int  # routes kept for each token

    # This rank as a source in its node; among several nodes, as a relay.
    source_memory: Tensor
    identity: int
    cells: int
    terms: int

    # This rank as a destination.
    destination_memory: Tensor | None = None
    pulls: int = 0
    pushes: int = 0
    origins: int = 0
    rows: int = 0
    visits: int = 0
    remote_visits: int = 0
    entries: int = 0

    # Among several nodes.
    departures: Departures = field(init=False)
    round_starts: list[RoundStart] = field(init=False)

    def record_stream(self, stream: torch.cuda.Stream) -> None:
        assert self.destination_memory is not None
        self.source_memory.record_stream(stream)
        self.destination_memory.record_stream(stream)
        if self.layout.banks:
            self.departures.memory.record_stream(stream)
