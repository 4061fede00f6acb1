"""A plan: who sends what, and to which row."""

from __future__ import annotations

import torch
from torch import Tensor

from ._core.tables import Counts, Request, Tables
from ._protocol.exchange import Exchange


class Plan:
    """Made by `Buffer.plan`. Immutable; any number may be alive, and used in any order.

    Rows are ordered by local expert, then source rank, then token, then column of the routing.
    """

    __slots__ = (
        "__weakref__",
        "_counts",
        "_exchange",
        "_packed",
        "_request",
        "_tables",
        "_unmarked",
    )

    def __init__(
        self,
        exchange: Exchange,
        request: Request,
        counts: Counts,
        tables: Tables | None,
        packed: Tensor | None,
    ) -> None:
        """A static plan has its tables packed too. One made in a compiled graph has only those."""
        self._exchange = exchange
        self._request = request
        self._counts = counts
        self._tables = tables
        self._packed = packed
        self._unmarked = False  # it has had a dispatch that autograd does not know of

    @property
    def tokens_per_expert(self) -> Tensor:
        """Real rows of each local expert; int64, on the device."""
        return self._counts.tokens_per_expert

    @property
    def padded_tokens_per_expert(self) -> Tensor:
        """Rows of each local expert with its padding; int64, on the device."""
        return self._counts.padded_tokens_per_expert

    @property
    def expert_offsets(self) -> Tensor:
        """The end of each expert's rows; int32, on the device, as `torch._grouped_mm` takes it."""
        return self._counts.expert_offsets

    @property
    def num_rows(self) -> int:
        """Rows that `dispatch` returns."""
        return self._unpacked().num_rows if self._packed is None else self._request.rows

    @property
    def split_sizes(self) -> list[int]:
        """`padded_tokens_per_expert` as a list. A static plan waits for the device at each read."""
        if self._packed is None:
            return self._unpacked().split_sizes.copy()
        return self.padded_tokens_per_expert.tolist()

    @property
    def overflowed(self) -> Tensor:
        """Whether this rank dropped a row or a route, on the device. An exact plan never does."""
        if self._counts.overflowed is None:
            return torch.zeros((), dtype=torch.bool, device=self._exchange.settings.device)
        return self._counts.overflowed

    def _unpacked(self) -> Tables:
        if self._tables is None:
            assert self._packed is not None
            self._tables = self._exchange.unpack(self._packed, self._request)
        return self._tables

    def __repr__(self) -> str:
        return f"Plan(tokens={self._request.tokens}, num_rows={self.num_rows})"

    def __reduce__(self) -> str:
        raise TypeError("A Plan cannot be copied or pickled: it belongs to a live buffer.")


def make_plan(exchange: Exchange, routing: Tensor, request: Request) -> Plan:
    if request.is_static:
        tables, counts, packed = exchange.static_plan(routing, request)
        return Plan(exchange, request, counts, tables, packed)
    tables, counts = exchange.exact_plan(routing, request)
    return Plan(exchange, request, counts, tables, None)
