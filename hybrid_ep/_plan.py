"""A plan: who sends what, and to which row."""

from __future__ import annotations

import torch
from torch import Tensor

from ._backend import Tables
from ._exchange import Exchange


class Plan:
    """Made by `Buffer.plan`. Immutable; any number may be alive, and used in any order.

    Rows are ordered by local expert, then source rank, then token, then column of the routing.
    """

    __slots__ = ("__weakref__", "_exchange", "_tables")

    def __init__(self, exchange: Exchange, tables: Tables) -> None:
        self._exchange = exchange
        self._tables = tables

    @property
    def tokens_per_expert(self) -> Tensor:
        """Real rows of each local expert; int64, on the device."""
        return self._tables.tokens_per_expert

    @property
    def padded_tokens_per_expert(self) -> Tensor:
        """Rows of each local expert with its padding; int64, on the device."""
        return self._tables.padded_tokens_per_expert

    @property
    def expert_offsets(self) -> Tensor:
        """The end of each expert's rows; int32, on the device, as `torch._grouped_mm` takes it."""
        return self._tables.expert_offsets

    @property
    def num_rows(self) -> int:
        """Rows that `dispatch` returns."""
        return self._tables.num_rows

    @property
    def split_sizes(self) -> list[int]:
        """`padded_tokens_per_expert` as a list, with no wait for the device."""
        return self._tables.split_sizes.copy()

    @property
    def overflowed(self) -> Tensor:
        """Whether this rank dropped a row, on the device. An exact plan never does."""
        return torch.zeros((), dtype=torch.bool, device=self._exchange.settings.device)

    def __repr__(self) -> str:
        return f"Plan(tokens={self._tables.routing_shape[0]}, num_rows={self.num_rows})"

    def __reduce__(self) -> str:
        raise TypeError("A Plan cannot be copied or pickled: it belongs to a live buffer.")
