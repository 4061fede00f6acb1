"""Planning between nodes with torch operations. csrc/kernels/plan_rail.h explains the scheme."""

from __future__ import annotations

import torch
from torch import Tensor

from .._core.config import Settings
from .._core.layout import round_up
from .._core.status import Failure
from .._core.tables import Demand
from .planner import CpuPlanner
from .routes import merge, read_routes, visits
from .tables import CpuTables, Departures

_DEMAND_WORDS = 16  # a letter is int16: a `Demand` as four int64, then every route


class CpuRailPlanner:
    def __init__(self, settings: Settings, planner: CpuPlanner, failure: Failure) -> None:
        self._settings = settings
        self._planner = planner
        self._failure = failure

    def split(self, tables: CpuTables, routing: Tensor) -> Tensor:
        settings, layout, banks = self._settings, tables.layout, tables.banks
        routes = read_routes(routing, settings, layout.top_k)
        tables.own_demand = routes.demand
        tokens, width = routes.targets.shape
        padded = routes.cells.new_full((2, banks.rounds * banks.round_tokens, layout.top_k), -1)
        if layout.holds(tokens, width):
            padded[:, :tokens, :width] = torch.stack([routes.targets, routes.cells])
        targets, cells = padded
        rank, expert = targets // settings.local_experts, targets % settings.local_experts
        nodes, position = rank // settings.node_size, rank % settings.node_size
        renumbered = (position * settings.nodes + settings.node) * settings.local_experts + expert

        words = round_up(_DEMAND_WORDS + targets.numel(), 4)
        letters: Tensor = targets.new_zeros((settings.nodes, words), dtype=torch.int16)
        letters[:, :_DEMAND_WORDS] = targets.new_tensor(routes.demand).view(torch.int16)
        for node, letter in enumerate(letters[:, _DEMAND_WORDS:]):
            letter[: targets.numel()] = renumbered.where(nodes == node, -1).view(-1)
        parts = (cells, nodes, visits(nodes, settings.nodes))
        by_round = (part.unflatten(0, (banks.rounds, banks.round_tokens)) for part in parts)
        tables.departures = Departures(*by_round)
        return letters.view(torch.uint8)

    def join(self, tables: CpuTables, sent: Tensor, arrived: Tensor) -> None:
        departures = tables.departures
        rounds, round_tokens, width = departures.cells.shape
        if self._failure.kind:
            arrived.fill_(0xFF)
        heads = arrived.view(torch.int64)[:, : len(Demand._fields)].tolist()
        targets = arrived.view(torch.int16)[:, _DEMAND_WORDS:][:, : departures.cells.numel()]
        targets = targets.long().view(-1, rounds, round_tokens, width).transpose(0, 1)
        comes = (targets >= 0).any(3)
        order = bank_order(self._settings)
        # In each round, the tokens that come go to the front, as they will lie in the bank.
        # A static plan's go to the front of their node's part.
        gone, targets = (~comes[:, order]).to(torch.uint8), targets[:, order]
        if not tables.request.is_static:
            gone, targets = gone.flatten(1)[:, None], targets.flatten(1, 2)[:, None]
        relayed = targets.take_along_dim(gone.argsort(dim=2, stable=True)[..., None], 2)
        self._planner.post(tables, relayed.flatten(0, 2), merge([Demand(*head) for head in heads]))
        tables.received = comes.sum(2)

    def sizes(self, tables: CpuTables) -> list[tuple[list[int], list[int]]]:
        sent = tables.departures.visits.sum(1)
        return list(zip(sent.tolist(), tables.received.tolist(), strict=True))


def bank_order(settings: Settings) -> list[int]:
    """The nodes, this rank's own first."""
    return sorted(range(settings.nodes), key=lambda node: node != settings.node)
