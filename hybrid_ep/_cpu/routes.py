"""A routing in either form, as a table of routes."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._core.config import Settings
from .._core.tables import Demand


class Routes(NamedTuple):
    targets: Tensor  # [tokens, width]: each route's expert, or -1
    cells: Tensor  # [tokens, width]: its element of the routing, or -1
    demand: Demand  # this rank's


def read_routes(routing: Tensor, settings: Settings, top_k: int) -> Routes:
    """Of a boolean map, no more than `top_k` for a token."""
    tokens, columns = routing.shape
    cells = torch.arange(routing.numel(), device="cpu").view(tokens, columns)
    if routing.dtype is torch.bool:
        width = int(routing.sum(1).max()) if tokens else 0
        chosen = (~routing).to(torch.uint8).argsort(dim=1, stable=True)[:, : min(width, top_k)]
        targets, cells = chosen.where(routing.gather(1, chosen), -1), cells.gather(1, chosen)
    else:
        width, targets = columns, routing.long()
    wrong = (targets < -1) | (targets >= settings.num_experts)
    bad = (settings.rank, int(targets[wrong][0])) if wrong.any() else (-1, 0)
    targets = targets.masked_fill(wrong, -1)
    return Routes(targets, cells.where(targets >= 0, -1), Demand(tokens, width, *bad))


def merge(demands: list[Demand]) -> Demand:
    bad = min(((d.bad_rank, d.bad_id) for d in demands if d.bad_rank >= 0), default=(-1, 0))
    return Demand(max(d.tokens for d in demands), max(d.top_k for d in demands), *bad)


def visits(places: Tensor, count: int) -> Tensor:
    """[tokens, count]: whether the token has a route to that rank or node. -1 is nowhere."""
    result = places.new_zeros((len(places), 1 + count), dtype=torch.bool)
    return result.scatter_(1, 1 + places, True)[:, 1:]
