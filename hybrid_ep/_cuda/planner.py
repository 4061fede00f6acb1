"""Allocates a plan's tables, and launches the kernels that fill them (csrc/kernels/plan.h)."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _C
from .._backend import Demand
from .._failure import Failure
from .._layout import Layout
from .._settings import Settings
from .._window import Windows
from .tables import CudaTables

_INT_MAX = 2**31 - 1
Routing = tuple[int, int, int, int, int, int, int]  # as in csrc/kernels/plan.h


class _Report(NamedTuple):
    """Mirrors `Report` in csrc/kernels/plan.h."""

    ticket: int
    tokens_wanted: int
    width_wanted: int
    bad_rank: int
    bad_id: int
    rows: int
    entries: int
    visits: int
    remote_visits: int


_REPORT_WORDS = len(_Report._fields)


class CudaPlanner:
    def __init__(
        self, settings: Settings, queue: _C.Queue, windows: Windows, failure: Failure
    ) -> None:
        self.stream = 0
        self._settings = settings
        self._queue = queue
        self._windows = windows
        self._failure = ctypes.addressof(failure)
        words = _REPORT_WORDS + settings.local_experts
        self._pinned = torch.zeros(words, dtype=torch.int64, device="cpu", pin_memory=True)
        self._report = self._pinned.data_ptr()
        report = (ctypes.c_char * self._pinned.nbytes).from_address(self._report)
        self._report_words = memoryview(report).cast("B").cast("q")
        self._ticket = 0
        self._likely_rows = self._likely_visits = 0
        self._layout: Layout | None = None
        self.round_starts = 0  # where `count` reports them, among several nodes
        # `new_empty` on these is the cheapest way to allocate.
        self._int32 = torch.empty(0, dtype=torch.int32, device=settings.device)
        self._int64 = torch.empty(0, dtype=torch.int64, device=settings.device)

    def region_bytes(self, routes: int, rounds: int) -> int:
        settings = self._settings
        return _C.planning_bytes(settings.node_size, settings.num_experts, routes, rounds)

    def publish(self, routing: Tensor, layout: Layout) -> CudaTables:
        routing = routing.contiguous()
        return self.post(describe_routing(routing, layout), routing.shape, layout)

    def post(self, routing: Routing, shape: torch.Size, layout: Layout) -> CudaTables:
        _, _, tokens, _, width, _, _ = routing
        memory = self._int32.new_empty(2 + 2 * tokens * width)
        identity = memory.data_ptr()
        cells = identity + 8
        terms = cells + 4 * tokens * width
        self._queue.publish_routes(self.context(layout), routing, (cells, terms))
        experts = self._settings.local_experts
        return CudaTables(
            layout=layout,
            routing_shape=shape,
            tokens_per_expert=self._int64.new_empty(experts),
            padded_tokens_per_expert=self._int64.new_empty(experts),
            expert_offsets=self._int32.new_empty(experts),
            split_sizes=[],
            num_rows=0,
            stream=self.stream,
            width=width,
            source_memory=memory,
            identity=identity,
            cells=cells,
            terms=terms,
        )

    def count(self, tables: CudaTables, pad_multiple: int) -> None:
        self._ticket += 1
        fields = (
            pad_multiple,
            tables.tokens_per_expert.data_ptr(),
            tables.padded_tokens_per_expert.data_ptr(),
            tables.expert_offsets.data_ptr(),
            tables.identity,
            self._report,
            self.round_starts,
            self._ticket,
        )
        self._queue.count_rows(self._context, fields)
        # Whatever the host does after its wait leaves the device idle. So fill the tables now, at
        # about the size of recent plans; `fill` does it again if that proves too small.
        self._fill(tables, self._likely_rows, self._likely_visits)

    def demand(self, tables: CudaTables) -> Demand:
        # It comes back every so often, so that Ctrl-C is heard. The barrier's timeout bounds it.
        while not self._queue.await_report(self._report, self._ticket, self._failure):
            pass
        words = self._report_words.tolist()
        report = _Report._make(words[:_REPORT_WORDS])
        tables.split_sizes = words[_REPORT_WORDS:]
        tables.num_rows, tables.entries = report.rows, report.entries
        tables.visits, tables.remote_visits = report.visits, report.remote_visits
        return Demand(report.tokens_wanted, report.width_wanted, report.bad_rank, report.bad_id)

    def fill(self, tables: CudaTables) -> None:
        rows, visits = tables.num_rows, tables.visits
        if rows > self._likely_rows or visits > self._likely_visits:
            self._fill(tables, rows, visits)
        self._likely_rows = max(rows + rows // 8, self._likely_rows * 15 // 16)
        self._likely_visits = max(visits + visits // 8, self._likely_visits * 15 // 16)

    def _fill(self, tables: CudaTables, room_for_rows: int, room_for_visits: int) -> None:
        # In order of alignment: items of 16 bytes, origins of 8, rows of 4.
        items = room_for_visits * (2 if self._settings.node_size > 1 else 1)
        memory = self._int32.new_empty(4 * items + 3 * room_for_rows)
        tables.destination_memory = memory
        tables.pulls = pulls = memory.data_ptr()
        tables.pushes = pushes = pulls + 16 * room_for_visits
        tables.origins = origins = pulls + 16 * items
        tables.rows = rows = origins + 8 * room_for_rows
        fields = (tables.cells, tables.terms, pulls, pushes, origins, rows)
        self._queue.fill_tables(self._context, (room_for_rows, room_for_visits, *fields))

    def context(self, layout: Layout) -> _C.PlanContext:
        if layout is not self._layout:
            settings, banks = self._settings, layout.banks
            sizes = (settings.node_size, settings.num_experts)
            rounds = (banks.rounds, banks.round_tokens, banks.rows) if banks else (0, 0, 0)
            in_node = (self._windows.base, settings.position, *sizes, layout.slots_per_token)
            self._context = _C.PlanContext(
                (*in_node, settings.node, settings.nodes, *rounds),
                (layout.planning_offset, *sizes, layout.routes, rounds[0]),
            )
            self._layout = layout
        return self._context


def describe_routing(routing: Tensor, layout: Layout, *, full_width: bool = False) -> Routing:
    """Of a contiguous routing. One that does not fit is passed with no tokens."""
    tokens, columns = routing.shape
    wanted = min(layout.top_k if routing.dtype is torch.bool else _INT_MAX, columns)
    kept = tokens if layout.holds(tokens, wanted) else 0
    width = layout.top_k if full_width else wanted
    source = (routing.data_ptr(), routing.itemsize, kept, min(columns, _INT_MAX))
    return (*source, width, min(tokens, _INT_MAX), wanted)
