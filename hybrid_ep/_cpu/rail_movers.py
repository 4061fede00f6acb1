"""Each phase of a round between nodes."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from .._core.config import Settings
from .._core.layout import BANKS_OFFSET, tail_offset
from .._core.payload import Cargo
from .._core.rounds import Round
from .._core.status import Failure
from .._transport.windows import Windows
from . import rows as move
from .counters import Metered, mover
from .memory import view
from .payload import load, poison_cargo_if_failed, unload, zero_idle_rows
from .rail_planner import bank_order
from .rows import INTEGERS, bits, poison_if_failed
from .tables import Arrivals, CpuTables


class CpuRailMovers(Metered):
    def __init__(self, settings: Settings, windows: Windows, failure: Failure) -> None:
        super().__init__(settings, windows)
        self._settings = settings
        self._position = settings.position
        self._windows = windows
        self._failure = failure

    @mover
    def stage(self, tables: CpuTables, this: Round, pitch: int, cargo: Cargo) -> None:
        if self._failure.kind:
            return
        for _, tokens, bank in self._departures(tables, this, pitch):
            load(cargo, this.first_token + tokens, bank)
            if (probs := cargo.probs) is not None:
                cells = tables.departures.cells[this.number, tokens]
                _tails(bank, tables, cargo.token_bytes, probs).copy_(
                    bits(probs)[cells.clamp(min=0)]
                )

    @mover
    def pull(self, tables: CpuTables, this: Round, pitch: int, cargo: Cargo) -> None:
        if poison_cargo_if_failed(cargo, self._failure):
            return
        if this.number == 0:
            zero_idle_rows(cargo, tables)
            self._delivered(tables, cargo)
        for _, routes, bank in self._relays(tables, this, pitch):
            unload(cargo, bank, arrivals := routes.kept())
            if (row_probs := cargo.row_probs) is not None:
                tails = _tails(bank, tables, cargo.token_bytes, row_probs)
                bits(row_probs)[arrivals.rows] = tails[arrivals.tokens, arrivals.columns]

    @mover
    def push(
        self,
        tables: CpuTables,
        this: Round,
        pitch: int,
        rows: Tensor,
        weights: Tensor | None,
        row_probs: Tensor | None,
    ) -> None:
        if self._failure.kind:
            return
        for relay, arrivals, bank in self._relays(tables, this, pitch):
            if relay != self._position:
                move.push(rows, weights, arrivals, _rows(self._slots(relay, tables, pitch), rows))
            if row_probs is not None:
                tails = _tails(bank, tables, rows.shape[1] * rows.itemsize, row_probs)
                tails[arrivals.tokens, arrivals.columns] = move.returned_probs(row_probs, arrivals)

    @mover
    def sum_slots(
        self, tables: CpuTables, this: Round, pitch: int, rows: Tensor, weights: Tensor | None
    ) -> None:
        if self._failure.kind:
            return
        banks, position = tables.banks, self._position
        bank = self._bytes(position, banks.relayed_row(this.number), this.relayed, pitch)
        move.sum_slots(
            rows,
            weights,
            _in_round(tables, this, tables.arrivals[position]),
            _rows(self._slots(position, tables, pitch), rows),
            tables.slots_used[this.number * banks.span :][: this.relayed],
            tables.layout.slots_per_token,
            _rows(bank, rows),
        )

    @mover
    def sum_nodes(
        self, tables: CpuTables, this: Round, pitch: int, y: Tensor, probs: Tensor | None
    ) -> None:
        if poison_if_failed(self._failure, y, probs):
            return
        self._counters.calls += this.last
        mine, sums = (
            slice(this.first_token, this.first_token + this.tokens),
            move.new_sums(this.tokens, y),
        )
        if probs is not None:
            probs[mine].view(INTEGERS[probs.itemsize]).zero_()
        for node, tokens, bank in self._departures(tables, this, pitch):
            move.add_rows(
                sums, tokens, _rows(bank, y), torch.arange(len(tokens), device="cpu"), None
            )
            if probs is not None:
                there = tables.departures.nodes[this.number, tokens] == node
                cells = tables.departures.cells[this.number, tokens]
                bits(probs)[cells[there]] = _tails(bank, tables, y.shape[1] * y.itemsize, probs)[
                    there
                ]
        y[mine] = sums

    def _departures(
        self, tables: CpuTables, this: Round, pitch: int
    ) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each node, the round's tokens that go there, and their part of this rank's banks."""
        packed = tables.banks.packed_row(this.number)
        for node in bank_order(self._settings):
            (tokens,) = tables.departures.visits[this.number, :, node].nonzero(as_tuple=True)
            own = node == self._settings.node
            first = tables.banks.relayed_row(this.number) if own else packed
            packed += this.sent[node]
            yield node, tokens, self._bytes(self._position, first, len(tokens), pitch)

    def _relays(
        self, tables: CpuTables, this: Round, pitch: int
    ) -> Iterator[tuple[int, Arrivals, Tensor]]:
        """Each rank of the node, its routes to this rank in this round, and its relayed bank."""
        banks = tables.banks
        for relay, arrivals in enumerate(tables.arrivals):
            bank = self._bytes(relay, banks.relayed_row(this.number), banks.span, pitch)
            yield relay, _in_round(tables, this, arrivals), bank

    def _slots(self, position: int, tables: CpuTables, pitch: int) -> Tensor:
        count = tables.banks.span * tables.layout.slots_per_token
        return self._bytes(position, tables.banks.slots_row, count, pitch)

    def _bytes(self, position: int, first_row: int, count: int, pitch: int) -> Tensor:
        address = self._windows.address(position, BANKS_OFFSET + first_row * pitch)
        return view(address, torch.uint8, count, pitch)


def _in_round(tables: CpuTables, this: Round, arrivals: Arrivals) -> Arrivals:
    first = this.number * tables.banks.span
    return arrivals.between(first, first + tables.banks.span, tables.layout.slots_per_token)


def _rows(bank: Tensor, like: Tensor) -> Tensor:
    return bank.view(like.dtype)[:, : like.shape[1]]


def _tails(bank: Tensor, tables: CpuTables, token_bytes: int, probs: Tensor) -> Tensor:
    first = tail_offset(token_bytes) // probs.itemsize
    return bank.view(INTEGERS[probs.itemsize])[:, first : first + tables.layout.top_k]
