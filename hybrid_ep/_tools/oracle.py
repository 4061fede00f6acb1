"""One rank's right results, worked out from the whole group's routing with no communication."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from .._core.layout import round_up


class Oracle:
    """`ids` is `[ranks, tokens, top_k]` with -1 for none, and a route's number is its place there.

    `options` are the keywords that each rank gives to `Buffer.plan`.
    """

    def __init__(
        self,
        ids: Tensor,
        num_experts: int,
        options: Sequence[Mapping[str, int]],
        rank: int,
        device: torch.device,
    ) -> None:
        by_expert, routes = ids.flatten().sort(stable=True)
        experts = torch.arange(num_experts + 1, device=ids.device)
        starts, share = torch.searchsorted(by_expert, experts).tolist(), num_experts // len(ids)
        rows = [
            _lay_out(routes, starts[theirs * share : (theirs + 1) * share + 1], options[theirs])
            for theirs in range(len(ids))
        ]
        arrived = torch.cat(rows)
        kept = ids.new_zeros(ids.numel(), dtype=torch.bool)
        kept[arrived[arrived >= 0]] = True
        self.kept = kept.view(ids.shape)[rank].to(device)  # which of this rank's routes get a row
        self._row_routes = rows[rank].to(device)

    def dispatched(self, of_routes: Callable[[Tensor], Tensor]) -> Tensor:
        """This rank's rows or their probs, given those of a vector of routes. Padding is zero."""
        values, real = of_routes(self._row_routes.clamp(min=0)), self._row_routes >= 0
        return values.where(real if values.dim() == 1 else real[:, None], 0)

    def combined(self, x: Tensor, probs: Tensor | None = None) -> Tensor:
        """What combining the rows of `x` gives, with `probs` of `[tokens, top_k]` for weights."""
        kept = self.kept[: len(x)]
        return x * (kept if probs is None else kept * probs).sum(1, keepdim=True).to(x.dtype)


def _lay_out(routes: Tensor, starts: list[int], options: Mapping[str, int]) -> Tensor:
    """The route of each of a rank's rows, or -1."""

    def fitted(rows: Tensor, length: int) -> Tensor:
        return torch.nn.functional.pad(rows[:length], (0, max(0, length - len(rows))), value=-1)

    blocks = []
    for start, end in pairwise(starts):
        padded = round_up(end - start, options["pad_multiple"])
        blocks.append(fitted(routes[start:end], options.get("expert_capacity", padded)))
    rows = torch.cat(blocks)
    return fitted(rows, options.get("capacity", len(rows)))
