"""Runs the steps between nodes, as csrc/host/internode.cpp does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core.config import Config
from .._core.steps import Action, Program, Step
from .._core.tables import Tables
from .._transport.engines import GlooEngine
from .._transport.windows import Windows
from .barrier import CpuBarrier
from .layout import handshake_offsets
from .memory import view
from .movers import CpuMovers
from .tables import Round


class CpuInternode:
    engine: GlooEngine

    def __init__(
        self, config: Config, windows: Windows, barrier: CpuBarrier, movers: CpuMovers
    ) -> None:
        self._config = config
        self._windows = windows
        self._barrier = barrier
        self._movers = movers

    def run(
        self,
        program: Program,
        signature: int,
        tables: Tables | None,
        start: Callable[[int], tuple[Any, int]] | None,
        move: Callable[[Step], object],
    ) -> None:
        """`start` gives a round's transfer, and its bytes to count. `move` takes the steps that are
        neither the barrier's nor the network's, and `CLOSE` too, to mark the results."""
        barrier, handshake, network_bytes = self._barrier, None, 0
        transfers: dict[int, Any] = {}
        for step in program.steps:
            if step.action is Action.MEET:
                self._meet(signature, tables)
            elif step.action is Action.SEND_HANDSHAKE:
                barrier.write_handshake(signature, tables, opens=step.round == 0)
                if step.meets:
                    self._meet(signature, tables)
                offsets = handshake_offsets(self._config)
                outgoing, incoming = self._view(offsets.start, len(offsets)).chunk(2)
                handshake = self.engine.start(outgoing, incoming)
            elif step.action is Action.CHECK_HANDSHAKE:
                self.engine.finish(handshake)
                barrier.check_handshake(signature, tables, opens=step.round == 0)
            elif step.action is Action.CLOSE:
                self.engine.finish(handshake)
                barrier.check_handshake(signature, tables, opens=False)
                if step.meets:
                    barrier.meet(signature, tables)
                move(step)
                barrier.end_operation(network_bytes)
            elif step.action is Action.START:
                assert start is not None
                transfers[step.round], nbytes = start(step.round)
                network_bytes += nbytes
            elif step.action is Action.FINISH:
                self.engine.finish(transfers.pop(step.round))
            else:
                move(step)

    def start(self, tables: Tables, this: Round, *, outward: bool) -> tuple[Any, int]:
        """Outward is from the send buffer to the rail's receive buffers."""
        ends = self.buffers(tables, this)
        (source, sent), (target, received) = ends if outward else ends[::-1]
        return self.engine.start(source, target, sent, received), sum(sent)

    def buffers(self, tables: Tables, this: Round) -> list[tuple[Tensor, list[int]]]:
        """The round's bytes for other nodes and from them, each with its split by node."""
        offsets = self._movers.transfer_offsets(tables, this)
        splits = [[count * this.pitch for count in counts] for counts in (this.sent, this.received)]
        return [(self._view(at, sum(s)), s) for at, s in zip(offsets, splits, strict=True)]

    def round_of(self, tables: Tables, number: int, rounds: int, pitch: int) -> Round:
        node, most = self._config.node, tables.layout.sizes.rounds.tokens
        if tables.request.static_rows >= 0:
            # A GPU's host knows no counts, so every round is as large as it could be.
            sent, received = [most] * self._config.nodes, [most] * self._config.nodes
        else:
            sent = tables.indices.departures.goes_to[number].sum(0).tolist()
            received = tables.indices.received[number].tolist()
        own, sent[node], received[node] = sent[node], 0, 0
        first = min(tables.request.tokens, number * most)
        length, forwarded = min(tables.request.tokens - first, most), own + sum(received)
        is_last = number == rounds - 1
        return Round(number, is_last, first, length, own, forwarded, sent, received, pitch)

    def _meet(self, signature: int, tables: Tables | None) -> None:
        self._movers.announce("meet")
        self._barrier.meet(signature, tables)

    @torch.inference_mode(False)
    def _view(self, offset: int, nbytes: int) -> Tensor:
        return view(self._windows.address(self._config.local_rank, offset), torch.uint8, nbytes)
