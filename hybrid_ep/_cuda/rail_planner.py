"""Launches the kernels that plan between nodes (csrc/kernels/plan_rail.h)."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import _C
from .._layout import Layout
from .._settings import Settings
from .planner import CudaPlanner, describe_routing
from .tables import CudaTables, Departures, RoundStart


class CudaRailPlanner:
    def __init__(self, settings: Settings, queue: _C.Queue, planner: CudaPlanner) -> None:
        self._settings = settings
        self._queue = queue
        self._planner = planner
        self._rounds = 0

    def split(self, routing: Tensor, layout: Layout) -> tuple[tuple[Departures, Tensor], Tensor]:
        banks, nodes = layout.banks, self._settings.nodes
        assert banks is not None
        routing = routing.contiguous()
        source = describe_routing(routing, layout, full_width=True)
        routes = source[2] * layout.top_k
        memory = routing.new_empty(3 * routes, dtype=torch.int32)
        tables = tuple(memory.data_ptr() + 4 * routes * table for table in range(3))
        nbytes = _C.letter_bytes(banks.rounds, banks.round_tokens, layout.top_k)
        letters = routing.new_empty((nodes, nbytes), dtype=torch.uint8)
        self._queue.split_routes(self._planner.context(layout), source, _letters(letters), tables)
        return (Departures(routing.shape, memory, *tables), letters), letters

    def join(
        self, departures: tuple[Departures, Tensor], letters: Tensor, layout: Layout
    ) -> CudaTables:
        (own, sent), banks, width = departures, layout.banks, layout.top_k
        assert banks is not None
        if banks.rounds > self._rounds:
            self._make_room(banks.rounds)
        context, tokens = self._planner.context(layout), banks.rounds * banks.span
        relayed = letters.new_empty((tokens, width), dtype=torch.int16)
        fields = (width, relayed.data_ptr(), self._sizes.data_ptr())
        self._queue.join_routes(context, _letters(sent), _letters(letters), fields)
        routing = (relayed.data_ptr(), relayed.itemsize, tokens, width, width, 0, 0)
        tables = self._planner.post(routing, own.routing_shape, layout)
        self._queue.mark_rounds(context, _letters(letters), width)
        tables.departures = own
        return tables

    def sizes(self, tables: CudaTables) -> list[tuple[list[int], list[int]]]:
        rounds = tables.banks.rounds
        tables.round_starts = list(map(RoundStart._make, self._starts[: rounds + 1].tolist()))
        return list(map(tuple, self._sizes[:rounds].tolist()))

    def _make_room(self, rounds: int) -> None:
        """The host has read the last plan's reports, so no kernel is writing the old ones."""

        def pinned(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device="cpu", pin_memory=True)

        self._sizes = pinned(rounds, 2, self._settings.nodes)
        self._starts = pinned(rounds + 1, len(RoundStart._fields))
        self._planner.round_starts = self._starts.data_ptr()
        self._rounds = rounds


def _letters(letters: Tensor) -> tuple[int, int]:
    return letters.data_ptr(), letters.shape[1]
