"""A plan: who sends what, and to which row."""

import torch
from torch import Tensor

from ._arguments import check_not_a_map
from ._core.tables import Counts, Request, Tables
from ._protocol.exchange import Exchange


class Plan:
    """Made by `Buffer.plan`. Immutable; any number may be alive, and used in any order.

    Rows are ordered by local expert, then source rank, then token, then column of the routing. In
    a balanced plan, the spare slots count as further local experts.
    """

    __slots__ = (
        "__weakref__",
        "_buffer",
        "_counts",
        "_exchange",
        "_num_rows",
        "_packed",
        "_request",
        "_tables",
        "_unmarked",
    )

    def __init__(
        self,
        buffer: object,
        exchange: Exchange,
        request: Request,
        counts: Counts,
        tables: Tables | None,
        packed: Tensor | None,
    ) -> None:
        """A static plan has its tables packed too. One made in a compiled graph has only those."""
        self._buffer = buffer  # so that it stays among `buffers()`
        self._exchange = exchange
        self._request = request
        self._counts = counts
        self._tables = tables
        self._packed = packed
        self._num_rows = request.static_rows if tables is None else tables.num_rows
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
    def expert_ids(self) -> Tensor:
        """Each local expert's id in the group, or -1 for an unused slot; int64, on the device."""
        if self._counts.expert_ids is not None:
            return self._counts.expert_ids
        config = self._exchange.config
        first = config.rank * config.local_experts
        return torch.arange(first, first + config.local_experts, device=config.device)

    @property
    def num_rows(self) -> int:
        """Rows that `dispatch` returns."""
        return self._num_rows

    @property
    def split_sizes(self) -> list[int]:
        """`padded_tokens_per_expert` as a list. A static plan waits for the device at each read."""
        if self._packed is None:
            assert self._tables is not None
            return self._tables.split_sizes.copy()
        return self.padded_tokens_per_expert.tolist()

    @property
    def overflowed(self) -> Tensor:
        """Whether this rank dropped a row or a route, on the device. An exact plan never does."""
        if self._counts.overflowed is None:
            return torch.zeros((), dtype=torch.bool, device=self._exchange.config.device)
        return self._counts.overflowed

    def _unpack(self) -> Tables:
        """For the first eager use of a plan that a compiled graph has made."""
        assert self._packed is not None
        self._tables = self._exchange.unpack(self._packed, self._request)
        return self._tables

    def __repr__(self) -> str:
        return f"Plan(tokens={self._request.tokens}, num_rows={self.num_rows})"

    def __reduce__(self) -> str:
        raise TypeError("A Plan cannot be copied or pickled: it belongs to a live buffer.")


def make_plan(buffer: object, exchange: Exchange, routing: Tensor, request: Request) -> Plan:
    if request.static_rows < 0:
        check_not_a_map(routing, exchange.config, exchange.static_layouts[-1].sizes.top_k)
    tables = exchange.plan(routing, request)
    packed = exchange.backend.pack(tables) if request.static_rows >= 0 else None
    return Plan(buffer, exchange, request, tables.counts, tables, packed)


def check_plan(plan: object) -> None:
    if not isinstance(plan, Plan):
        raise TypeError(f"plan must come from Buffer.plan(), but is a {type(plan).__name__}.")
