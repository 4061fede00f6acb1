"""The steps that move rows, within one node or for one round between nodes."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.config import Config
from .._core.layout import Round
from .._core.payload import Payload, Reduction, ScaleColumns, row_bytes
from .._core.status import Status
from .._core.tables import Tables
from .._transport.windows import Windows
from . import rows as move
from .internode_planner import buffer_order
from .layout import Header, slot_pitch
from .memory import view
from .payload import has_scales, load, loaded, poison_results, unload, zero_idle_rows
from .rows import INTEGERS, bits
from .tables import Arrivals


class Sender(NamedTuple):
    """A rank of the node: its routes to this rank in one hop, and its window, all as bytes."""

    arrivals: Arrivals
    tokens: Tensor
    probs: Tensor  # a row for each token, which ends with its probs
    slots: Tensor


class Part(NamedTuple):
    """Some of this rank's own tokens, and the rows of its window that carry them."""

    tokens: Tensor | slice
    routing_indices: Tensor  # [tokens, top_k], or -1 for a route that these rows do not carry
    rows: Tensor
    probs: Tensor


class CpuMovers:
    def __init__(self, config: Config, windows: Windows, status: Status) -> None:
        self.before_step: Callable[[str], object] | None = None
        self._config = config
        self._own = config.local_rank
        self._windows = windows
        self._status = status
        self._header = Header.from_address(windows.address(self._own))

    def announce(self, name: str) -> None:
        if self.before_step:
            self.before_step(name)

    def stage(self, tables: Tables, payload: Payload, this: Round | None = None) -> None:
        with self._step("stage") as healthy:
            for part in self._parts(tables, this, payload) if healthy else ():
                if self._config.ranks > 1 and (has_scales(payload) or not payload.in_place):
                    load(payload, part.tokens, part.rows)
                if (probs := payload.probs) is not None:
                    staged = bits(probs)[part.routing_indices.clamp(min=0)]
                    _probs_in(part.probs, tables, probs)[:, : staged.shape[1]] = staged

    def pull(self, tables: Tables, payload: Payload, this: Round | None = None) -> None:
        with self._step("pull") as healthy:
            if not healthy:
                return poison_results(payload)
            if this is None or this.number == 0:
                zero_idle_rows(payload, tables.indices)
            if (this is None or this.last) and not isinstance(payload.form, ScaleColumns):
                real_rows = tables.num_rows - len(tables.indices.idle_rows)
                self._header.count_call(real_rows, payload.is_forward)
            for local_rank in range(self._config.local_ranks):
                sender = self._sender(local_rank, tables, this, payload)
                # In one node, a rank's own tokens bypass the window.
                bypass = this is None and local_rank == self._own
                arrivals = sender.arrivals.kept()
                unload(payload, loaded(payload) if bypass else sender.tokens, arrivals)
                if (row_probs := payload.row_probs) is not None:
                    probs = _probs_in(sender.probs, tables, row_probs)
                    bits(row_probs)[arrivals.rows] = probs[arrivals.tokens, arrivals.columns]

    def push(self, tables: Tables, reduction: Reduction, this: Round | None = None) -> None:
        rows, _, weights, row_probs, _ = reduction
        with self._step("push") as healthy:
            for local_rank in range(self._config.local_ranks if healthy else 0):
                arrivals, _, probs, slots = self._sender(local_rank, tables, this, rows)
                if local_rank != self._own:
                    move.push(rows, weights, arrivals, _rows_in(slots, rows))
                if row_probs is not None:
                    returned = move.returned_probs(row_probs, arrivals)
                    _probs_in(probs, tables, row_probs)[arrivals.tokens, arrivals.columns] = (
                        returned
                    )

    def sum_slots(self, tables: Tables, reduction: Reduction, this: Round | None = None) -> None:
        rows, y, weights, _, probs = reduction
        sizes, used = tables.layout.sizes, tables.indices.slots_used
        with self._step("sum_slots") as healthy:
            if not healthy:
                return move.poison(y, probs)
            own = self._sender(self._own, tables, this, rows)
            if this is None:
                self._return_probs(tables, probs, self._parts(tables, None, rows))
                self._header.count_call()
            else:
                y = _rows_in(own.tokens[: this.forwarded], rows)
                used = used[this.number * sizes.rounds.span :][: this.forwarded]
            slots = _rows_in(own.slots, rows)
            move.sum_slots(rows, weights, own.arrivals, slots, used, sizes.slots_per_token, y)

    def sum_nodes(self, tables: Tables, reduction: Reduction, this: Round) -> None:
        y, probs, first = reduction.y, reduction.probs, this.first_token
        with self._step("sum_nodes") as healthy:
            if not healthy:
                return move.poison(y, probs)
            if this.last:
                self._header.count_call()
            parts, sums = self._parts(tables, this, y), move.new_sums(this.tokens, y)
            for tokens, _, rows, _ in parts:
                assert isinstance(tokens, Tensor)
                every_row = torch.arange(len(tokens), device="cpu")
                move.add_rows(sums, tokens - first, _rows_in(rows, y), every_row, None)
            y[first : first + this.tokens] = sums
            self._return_probs(tables, probs, parts, clear=this.number == 0)

    def transfer_offsets(self, tables: Tables, this: Round) -> tuple[int, int]:
        start, buffer_rows = tables.layout.offsets.staged, tables.layout.sizes.rounds.buffer_rows
        receive_row = this.number % 2 * buffer_rows
        send_row = receive_row + 2 * buffer_rows
        return start + send_row * this.pitch, start + (receive_row + this.own) * this.pitch

    @contextlib.contextmanager
    def _step(self, name: str) -> Iterator[bool]:
        """Times it, and hides it from autograd. Gives whether the buffer is still healthy."""
        self.announce(name)
        start, counters = time.monotonic_ns(), self._header.counters
        with torch.no_grad():
            yield not self._status.failure
        counters.stepped = time.monotonic_ns()
        counters.mover_ns += counters.stepped - start

    def _return_probs(
        self, tables: Tables, probs: Tensor | None, parts: list[Part], clear: bool = True
    ) -> None:
        if probs is None:
            return
        if clear:
            bits(probs).zero_()
        for part in parts:
            routed = part.routing_indices >= 0
            returned = _probs_in(part.probs, tables, probs)[:, : routed.shape[1]]
            bits(probs)[part.routing_indices[routed]] = returned[routed]

    def _sender(
        self, local_rank: int, tables: Tables, this: Round | None, moved: Payload | Tensor
    ) -> Sender:
        sizes, offsets = tables.layout.sizes, tables.layout.offsets
        arrivals: Arrivals = tables.indices.arrivals[local_rank]

        def rows_at(offset: int, count: int, pitch: int) -> Tensor:
            return view(self._windows.address(local_rank, offset), torch.uint8, count, pitch)

        if this is not None:
            span, pitch = sizes.rounds.span, this.pitch
            buffer_nbytes = sizes.rounds.buffer_rows * pitch
            tokens = rows_at(offsets.staged + this.number % 2 * buffer_nbytes, span, pitch)
            slots = rows_at(offsets.staged + 4 * buffer_nbytes, span * sizes.slots_per_token, pitch)
            first = this.number * span
            arrivals = arrivals.between(first, first + span, sizes.slots_per_token)
            return Sender(arrivals, tokens, tokens, slots)
        pitch = row_bytes(moved) if isinstance(moved, Tensor) else moved.token_bytes
        slots = rows_at(offsets.slots, sizes.max_tokens * sizes.slots_per_token, slot_pitch(pitch))
        # Tokens with scales are staged in the slots, since `x` may be the zero-copy input.
        in_slots = isinstance(moved, Payload) and has_scales(moved)
        tokens = slots if in_slots else rows_at(offsets.staged, sizes.max_tokens, pitch)
        probs = rows_at(offsets.probs, sizes.max_tokens, 8 * sizes.top_k)
        return Sender(arrivals, tokens, probs, slots)

    def _parts(self, tables: Tables, this: Round | None, moved: Payload | Tensor) -> list[Part]:
        """In one node, all the tokens. In a round, those that go to each node."""
        own = self._sender(self._own, tables, this, moved)
        if this is None:
            every = slice(tables.request.tokens)
            return [
                Part(every, tables.indices.routing_indices, own.tokens[every], own.probs[every])
            ]
        indices, nodes, goes_to = (table[this.number] for table in tables.indices.departures)
        address = self._windows.address(self._own, self.transfer_offsets(tables, this)[0])
        send_buffer = view(address, torch.uint8, sum(this.sent), this.pitch).split(this.sent)
        parts = []
        for node in buffer_order(self._config):
            (tokens,) = goes_to[:, node].nonzero(as_tuple=True)
            rows = (own.tokens if node == self._config.node else send_buffer[node])[: len(tokens)]
            carried = indices[tokens].where(nodes[tokens] == node, -1)
            parts.append(Part(this.first_token + tokens, carried, rows, rows))
        return parts


def _rows_in(window: Tensor, like: Tensor) -> Tensor:
    return move.typed(window, like.dtype)[:, : like.shape[1]]


def _probs_in(window: Tensor, tables: Tables, like: Tensor) -> Tensor:
    return move.typed(window, INTEGERS[like.itemsize])[:, -tables.layout.sizes.top_k :]
