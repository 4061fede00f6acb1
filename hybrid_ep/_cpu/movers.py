"""The steps that move rows, within one node or for one round between nodes."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.config import Config
from .._core.layout import REPLICA_PIECE_BYTES
from .._core.payload import Payload, Reduction, Replication, ScaleColumns, row_bytes
from .._core.status import Status
from .._core.tables import Tables
from .._transport.windows import Windows
from . import rows as move
from .barrier import CpuBarrier
from .internode_planner import buffer_order
from .layout import Header, slot_pitch
from .memory import view
from .payload import has_scales, load, loaded, poison_results, unload, zero_idle_rows
from .replicas import Pass
from .rows import INTEGERS, bits
from .schedule import Chunk, Schedule
from .tables import Arrivals, Round


class Sender(NamedTuple):
    """A rank of the node: its routes to this rank in one hop, and its window, all as bytes."""

    arrivals: Arrivals
    tokens: Tensor
    probs: Tensor  # a row for each token, which ends with its probs
    slots: Tensor
    batch_size: int

    def arrivals_in(self, chunk: Chunk) -> Arrivals:
        if chunk.of == 1:
            return self.arrivals
        return self.arrivals.of_tokens(chunk.tokens(self.batch_size))


class Part(NamedTuple):
    """Some of this rank's own tokens, and the rows of its window that carry them."""

    tokens: Tensor | slice
    routing_indices: Tensor  # [tokens, top_k], or -1 for a route that these rows do not carry
    rows: Tensor
    probs: Tensor


class CpuMovers:
    def __init__(
        self, config: Config, windows: Windows, status: Status, barrier: CpuBarrier
    ) -> None:
        self.before_step: Callable[[str], object] | None = None
        self.meets = config.ranks > 1
        self._barrier, self._schedule = barrier, Schedule(barrier)
        self._config = config
        self._own = config.local_rank
        self._windows = windows
        self._status = status
        self._header = Header.from_address(windows.address(self._own))

    def announce(self, name: str) -> None:
        if self.before_step:
            self.before_step(name)

    def simulate(self) -> None:
        self.meets = False

    def stress(self, chunk_bytes: int, jitter_ns: int = 0, stall_ns: int = 0) -> None:
        self._schedule.chunk_bytes = chunk_bytes
        self._schedule.jitter_ns, self._schedule.stall_ns = jitter_ns, stall_ns

    def stage(self, signature: int, tables: Tables, payload: Payload, this: Round) -> None:
        with self._step("stage") as healthy:
            for part in self._parts(tables, this, payload) if healthy else ():
                self._stage(tables, payload, part)

    def pull(
        self, signature: int, tables: Tables, payload: Payload, this: Round | None = None
    ) -> None:
        """In one node, it stages too."""
        with self._step("pull") as healthy:
            if healthy:
                self._pull(signature, tables, payload, this)
            if not self._status.failure and (this or not has_scales(payload)):
                self._barrier.end_pulling(signature)
            if self._status.failure:
                poison_results(payload)

    def push_and_sum(
        self, signature: int, tables: Tables, reduction: Reduction, this: Round | None = None
    ) -> None:
        with self._step("push_and_sum") as healthy:
            if healthy:
                self._push_and_sum(signature, tables, reduction, this)
            if self._status.failure:
                move.poison(reduction.y, reduction.probs)

    def sum_nodes(self, signature: int, tables: Tables, reduction: Reduction, this: Round) -> None:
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

    def replicate(self, signature: int, tables: Tables, moved: Replication, number: int) -> None:
        with self._step("replicate") as healthy:
            if healthy:
                this = Pass(self._config, self._windows, tables, moved, number)
                chunks = self._schedule.count_chunks(this.pieces, REPLICA_PIECE_BYTES)
                self._schedule.run(signature, chunks, this.write, this.read)
            if not self._status.failure and self._config.nodes > 1:
                self._barrier.end_pulling(signature)
            if self._status.failure:
                move.poison(moved.result)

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

    def _stage(self, tables: Tables, payload: Payload, part: Part) -> None:
        if self._config.ranks > 1 and (has_scales(payload) or not payload.in_place):
            load(payload, part.tokens, part.rows)
        if (probs := payload.probs) is not None:
            staged = bits(probs)[part.routing_indices.clamp(min=0)]
            _probs_in(part.probs, tables, probs)[:, : staged.shape[1]] = staged

    def _pull(self, signature: int, tables: Tables, payload: Payload, this: Round | None) -> None:
        if this is None or this.number == 0:
            zero_idle_rows(payload, tables.indices)
        if (this is None or this.last) and not isinstance(payload.form, ScaleColumns):
            real_rows = tables.num_rows - len(tables.indices.idle_rows)
            routed_rows = tables.indices.routed_rows
            rows = real_rows, real_rows if routed_rows is None else routed_rows
            self._header.count_call(rows, payload.is_forward)
        senders = [self._sender(n, tables, this, payload) for n in range(self._config.local_ranks)]
        own = senders[self._own]
        if this is None:
            senders[self._own] = own._replace(tokens=loaded(payload))  # they bypass the window

        def stage(chunk: Chunk) -> None:
            self._stage(tables, payload, _own_part(tables, own, chunk))

        def pull(chunk: Chunk) -> None:
            for sender in senders:
                arrivals = sender.arrivals_in(chunk).kept()
                unload(payload, sender.tokens, arrivals)
                if (row_probs := payload.row_probs) is not None:
                    probs = _probs_in(sender.probs, tables, row_probs)
                    bits(row_probs)[arrivals.rows] = probs[arrivals.tokens, arrivals.columns]

        if this:
            self._schedule.dawdle()
            return pull(Chunk(0, 1))
        self._schedule.run(signature, self._count_chunks(tables, own.tokens), stage, pull)

    def _push_and_sum(
        self, signature: int, tables: Tables, reduction: Reduction, this: Round | None
    ) -> None:
        rows, y, weights, row_probs, probs = reduction
        sizes, used = tables.layout.sizes, tables.indices.slots_used
        senders = [self._sender(n, tables, this, rows) for n in range(self._config.local_ranks)]
        own, each = senders[self._own], sizes.slots_per_token
        if this is None:
            self._header.count_call()
        else:
            y = _rows_in(own.tokens[: this.forwarded], rows)
            used = used[this.number * sizes.rounds.span :][: this.forwarded]

        def push(chunk: Chunk) -> None:
            for sender in senders:
                arrivals = sender.arrivals_in(chunk)
                if sender is not own:
                    move.push(rows, weights, arrivals, _rows_in(sender.slots, rows))
                if row_probs is not None:
                    returned = move.returned_probs(row_probs, arrivals)
                    theirs = _probs_in(sender.probs, tables, row_probs)
                    theirs[arrivals.tokens, arrivals.columns] = returned

        def sum_slots(chunk: Chunk) -> None:
            # The benchmark times the push alone, with no `y`.
            tokens = chunk.tokens(len(y))
            arrivals = own.arrivals.of_tokens(tokens).counted_from(tokens.start, each)
            slots = _rows_in(own.slots[tokens.start * each :], rows)
            move.sum_slots(rows, weights, arrivals, slots, used[tokens], each, y[tokens])
            if this is None:
                parts = [_own_part(tables, own, chunk)]
                self._return_probs(tables, probs, parts, clear=chunk.number == 0)

        chunks = 1 if this else self._count_chunks(tables, own.slots)
        self._schedule.run(signature, chunks, push, sum_slots)

    def _count_chunks(self, tables: Tables, window: Tensor) -> int:
        most_tokens = max(tables.indices.batch_sizes) if self._config.ranks > 1 else 0
        return self._schedule.count_chunks(most_tokens, window.shape[1])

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
            arrivals = arrivals.of_tokens(slice(first, first + span))
            arrivals = arrivals.counted_from(first, sizes.slots_per_token)
            return Sender(arrivals, tokens, tokens, slots, span)
        pitch = row_bytes(moved) if isinstance(moved, Tensor) else moved.token_bytes
        slots = rows_at(offsets.slots, sizes.max_tokens * sizes.slots_per_token, slot_pitch(pitch))
        # Tokens with scales are staged in the slots, since `x` may be the zero-copy input.
        in_slots = isinstance(moved, Payload) and has_scales(moved)
        tokens = slots if in_slots else rows_at(offsets.staged, sizes.max_tokens, pitch)
        probs = rows_at(offsets.probs, sizes.max_tokens, 8 * sizes.top_k)
        return Sender(arrivals, tokens, probs, slots, tables.indices.batch_sizes[local_rank])

    def _parts(self, tables: Tables, this: Round, moved: Payload | Tensor) -> list[Part]:
        """The round's tokens that go to each node."""
        own = self._sender(self._own, tables, this, moved)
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


def _own_part(tables: Tables, own: Sender, chunk: Chunk) -> Part:
    """In one node."""
    tokens = chunk.tokens(own.batch_size)
    routing_indices = tables.indices.routing_indices[tokens]
    return Part(tokens, routing_indices, own.tokens[tokens], own.probs[tokens])


def _rows_in(window: Tensor, like: Tensor) -> Tensor:
    return move.typed(window, like.dtype)[:, : like.shape[1]]


def _probs_in(window: Tensor, tables: Tables, like: Tensor) -> Tensor:
    return move.typed(window, INTEGERS[like.itemsize])[:, -tables.layout.sizes.top_k :]
