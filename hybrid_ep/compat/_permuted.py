"""Hybrid-EP's permuted layout, which is ours: only the probs may need another form."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from .._arguments import check_matrix, check_weights
from .._core.signature import Operation
from .._functions import combine
from .._plan import Plan
from . import _ids


@dataclass(slots=True)
class Permuted:
    plan: Plan
    tokens: int
    experts: int
    pad_multiple: int
    index: Tensor | None  # of a plan made from ids
    counts: Tensor

    def combine(self, rows: Tensor, row_probs: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The probs return to their tokens as `[tokens, experts]`, and weigh nothing."""
        if row_probs is None:
            return combine(rows, self.plan), None
        exchange, tables = self.plan._exchange, self.plan._unpacked()
        check_matrix("hidden", rows, tables.num_rows, "rows", exchange.settings)
        check_weights(row_probs, tables.num_rows, exchange.settings)
        # This is dispatch's backward pass, which publicly only autograd can ask for.
        y, probs = exchange.combine(Operation.DISPATCH_BACKWARD, tables, rows, None, row_probs)
        if self.index is None or probs is None:
            return y, probs
        return y, _ids.spread(self.index, probs, self.experts)
