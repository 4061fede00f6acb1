"""A plan's index tables on the device. csrc/tables.h and csrc/kernels/plan.h describe them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.config import Settings
from .._core.layout import Layout, round_up
from .._core.tables import Request, Tables

Padding = tuple[int, int, int, int]


@dataclass(slots=True)
class CudaTables(Tables):
    """The address of each table. A static plan is one allocation of int32, and an exact one two."""

    stream: int | None  # the one that they were allocated on, if that is known
    width: int  # routes kept for each token
    memories: list[Tensor] = field(init=False)

    identity: int = 0
    entry_bounds: int = 0  # these four are `Bounds`
    pull_bounds: int = 0
    push_bounds: int = 0
    idle_bounds: int = 0
    real_rows: int = 0

    # This rank as a source in its node; among several nodes, as a relay.
    cells: int = 0
    terms: int = 0

    # Among several nodes, its own routes: the tables of `SplitParams`.
    own_cells: int = 0
    own_terms: int = 0
    own_spots: int = 0

    # This rank as a destination.
    pulls: int = 0
    pushes: int = 0
    origins: int = 0
    rows: int = 0
    most_visits: int = 0

    # For the structs of csrc/kernels/movers.h. Made before the host's wait, rather than after.
    padding: Padding = field(init=False)
    routes: tuple[int, ...] = field(init=False)  # the end of `Probs`, in one node

    def place_source(self, memory: Tensor, tokens: int) -> None:
        """In the first `source_length` words."""
        self.memories = [memory]
        banks, start = self.layout.banks, memory.data_ptr()
        step = 4 * (1 + (banks.rounds if banks else 1))
        self.identity, self.entry_bounds = start, start + 8
        self.pull_bounds = self.entry_bounds + step
        self.push_bounds = self.pull_bounds + step
        self.idle_bounds = self.push_bounds + step
        own = 4 * tokens * self.width
        published = 4 * self.layout.routes if banks else own
        self.real_rows = self.idle_bounds + 12
        self.cells = self.real_rows + 4
        self.terms = self.cells + published
        if banks:
            self.own_cells = self.terms + published
            self.own_terms = self.own_cells + own
            self.own_spots = self.own_terms + own

    def place_destination(self, start: int, space: Space, most_idle_rows: int) -> None:
        """In order of alignment: items of 16 bytes, origins of 8, rows of 4."""
        self.pulls = start
        self.pushes = start + 16 * space.visits
        self.origins = self.pushes + 16 * space.pushes
        self.rows = self.origins + 8 * space.rows
        self.most_visits = space.visits
        self.padding = (self.rows, self.idle_bounds, most_idle_rows, self.request.zero_unused)
        sizes = (*self.request.routing_shape, self.width, self.entry_bounds)
        self.routes = (*sizes, self.cells, self.terms, 0, self.origins, self.rows)

    def record_stream(self, stream: torch.cuda.Stream) -> None:
        for memory in self.memories:
            memory.record_stream(stream)


class Space(NamedTuple):
    """What a destination's tables can hold."""

    rows: int  # entries, dropped ones too, and idle rows
    visits: int
    pushes: int

    @property
    def length(self) -> int:
        return 4 * (self.visits + self.pushes) + 3 * self.rows


def known_width(request: Request, layout: Layout) -> int:
    """How many experts a map gives one token, only the device can tell."""
    return min(layout.top_k, request.columns) if request.is_map else request.columns


def route_width(request: Request, layout: Layout) -> int:
    return layout.top_k if layout.banks else known_width(request, layout)


def source_length(tokens: int, width: int, layout: Layout) -> int:
    banks = layout.banks
    routes = 2 * layout.routes + 3 * tokens * width if banks else 2 * tokens * width
    return round_up(2 + 3 * (1 + (banks.rounds if banks else 1)) + 4 + routes, 4)


def static_space(settings: Settings, request: Request) -> Space:
    """Every route of the group may come here, and a dropped one still has to return a zero."""
    visits = request.tokens if settings.ranks == 1 else settings.ranks * settings.max_tokens
    return Space(
        visits * settings.top_k + request.rows, visits, visits if settings.node_size > 1 else 0
    )
