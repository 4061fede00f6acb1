"""Planning between nodes with torch operations. csrc/kernels/plan_rail.h explains the scheme."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._backend import Demand
from .._failure import Failure
from .._layout import Layout, round_up
from .._settings import Settings
from .planner import CpuPlanner, CpuTables
from .routes import merge, read_routes, visits

_DEMAND_WORDS = 16  # a letter is int16: a `Demand` as four int64, then every route


class Departures(NamedTuple):
    """This rank's tokens, padded with unrouted ones to [rounds, round_tokens]."""

    routing_shape: torch.Size
    cells: Tensor  # [..., top_k]
    nodes: Tensor  # [..., top_k]: each route's node, or -1
    visits: Tensor  # [..., nodes]


class CpuRailPlanner:
    def __init__(self, settings: Settings, planner: CpuPlanner, failure: Failure) -> None:
        self._settings = settings
        self._planner = planner
        self._failure = failure

    def split(self, routing: Tensor, layout: Layout) -> tuple[Departures, Tensor]:
        settings, banks = self._settings, layout.banks
        assert banks is not None
        routes = read_routes(routing, settings)
        tokens, width = routes.targets.shape
        padded = routes.cells.new_full((2, banks.rounds * banks.round_tokens, layout.top_k), -1)
        if layout.holds(tokens, width):
            padded[:, :tokens, :width] = torch.stack([routes.targets, routes.cells])
        targets, cells = padded
        rank, expert = targets // settings.local_experts, targets % settings.local_experts
        nodes, position = rank // settings.node_size, rank % settings.node_size
        renumbered = (position * settings.nodes + settings.node) * settings.local_experts + expert

        words = round_up(_DEMAND_WORDS + targets.numel(), 4)
        letters = targets.new_zeros((settings.nodes, words), dtype=torch.int16)
        letters[:, :_DEMAND_WORDS] = targets.new_tensor(routes.demand).view(torch.int16)
        for node, letter in enumerate(letters[:, _DEMAND_WORDS:]):
            letter[: targets.numel()] = renumbered.where(nodes == node, -1).view(-1)
        parts = (cells, nodes, visits(nodes, settings.nodes))
        by_round = (part.unflatten(0, (banks.rounds, banks.round_tokens)) for part in parts)
        return Departures(routing.shape, *by_round), letters.view(torch.uint8)

    def join(self, departures: Departures, letters: Tensor, layout: Layout) -> CpuTables:
        rounds, round_tokens, width = departures.cells.shape
        if self._failure.kind:
            letters.fill_(0xFF)
        heads = letters.view(torch.int64)[:, : len(Demand._fields)].tolist()
        targets = letters.view(torch.int16)[:, _DEMAND_WORDS:][:, : departures.cells.numel()]
        targets = targets.long().view(-1, rounds, round_tokens, width).transpose(0, 1)
        comes = (targets >= 0).any(3)
        order = bank_order(self._settings)
        # In each round, the tokens that come go to the front, as they will lie in the bank.
        places = (~comes[:, order]).flatten(1).to(torch.uint8).argsort(dim=1, stable=True)
        relayed = targets[:, order].flatten(1, 2).take_along_dim(places[:, :, None], 1)
        demand = merge([Demand(*head) for head in heads])
        tables = self._planner.post(
            relayed.flatten(0, 1), demand, layout, departures.routing_shape, departures.cells
        )
        tables.departures, tables.received = departures, comes.sum(2)
        return tables

    def sizes(self, tables: CpuTables) -> list[tuple[list[int], list[int]]]:
        sent = tables.departures.visits.sum(1)
        return list(zip(sent.tolist(), tables.received.tolist(), strict=True))


def bank_order(settings: Settings) -> list[int]:
    """The nodes, this rank's own first."""
    return sorted(range(settings.nodes), key=lambda node: node != settings.node)
