"""The routing and probs of a call to `HybridEPBuffer`, which takes each in two forms."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from . import _checks as checks
from . import _ids


class Routing(NamedTuple):
    """Checked. A map takes precedence over ids, and probs over weights."""

    map: Tensor | None
    ids: Tensor | None
    probs: Tensor | None  # [tokens, experts]
    weights: Tensor | None  # of the ids' shape

    def given(self) -> Tensor:
        routing = self.ids if self.map is None else self.map
        if routing is None:
            raise ValueError("Give routing_map, topk_idx or handle.")
        return routing

    def probs_by_expert(self, experts: int) -> Tensor | None:
        if self.weights is None or self.ids is None:
            return self.probs
        return _ids.spread_routed(self.ids, self.weights, experts)

    def probs_by_column(self, index: Tensor) -> Tensor | None:
        if self.probs is not None:
            return self.probs.gather(1, index)
        if self.weights is None:
            return None
        return checks.tensor("topk_weights", self.weights, tuple(index.shape), None)


def check_routing(
    x: Tensor, experts: int, routing_map: Any, topk_idx: Any, probs: Any, topk_weights: Any
) -> Routing:
    tokens, weights = x.shape[0], None
    if routing_map is not None:
        routing_map = checks.tensor("routing_map", routing_map, (tokens, experts), checks.BOOL, x)
    if topk_idx is not None:
        topk_idx = checks.tensor("topk_idx", topk_idx, (tokens, None), checks.IDS, x)
    if probs is not None:
        probs = checks.tensor("probs", probs, (tokens, experts), checks.FLOATS, x)
    elif topk_weights is not None:
        if topk_idx is None:
            raise ValueError("topk_weights needs topk_idx.")
        weights = checks.tensor("topk_weights", topk_weights, topk_idx.shape, checks.FLOATS, x)
    return Routing(routing_map, topk_idx, probs, weights)
