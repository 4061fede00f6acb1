"""Launches the kernels that plan between nodes (csrc/kernels/plan_rail.h)."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import _C
from .._core.config import Settings
from .planner import CudaPlanner, describe_routing
from .tables import CudaTables


class CudaRailPlanner:
    def __init__(self, settings: Settings, queue: _C.Queue, planner: CudaPlanner) -> None:
        self._settings = settings
        self._queue = queue
        self._planner = planner
        self._sizes = torch.empty(0, device="cpu")  # pinned, once an exact plan needs it

    def split(self, tables: CudaTables, routing: Tensor) -> Tensor:
        banks = tables.banks
        nbytes = _C.letter_bytes(banks.rounds, banks.round_tokens, tables.width)
        letters = routing.new_empty((self._settings.nodes, nbytes), dtype=torch.uint8)
        self._queue.split_routes(
            self._planner.context(tables.layout),
            describe_routing(tables, routing),
            _letters(letters),
            (tables.request.is_static, tables.own_cells, tables.own_terms, tables.own_spots),
        )
        return letters

    def join(self, tables: CudaTables, sent: Tensor, arrived: Tensor) -> None:
        banks, width, is_static = tables.banks, tables.width, tables.request.is_static
        if banks.rounds > len(self._sizes) and not is_static:
            # The host has read the last exact plan's, so no kernel is writing the old ones.
            shape = (banks.rounds, 2, self._settings.nodes)
            self._sizes = torch.zeros(shape, dtype=torch.int32, device="cpu", pin_memory=True)
        context, tokens = self._planner.context(tables.layout), banks.rounds * banks.span
        relayed = arrived.new_empty((tokens, width), dtype=torch.int16)
        fields = (width, relayed.data_ptr(), 0 if is_static else self._sizes.data_ptr())
        self._queue.join_routes(context, _letters(sent), _letters(arrived), fields)
        self._planner.post(
            tables, (relayed.data_ptr(), relayed.itemsize, tokens, width, width, 0, 0)
        )
        self._queue.mark_rounds(context, _letters(arrived), width, is_static)

    def sizes(self, tables: CudaTables) -> list[tuple[list[int], list[int]]]:
        return list(map(tuple, self._sizes[: tables.banks.rounds].tolist()))


def _letters(letters: Tensor) -> tuple[int, int]:
    return letters.data_ptr(), letters.shape[1]
