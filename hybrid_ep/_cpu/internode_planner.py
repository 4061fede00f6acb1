"""Planning between nodes with torch operations. csrc/kernels/plan_internode.h has the scheme."""

import torch
from torch import Tensor

from .._core.config import Config
from .._core.layout import round_up
from .._core.tables import RequiredSize, Tables
from .routes import destinations, merge, read_routes
from .tables import Departures

_HEAD_WORDS = 16  # routing metadata is int16: a `RequiredSize` as four int64, then every route


def split(config: Config, tables: Tables, routing: Tensor) -> Tensor:
    """Returns the routing metadata for each node."""
    sizes, rounds = tables.layout.sizes, tables.layout.sizes.rounds
    routes = read_routes(routing, config, sizes.top_k)
    tables.indices.own_required = routes.required
    tokens, top_k = routes.targets.shape
    padded = routes.targets.new_full((2, rounds.most * rounds.tokens, sizes.top_k), -1)
    if sizes.holds(tokens, top_k):
        padded[:, :tokens, :top_k] = torch.stack([routes.targets, routes.routing_indices])
    targets, routing_indices = padded
    rank, expert = targets // config.local_experts, targets % config.local_experts
    nodes, local_rank = rank // config.local_ranks, rank % config.local_ranks
    renumbered = (local_rank * config.nodes + config.node) * config.local_experts + expert

    words = round_up(_HEAD_WORDS + targets.numel(), 4)
    metadata: Tensor = targets.new_zeros((config.nodes, words), dtype=torch.int16)
    metadata[:, :_HEAD_WORDS] = targets.new_tensor(routes.required).view(torch.int16)
    for node, theirs in enumerate(metadata[:, _HEAD_WORDS:]):
        theirs[: targets.numel()] = renumbered.where(nodes == node, -1).view(-1)
    parts = (routing_indices, nodes, destinations(nodes, config.nodes))
    by_round = (part.unflatten(0, (rounds.most, rounds.tokens)) for part in parts)
    tables.indices.departures = Departures(*by_round)
    return metadata.view(torch.uint8)


def join(config: Config, tables: Tables, received: Tensor) -> tuple[Tensor, RequiredSize]:
    """The rail's routes as one routing, and what they need."""
    shape = tables.indices.departures.routing_indices.shape
    heads = received.view(torch.int64)[:, : len(RequiredSize._fields)].tolist()
    targets = received.view(torch.int16)[:, _HEAD_WORDS:][:, : shape.numel()]
    targets = targets.long().view(-1, *shape).transpose(0, 1)
    comes, order = (targets >= 0).any(3), buffer_order(config)
    tables.indices.received = comes.sum(2)
    # In each round, the tokens that come go to the front, as they will lie in the receive buffer.
    # A static plan's go to the front of their node's part.
    gone, targets = (~comes[:, order]).to(torch.uint8), targets[:, order]
    if tables.request.static_rows < 0:
        gone, targets = gone.flatten(1)[:, None], targets.flatten(1, 2)[:, None]
    forwarded = targets.take_along_dim(gone.argsort(dim=2, stable=True)[..., None], 2)
    return forwarded.flatten(0, 2), merge([RequiredSize(*head) for head in heads])


def buffer_order(config: Config) -> list[int]:
    """The nodes, this rank's own first."""
    return sorted(range(config.nodes), key=lambda node: node != config.node)
