"""Allocates a plan's tables, and launches the kernels that fill them (csrc/kernels/plan.h)."""

from __future__ import annotations

import ctypes

import torch
from torch import Tensor

from .. import _C
from .._core.config import Settings
from .._core.counters import COUNTERS_OFFSET
from .._core.layout import Layout
from .._core.status import Failure, Misrouting
from .._core.tables import Counts, Demand, Request
from .._transport.windows import Windows
from .tables import CudaTables, Space, known_width, route_width, source_length, static_space

_INT_MAX = 2**31 - 1
_NEWS_WORDS = 7  # these two as in csrc/kernels/plan.h
Routing = tuple[int, ...]


class CudaPlanner:
    def __init__(
        self,
        settings: Settings,
        queue: _C.Queue,
        windows: Windows,
        failure: Failure,
        misrouting: Misrouting,
    ) -> None:
        self.stream = 0
        self._settings = settings
        self._queue = queue
        self._windows = windows
        self._failure = ctypes.addressof(failure)
        self._counters = windows.address(settings.position, COUNTERS_OFFSET)
        self._misrouting = ctypes.addressof(misrouting)
        self._words = _NEWS_WORDS + settings.local_experts
        self._pinned = torch.zeros(self._words, dtype=torch.int64, device="cpu", pin_memory=True)
        self._news = self._pinned.data_ptr()
        news = (ctypes.c_char * self._pinned.nbytes).from_address(self._news)
        self._news_values = memoryview(news).cast("B").cast("i")[::2]
        self._ticket = 0
        self._visits = self._likely_rows = self._likely_visits = 0
        self._filled = (0, 0)  # the rows and visits of the last exact plan
        self._layout: Layout | None = None
        self._held_back: tuple[int, ...] = ()
        # `new_empty` on these is the cheapest way to allocate.
        self._int32 = torch.empty(0, dtype=torch.int32, device=settings.device)
        self._int64 = torch.empty(0, dtype=torch.int64, device=settings.device)

    def region_bytes(self, routes: int, rounds: int) -> int:
        settings = self._settings
        return _C.planning_bytes(settings.node_size, settings.num_experts, routes, rounds)

    def new_tables(self, request: Request, layout: Layout) -> CudaTables:
        if request.is_static:
            memory = self._int32.new_empty(self.packed_length(request, layout))
            return self.unpack(memory, request, layout, self.stream)
        tokens, width = _kept_tokens(request, layout), route_width(request, layout)
        tables = CudaTables(request, layout, 0, self.stream, width)
        tables.place_source(self._int32.new_empty(source_length(tokens, width, layout)), tokens)
        return tables

    def publish(self, tables: CudaTables, routing: Tensor) -> None:
        if self._settings.ranks == 1:
            # No barrier follows, so `count` can do this in whichever order is fastest.
            self._held_back = describe_routing(tables, routing)
        else:
            self.post(tables, describe_routing(tables, routing))

    def post(self, tables: CudaTables, routing: Routing) -> None:
        self._queue.publish_routes(
            self.context(tables.layout), routing, (tables.cells, tables.terms)
        )

    def count(self, tables: CudaTables) -> Counts:
        request, experts = tables.request, self._settings.local_experts
        real, padded = self._int64.new_empty(experts), self._int64.new_empty(experts)
        offsets = self._int32.new_empty(experts)
        bounds = (tables.entry_bounds, tables.pull_bounds, tables.push_bounds, tables.idle_bounds)
        results = (real.data_ptr(), padded.data_ptr(), offsets.data_ptr(), tables.identity)
        fields = (*_room(request), *results, *bounds)
        published = (self.context(tables.layout), self._held_back, (tables.cells, tables.terms))
        if request.is_static:
            overflowed = self._int32.new_empty((), dtype=torch.bool)
            self._queue.complete_plan(
                *published,
                (*fields, overflowed.data_ptr(), self._misrouting, 0, 0, self._counters),
                _fill_fields(tables, static_space(self._settings, request)),
            )
            return Counts(real, padded, offsets, overflowed)
        self._ticket = self._ticket % _INT_MAX + 1
        self._queue.count_rows(
            *published, (*fields, 0, 0, self._news, self._ticket, self._counters)
        )
        # Whatever the host does after its wait leaves the device idle. So fill the tables now, at
        # about the size of recent plans; `fill` does it again if that proves too small.
        self._likely_rows = _likely(self._filled[0], self._likely_rows)
        self._likely_visits = _likely(self._filled[1], self._likely_visits)
        self._fill(tables, self._likely_rows, self._likely_visits)
        return Counts(real, padded, offsets, None)

    def demand(self, tables: CudaTables) -> Demand:
        # It comes back every so often, so that Ctrl-C is heard. The barrier's timeout bounds it.
        while not self._queue.await_news(self._news, self._ticket, self._words, self._failure):
            pass
        tokens, width, bad_rank, low, high, rows, visits, *sizes = self._news_values.tolist()
        tables.split_sizes, tables.num_rows, self._visits = sizes, rows, visits
        return Demand(tokens, width, bad_rank, 0 if bad_rank < 0 else high << 32 | low % 2**32)

    def fill(self, tables: CudaTables) -> None:
        rows, visits = tables.num_rows, self._visits
        if rows > self._likely_rows or visits > self._likely_visits:
            self._fill(tables, rows, visits)
        # Only now: a size that found no memory must not become the next guess.
        self._filled = rows, visits

    def pack(self, tables: CudaTables) -> Tensor:
        return tables.memories[0]

    def packed_length(self, request: Request, layout: Layout) -> int:
        source = source_length(request.tokens, route_width(request, layout), layout)
        return source + static_space(self._settings, request).length

    def unpack(
        self, packed: Tensor, request: Request, layout: Layout, stream: int | None = None
    ) -> CudaTables:
        space = static_space(self._settings, request)
        tables = CudaTables(request, layout, request.rows, stream, route_width(request, layout))
        tables.place_source(packed, request.tokens)
        start = packed.data_ptr() + packed.nbytes - 4 * space.length
        tables.place_destination(start, space, request.rows)
        return tables

    def _fill(self, tables: CudaTables, rows: int, visits: int) -> None:
        space = Space(rows, visits, visits if self._settings.node_size > 1 else 0)
        memory = self._int32.new_empty(space.length)
        tables.memories[1:] = [memory]
        most_padding = self._settings.local_experts * (tables.request.pad_multiple - 1)
        tables.place_destination(memory.data_ptr(), space, min(rows, most_padding))
        self._queue.fill_tables(self._context, _fill_fields(tables, space))

    def context(self, layout: Layout) -> _C.PlanContext:
        if layout is not self._layout:
            settings, banks = self._settings, layout.banks
            sizes = (settings.node_size, settings.num_experts)
            rounds = (banks.rounds, banks.round_tokens, banks.rows) if banks else (0, 0, 0)
            in_node = (self._windows.base, settings.position, *sizes, layout.slots_per_token)
            self._context = _C.PlanContext(
                (*in_node, settings.node, settings.nodes, *rounds, layout.top_k),
                (layout.planning_offset, *sizes, layout.routes, rounds[0]),
            )
            self._layout = layout
        return self._context


def describe_routing(tables: CudaTables, routing: Tensor) -> Routing:
    """One that does not fit is passed with no tokens."""
    request, layout = tables.request, tables.layout
    source = (routing.data_ptr(), routing.itemsize, _kept_tokens(request, layout))
    sizes = (request.columns, tables.width, request.tokens, known_width(request, layout))
    return (*source, *(min(size, _INT_MAX) for size in sizes))


def _likely(last: int, earlier_guess: int) -> int:
    return max(last + last // 8, earlier_guess * 15 // 16)


def _kept_tokens(request: Request, layout: Layout) -> int:
    return request.tokens if layout.holds(request.tokens, known_width(request, layout)) else 0


def _room(request: Request) -> tuple[int, int, int]:
    return request.pad_multiple, request.rows, request.expert_capacity


def _fill_fields(tables: CudaTables, space: Space) -> tuple[int, ...]:
    out = (tables.cells, tables.terms, tables.pulls, tables.pushes, tables.origins, tables.rows)
    return (*_room(tables.request), space.rows, space.visits, *out)
