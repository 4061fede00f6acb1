"""Between `[tokens, k]` expert ids and `[tokens, experts]` matrices, with no wait for the host."""

from collections.abc import Callable

import torch
from torch import Tensor

from .. import RoutingError


def as_index(ids: Tensor, experts: int) -> Tensor:
    """A copy that is safe to index with, whatever the ids."""
    return ids.clamp(0, experts - 1).long()


def spread(index: Tensor, values: Tensor, experts: int) -> Tensor:
    """Each value added to its expert's column."""
    if torch.are_deterministic_algorithms_enabled():
        # Torch's deterministic scatter may copy from the host, which waits and cannot be captured.
        hits = index[:, :, None] == torch.arange(experts, device=index.device)
        return values[:, :, None].where(hits, 0).sum(1, dtype=values.dtype)
    return values.new_zeros((len(index), experts)).scatter_add_(1, index, values)


def spread_routed(ids: Tensor, values: Tensor, experts: int) -> Tensor:
    """Likewise, leaving out those whose id names no expert."""
    index = as_index(ids, experts)
    return spread(index, values.where(index == ids, 0), experts)


def count_routes(ids: Tensor, experts: int) -> Tensor:
    """How often each token names each expert."""
    index = as_index(ids, experts)
    return spread(index, (index == ids).int(), experts)


def lay_out(ids: Tensor, experts: int, ranks: int) -> tuple[Tensor, Tensor]:
    """Which tokens go to which ranks, and how many routes to each expert."""
    routes = count_routes(ids, experts)
    return routes.unflatten(1, (ranks, experts // ranks)).any(2), count(routes)


def count(matrix: Tensor) -> Tensor:
    return matrix.sum(0, dtype=torch.int32)


def any_out_of_range(ids: Tensor, experts: int) -> Tensor:
    """Boolean, `[1]`."""
    return (ids.clamp(-1, experts - 1) != ids).any()[None]


def raise_if_out_of_range(flags: Tensor, experts: int, name: Callable[[list[int]], str]) -> None:
    """`flags` has every rank's `any_out_of_range`, so all raise together."""
    if ranks := [rank for rank, flag in enumerate(flags.tolist()) if flag]:
        raise RoutingError(
            f"topk_idx on {name(ranks)} has an id out of range: ids must be from 0 to "
            f"{experts - 1}, or -1 for no expert."
        )
