"""The protocol among several nodes: along the rail to a *relay* in each node, then within it.

Each round is one operation of the node's barrier, and the next round's transfer runs beside it.
Every operation starts and ends with *notes* along the rail. The first compare the operations,
since a transfer whose two ends differ in size never finishes. The last vouch for the data, since
the host of a rank whose device has failed goes on sending.

tests/model/protocol.pml has these steps, and spin checks them. Change the two together.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._core.config import Settings
from .._core.errors import HybridEPError
from .._core.layout import BANKS_OFFSET, bank_pitch
from .._core.payload import Cargo
from .._core.rounds import Round, list_full_rounds, list_rounds
from .._core.tables import Demand, Tables
from .._transport.rail import Rail
from .backend import Backend


class TwoHops:
    def __init__(self, settings: Settings, backend: Backend[Any], rail: Rail) -> None:
        self._settings = settings
        self._backend = backend
        self._rail = rail
        self._window = self._view_window()

    def publish(self, signature: int, tables: Tables, routing: Tensor) -> None:
        barrier, planner, rail = self._backend.barrier, self._backend.rail_planner, self._rail
        notes = self._send_notes(signature, None)
        barrier.wait_done(signature)
        self._read_notes(notes, signature, None)
        # Planning lies on top of the slots, where a peer that is in a combine would be pushing.
        barrier.ready(signature, None)
        barrier.done()
        letters = planner.split(tables, routing)
        arrived = torch.empty_like(letters)
        rail.finish(rail.start(letters, arrived, [], []))
        self._vouch(signature, None)
        barrier.wait_done(signature)
        planner.join(tables, letters, arrived)
        barrier.ready(signature, None)

    def schedule(self, tables: Tables, demand: Demand | None) -> None:
        """Gives a complete plan its rounds. A static one has no demand."""
        node, nodes, tokens = self._settings.node, self._settings.nodes, tables.request.tokens
        if demand is None:
            tables.rounds = list_full_rounds(tables.banks, node, nodes, tokens)
        else:
            sizes = self._backend.rail_planner.sizes(tables)
            tables.rounds = list_rounds(tables.banks, node, tokens, demand.tokens, sizes)

    def done(self) -> None:
        self._backend.barrier.done()
        self._backend.barrier.rest(0)

    def dispatch(self, signature: int, tables: Tables, cargo: Cargo) -> None:
        barrier, movers, rail = self._backend.barrier, self._backend.rail_movers, self._rail
        rounds, pitch = tables.rounds, _pitch(tables, cargo.token_bytes, cargo.probs)
        notes = self._send_notes(signature, tables)
        barrier.wait_done(signature)
        movers.stage(tables, rounds[0], pitch, cargo)
        self._read_notes(notes, signature, tables)
        coming = self._start(tables, rounds[0], pitch, outward=True)
        for this in rounds:
            transfer = coming
            if this.number > 0:
                barrier.wait_done(signature)
            if not this.last:
                movers.stage(tables, rounds[this.number + 1], pitch, cargo)
                coming = self._start(tables, rounds[this.number + 1], pitch, outward=True)
            rail.finish(transfer)
            if this.last:
                self._vouch(signature, tables)
            barrier.ready(signature, tables)
            movers.pull(tables, this, pitch, cargo)
            barrier.done()
        barrier.rest(pitch * sum(sum(this.sent) for this in rounds))

    def combine(
        self,
        signature: int,
        tables: Tables,
        rows: Tensor,
        weights: Tensor | None,
        row_probs: Tensor | None,
        y: Tensor,
        probs: Tensor | None,
    ) -> None:
        barrier, movers, rail = self._backend.barrier, self._backend.rail_movers, self._rail
        rounds, pitch = tables.rounds, _pitch(tables, rows.shape[1] * rows.itemsize, row_probs)
        notes, transfer = self._send_notes(signature, tables), None
        for this in rounds:
            barrier.wait_done(signature)
            movers.push(tables, this, pitch, rows, weights, row_probs)
            if this.number == 0:
                self._read_notes(notes, signature, tables)
            barrier.ready(signature, tables)
            movers.sum_slots(tables, this, pitch, rows, weights)
            earlier, transfer = transfer, self._start(tables, this, pitch, outward=False)
            if this.number > 0:
                rail.finish(earlier)
                movers.sum_nodes(tables, rounds[this.number - 1], pitch, y, probs)
            if this.last:
                rail.finish(transfer)
                self._vouch(signature, tables)
                movers.sum_nodes(tables, this, pitch, y, probs)
            barrier.done()
        barrier.rest(pitch * sum(sum(this.received) for this in rounds))

    def leave(self, signature: int) -> None:
        self._rail.leave()
        self._rail.finish_all()
        self._backend.barrier.leave(signature)

    def error(self) -> HybridEPError:
        return self._rail.error()

    def _start(self, tables: Tables, this: Round, pitch: int, *, outward: bool) -> Any:
        """Outward is from the packed bank to the rail's relayed banks."""
        if len(self._window) < tables.layout.nbytes:
            self._window = self._view_window()
        sent = [count * pitch for count in this.sent]
        received = [count * pitch for count in this.received]
        at = BANKS_OFFSET + tables.banks.packed_row(this.number) * pitch
        packed = self._window[at : at + sum(sent)]
        at = BANKS_OFFSET + (tables.banks.relayed_row(this.number) + this.own) * pitch
        relayed = self._window[at : at + sum(received)]
        if outward:
            return self._rail.start(packed, relayed, sent, received)
        return self._rail.start(relayed, packed, received, sent)

    def _view_window(self) -> Tensor:
        windows = self._backend.windows
        return self._backend.view(windows.address(self._settings.position), windows.nbytes)

    def _vouch(self, signature: int, tables: Tables | None) -> None:
        """Only once the transfers have finished: an aborted one can look finished at both ends."""
        self._read_notes(self._send_notes(signature, tables), signature, tables)

    def _send_notes(self, signature: int, tables: Tables | None) -> Any:
        self._backend.barrier.write_notes(signature, tables, self._rail.notes_out)
        return self._rail.start(self._rail.notes_out, self._rail.notes_in, [], [])

    def _read_notes(self, transfer: Any, signature: int, tables: Tables | None) -> None:
        self._rail.finish(transfer)
        self._backend.barrier.compare_notes(signature, tables, self._rail.notes_in)


def _pitch(tables: Tables, token_bytes: int, probs: Tensor | None) -> int:
    tail_bytes = 0 if probs is None else tables.layout.top_k * probs.itemsize
    return bank_pitch(token_bytes, tail_bytes)
