"""The protocol between nodes: along the rail to a *forwarder* in each node, then within the node.

Each round is one operation of the node's barrier, and the next round's transfer runs beside it.
Every operation starts and ends with a *handshake* along the rail. The first compares the
operations, since a transfer whose two ends differ in size never finishes. The last acknowledges the
data, since the host of a rank whose device has failed goes on sending.

tests/nodes/model/protocol.pml has these steps, and spin checks them. Change the two together.
"""

from typing import Any

import torch
from torch import Tensor

from .._core.config import Config
from .._core.errors import HybridEPError
from .._core.layout import Round, ceil_div, list_rounds, wire_pitch
from .._core.payload import Payload, Reduction, row_bytes
from .._core.tables import RequiredSize, Tables
from .._transport.rail import Rail
from .backend import Backend, Barrier, Movers


class Internode:
    def __init__(self, config: Config, backend: Backend, rail: Rail) -> None:
        self._config = config
        self._backend = backend
        self._barrier: Barrier = backend.barrier
        self._movers: Movers = backend.movers
        self._rail = rail
        self._window = self._view_window()

    def plan(self, signature: int, tables: Tables, routing: Tensor) -> RequiredSize | None:
        backend, barrier, rail = self._backend, self._barrier, self._rail
        with backend.steps():
            handshake = self._send_handshake(signature, None)
            barrier.wait_done(signature)
            self._check_handshake(handshake, signature, None)
            # Planning lies on top of the slots, where a peer that is in a combine would push.
            barrier.ready(signature, None)
            barrier.done()
            sent = backend.split_routes(tables, routing)
            received = torch.empty_like(sent)
            rail.finish(rail.start(sent, received, [], []))
            self._acknowledge(signature, None)
            barrier.wait_done(signature)
            backend.join_routes(tables, sent, received)
            barrier.ready(signature, None)
            required = backend.complete_plan(tables)
            if required is None:
                self.schedule_static(tables)
            elif backend.status.failure:
                return required
            else:
                self.schedule_exact(tables, required)
            barrier.done()
            barrier.end_operation(0)
        return required

    def schedule_exact(self, tables: Tables, required: RequiredSize) -> None:
        """Every rank runs as many rounds as the one with the most tokens needs."""
        rounds = tables.layout.sizes.rounds
        needed = max(1, ceil_div(required.tokens, rounds.tokens))
        counts = self._backend.round_counts(tables)[:needed]
        tables.rounds = list_rounds(rounds, self._config.node, tables.request.tokens, counts)

    def schedule_static(self, tables: Tables) -> None:
        """The host knows no counts, so every round is as large as it could be."""
        rounds = tables.layout.sizes.rounds
        full = [rounds.tokens] * self._config.nodes
        counts = [(full.copy(), full.copy()) for _ in range(rounds.most)]
        tables.rounds = list_rounds(rounds, self._config.node, tables.request.tokens, counts)

    def dispatch(self, signature: int, tables: Tables, payload: Payload) -> None:
        barrier, movers, rail = self._barrier, self._movers, self._rail
        rounds = _rounds_for(tables, payload.token_bytes, payload.probs)
        with self._backend.steps(tables):
            handshake = self._send_handshake(signature, tables)
            barrier.wait_done(signature)
            movers.stage(tables, payload, rounds[0])
            self._check_handshake(handshake, signature, tables)
            coming = self._start(tables, rounds[0], outward=True)
            for this in rounds:
                transfer = coming
                if this.number > 0:
                    barrier.wait_done(signature)
                if not this.last:
                    movers.stage(tables, payload, rounds[this.number + 1])
                    coming = self._start(tables, rounds[this.number + 1], outward=True)
                rail.finish(transfer)
                if this.last:
                    self._acknowledge(signature, tables)
                barrier.ready(signature, tables)
                movers.pull(tables, payload, this)
                barrier.done()
            barrier.end_operation(sum(this.pitch * sum(this.sent) for this in rounds))

    def combine(self, signature: int, tables: Tables, reduction: Reduction) -> None:
        barrier, movers, rail = self._barrier, self._movers, self._rail
        rounds = _rounds_for(tables, row_bytes(reduction.y), reduction.probs)
        with self._backend.steps(tables):
            handshake, transfer = self._send_handshake(signature, tables), None
            for this in rounds:
                barrier.wait_done(signature)
                movers.push(tables, reduction, this)
                if this.number == 0:
                    self._check_handshake(handshake, signature, tables)
                barrier.ready(signature, tables)
                movers.sum_slots(tables, reduction, this)
                earlier, transfer = transfer, self._start(tables, this, outward=False)
                if this.number > 0:
                    rail.finish(earlier)
                    movers.sum_nodes(tables, reduction, rounds[this.number - 1])
                if this.last:
                    rail.finish(transfer)
                    self._acknowledge(signature, tables)
                    movers.sum_nodes(tables, reduction, this)
                barrier.done()
            barrier.end_operation(sum(this.pitch * sum(this.received) for this in rounds))

    def leave(self, signature: int) -> None:
        self._rail.leave()
        self._rail.finish_all()
        self._backend.leave(signature)

    def abort(self) -> None:
        self._rail.abort()

    def error(self) -> HybridEPError:
        return self._rail.error()

    def _start(self, tables: Tables, this: Round, *, outward: bool) -> Any:
        """Outward is from the send buffer to the rail's receive buffers."""
        if len(self._window) < tables.layout.nbytes:
            self._window = self._view_window()
        sent = [count * this.pitch for count in this.sent]
        received = [count * this.pitch for count in this.received]
        send_at, receive_at = self._movers.transfer_offsets(tables, this)
        send_buffer = self._window[send_at : send_at + sum(sent)]
        receive_buffer = self._window[receive_at : receive_at + sum(received)]
        if outward:
            return self._rail.start(send_buffer, receive_buffer, sent, received)
        return self._rail.start(receive_buffer, send_buffer, received, sent)

    def _view_window(self) -> Tensor:
        windows = self._backend.windows
        return self._backend.view(windows.address(self._config.local_rank), windows.nbytes)

    def _acknowledge(self, signature: int, tables: Tables | None) -> None:
        """Only once the transfers have finished: an aborted one can look finished at both ends."""
        self._check_handshake(self._send_handshake(signature, tables), signature, tables)

    def _send_handshake(self, signature: int, tables: Tables | None) -> Any:
        self._barrier.write_handshake(signature, tables)
        return self._rail.start(self._rail.handshakes_out, self._rail.handshakes_in, [], [])

    def _check_handshake(self, transfer: Any, signature: int, tables: Tables | None) -> None:
        self._rail.finish(transfer)
        self._barrier.check_handshake(signature, tables)


def _rounds_for(tables: Tables, token_bytes: int, probs: Tensor | None) -> list[Round]:
    probs_bytes = 0 if probs is None else tables.layout.sizes.top_k * probs.itemsize
    pitch = wire_pitch(token_bytes, probs_bytes)
    return [this._replace(pitch=pitch) for this in tables.rounds]
