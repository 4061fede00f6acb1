"""A routing in either form, as a table of routes."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core.config import Config
from .._core.tables import RequiredSize


class Routes(NamedTuple):
    targets: Tensor  # [tokens, top_k]: each route's expert, or -1
    routing_indices: Tensor  # [tokens, top_k]: its element of the routing, or -1
    required: RequiredSize  # this rank's


def read_routes(routing: Tensor, config: Config, top_k: int) -> Routes:
    """Of a boolean map, no more than `top_k` for a token."""
    tokens, columns = routing.shape
    indices = torch.arange(routing.numel(), device="cpu").view(tokens, columns)
    if routing.dtype is torch.bool:
        widest = int(routing.sum(1).max()) if tokens else 0
        chosen = (~routing).to(torch.uint8).argsort(dim=1, stable=True)[:, : min(widest, top_k)]
        targets, indices = chosen.where(routing.gather(1, chosen), -1), indices.gather(1, chosen)
    else:
        widest, targets = columns, routing.long()
    wrong = (targets < -1) | (targets >= config.num_experts)
    bad = (config.rank, int(targets[wrong][0])) if wrong.any() else (-1, 0)
    targets = targets.masked_fill(wrong, -1)
    return Routes(targets, indices.where(targets >= 0, -1), RequiredSize(tokens, widest, *bad))


def merge(sizes: list[RequiredSize]) -> RequiredSize:
    bad = min(((d.bad_rank, d.bad_id) for d in sizes if d.bad_rank >= 0), default=(-1, 0))
    return RequiredSize(max(d.tokens for d in sizes), max(d.top_k for d in sizes), *bad)


def destinations(places: Tensor, count: int) -> Tensor:
    """[tokens, count]: whether the token has a route to that rank or node. -1 is nowhere."""
    result = places.new_zeros((len(places), 1 + count), dtype=torch.bool)
    return result.scatter_(1, 1 + places, True)[:, 1:]
