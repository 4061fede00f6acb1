"""Checking a contender's results before it is timed."""

from __future__ import annotations

import torch
from torch import Tensor

from .workload import Workload


class Expected:
    """One rank's right results, from every rank's inputs and with no communication."""

    def __init__(self, workload: Workload, rank: int, ranks: int, device: torch.device) -> None:
        self._workload = workload
        local_experts = workload.experts // ranks
        mine = slice(rank * local_experts, (rank + 1) * local_experts)
        experts, rows, probs = [], [], []
        for source in range(ranks):
            inputs = workload.inputs(source, device)
            token, expert = inputs.routing[:, mine].nonzero(as_tuple=True)
            experts.append(expert)
            rows.append(inputs.x[token])
            probs.append(inputs.probs[:, mine][token, expert])
        self._experts, order = torch.cat(experts).sort(stable=True)
        self._rows, self._probs = torch.cat(rows)[order], torch.cat(probs)[order]
        self._x = workload.inputs(rank, device).x
        counts = self._experts.bincount(minlength=local_experts)
        self._padding = -counts % workload.pad_multiple

    def problem(self, rows: Tensor, probs: Tensor | None, y: Tensor, padded: bool) -> str | None:
        """What is wrong with a dispatch's results, and the combine of those same rows."""
        padding = self._padding if padded else torch.zeros_like(self._padding)
        real = torch.arange(len(self._rows), device=rows.device)
        real += (padding.cumsum(0) - padding)[self._experts]
        for name, found, right in (("rows", rows, self._rows), ("probs", probs, self._probs)):
            full = right.new_zeros(len(right) + int(padding.sum()), *right.shape[1:])
            full[real] = right
            if found is None or not torch.equal(found, full):
                return f"its dispatched {name} are wrong"
        # A peer may round after each of a token's terms.
        top_k = self._workload.top_k
        tolerance = top_k * torch.finfo(y.dtype).eps / 2
        if not torch.allclose(y.float(), self._x.float() * top_k, rtol=tolerance, atol=1e-6):
            return "its combined tokens are wrong"
        return None
