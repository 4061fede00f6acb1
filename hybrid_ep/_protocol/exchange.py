"""A buffer behind its public face: each operation's results, and its way to the back end."""

from __future__ import annotations

import ctypes
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .._core.config import Config
from .._core.counters import Counters, History
from .._core.dtypes import Recipe
from .._core.errors import CaptureError, HybridEPError
from .._core.layout import BLOCK_VALUES, SEND_BUFFER_BYTES, Layout, ceil_div, lay_out
from .._core.payload import (
    Fp8,
    Payload,
    Reduction,
    Replication,
    Scaled,
    Weighted,
    are_experts_dense,
    list_replications,
)
from .._core.signature import Operation, sign, sign_plan, sign_replication
from .._core.status import bad_id_error
from .._core.tables import Request, RequiredSize, Tables
from .._core.torch_private import empty_of_dynamic_length
from .._transport.rail import Rail
from .._transport.rendezvous import Rendezvous, Summarize
from .._transport.threads import TICK_SECONDS, Thread
from .backend import Backend
from .internode import Internode
from .lifetime import Lifetime
from .state import BufferState, OperationScope
from .zero_copy import ZeroCopyInput

_GROWING = "plan (growing the buffer)"
_ABORTING_SECONDS = 0.5

# A compiled graph can hold a number, but no object.
_BY_NUMBER: WeakValueDictionary[int, Exchange] = WeakValueDictionary()
_NUMBERS = itertools.count(2)  # the compiler makes constants of the sizes 0 and 1


def find_exchange(number: int) -> Exchange:
    if (exchange := _BY_NUMBER.get(number)) is None:
        raise HybridEPError("The buffer that this graph was compiled with has been dropped.")
    return exchange


def _close_in_child() -> None:
    for exchange in _BY_NUMBER.values():
        exchange.state.close_in_child()


os.register_at_fork(after_in_child=_close_in_child)


class Exchange:
    """Arguments are already checked. Results are allocated before anything is sent, so running out
    of memory for them leaves the buffer usable. Whatever maps memory fails on all ranks or none."""

    def __init__(self, config: Config, rendezvous: Rendezvous, backend: Backend) -> None:
        self.config = config
        self.backend = backend
        self.rendezvous = rendezvous
        self.input: ZeroCopyInput | None = None
        self._counters_at_reset = Counters()
        self._lifetime = Lifetime(self, backend, rendezvous)
        try:
            layout = self._lay_out(config.max_tokens, config.top_k)
            backend.windows.grow(layout.nbytes, rendezvous, "Buffer()")
            self._protocol: Backend | Internode = self._connect() if config.nodes > 1 else backend
        except BaseException:
            self._lifetime.end()
            raise
        # Exact plans change theirs as they need. Static plans keep to the last one reserved, so
        # that graphs agree whenever each rank captured its own.
        self.exact_layout, self.static_layouts = layout, [layout]
        self.state = BufferState(config, backend.status, self._protocol, rendezvous)
        self.number = next(_NUMBERS)
        self.number_as_size = empty_of_dynamic_length(self.number, config.device)
        _BY_NUMBER[self.number] = self

    def plan(self, routing: Tensor, request: Request) -> Tables:
        is_static = request.static_rows >= 0
        with OperationScope(self.state, Operation.STATIC_PLAN if is_static else Operation.PLAN):
            routing = routing.contiguous()
            while True:
                layout = (
                    self.static_layouts[request.reservation] if is_static else self.exact_layout
                )
                sizes, least = layout.sizes, request.min_replica_rows
                signature = sign_plan(is_static, sizes.max_tokens, sizes.top_k, least)
                tables = self.backend.new_tables(request, layout)
                try:
                    required = self._protocol.plan(signature, tables, routing)
                except BaseException as error:
                    self.state.break_off(signature, error)
                    raise
                if required is None:
                    return tables
                self.state.raise_if_unusable()
                if required.bad_rank >= 0:
                    raise bad_id_error(required.bad_rank, required.bad_id, self.config)
                if sizes.holds(required.tokens, required.top_k):
                    if self.config.nodes > 1:
                        self._shrink(required)
                    return tables
                self._counters_at_reset.calls += 1  # the device has counted this attempt
                with self.state.host_barrier(_GROWING, signature):
                    self._grow(required)

    def unpack(self, packed: Tensor, request: Request) -> Tables:
        """A static plan's tables, from the tensor that a compiled graph passes on."""
        self.state.raise_if_unusable()
        return self.backend.unpack(packed, request, self.static_layouts[request.reservation])

    def dispatch(
        self, operation: Operation, tables: Tables, x: Tensor, probs: Tensor | None, recipe: Recipe
    ) -> tuple[Tensor, Tensor | None]:
        with OperationScope(self.state, operation):
            empty, dtype, hidden = self.backend.empty, x.dtype, x.shape[1]
            rows, row_probs, probs_dtype = empty(dtype, tables.num_rows, hidden), None, None
            if probs is not None:
                probs, probs_dtype = probs.contiguous(), probs.dtype
                row_probs = empty(probs_dtype, tables.num_rows)
            form = Fp8(recipe) if recipe else None
            is_forward = operation is not Operation.COMBINE_BACKWARD
            payload = Payload(_dense_rows(x), rows, probs, row_probs, form, is_forward)
            signature = sign(operation, dtype, hidden, probs_dtype, recipe=recipe)
            self._send(signature, tables, (payload,))
        return rows, row_probs

    def dispatch_weighted(
        self, tables: Tables, x: Tensor, weights: Tensor, saved_rows: Tensor | None, recipe: Recipe
    ) -> tuple[Tensor, Tensor | None]:
        """The backward pass of a weighted combine; the weights' gradient needs `saved_rows`."""
        with OperationScope(self.state, Operation.COMBINE_BACKWARD):
            rows, dots = self.backend.empty(x.dtype, tables.num_rows, x.shape[1]), None
            if saved_rows is not None:
                saved_rows = _dense_rows(saved_rows)
                dots = self.backend.empty(weights.dtype, tables.num_rows)
            form = Weighted(weights.contiguous(), saved_rows, dots, recipe)
            payload = Payload(_dense_rows(x), rows, form=form, is_forward=False)
            signature = sign(Operation.COMBINE_BACKWARD, x.dtype, x.shape[1], recipe=recipe)
            self._send(signature, tables, (payload,))
        return rows, dots

    def dispatch_quantized(
        self, tables: Tables, x: Tensor, probs: Tensor | None, scales: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        with OperationScope(self.state, operation := Operation.DISPATCH_QUANTIZED):
            empty, num_rows, hidden = self.backend.empty, tables.num_rows, x.shape[1]
            row_probs = probs_dtype = None
            if probs is not None:
                probs, probs_dtype = probs.contiguous(), probs.dtype
                row_probs = empty(probs_dtype, num_rows)
            form: Fp8 | Scaled
            if scales is None:
                blocks = ceil_div(hidden, BLOCK_VALUES)
                rows = empty(torch.float8_e4m3fn, num_rows, hidden)
                form = Fp8(Recipe.FP32_SCALES, row_scales := empty(torch.float32, num_rows, blocks))
                signature = sign(operation, x.dtype, hidden, probs_dtype)
            else:
                rows, count = empty(x.dtype, num_rows, hidden), scales.shape[1]
                form = Scaled(
                    _dense_rows(scales), row_scales := empty(scales.dtype, num_rows, count)
                )
                signature = sign(operation, x.dtype, hidden, probs_dtype, scales.dtype, count)
            payload = Payload(_dense_rows(x), rows, probs, row_probs, form)
            self._send(signature, tables, payload.split(tables.layout.sizes.token_bytes))
        return rows, row_scales, row_probs

    def _send(self, signature: int, tables: Tables, payloads: Sequence[Payload]) -> None:
        if self.input:
            if self.config.nodes > 1:
                self.backend.admit(tables)  # a capture that is refused must not use up the input
            payloads = self.input.release(payloads)
        try:
            for payload in payloads:
                self._protocol.dispatch(signature, tables, payload)
        except BaseException as error:
            self.state.break_off(signature, error)
            raise

    def combine(
        self,
        operation: Operation,
        tables: Tables,
        rows: Tensor,
        weights: Tensor | None,
        row_probs: Tensor | None,
        recipe: Recipe = Recipe.NONE,
    ) -> tuple[Tensor, Tensor | None]:
        """`recipe` is the backward pass's. It is only compared, to find a difference early."""
        with OperationScope(self.state, operation):
            request, dtype, hidden = tables.request, rows.dtype, rows.shape[1]
            y, probs, probs_dtype = self.backend.empty(dtype, request.tokens, hidden), None, None
            if weights is not None:
                weights = weights.contiguous()
            if row_probs is not None:
                row_probs, probs_dtype = row_probs.contiguous(), row_probs.dtype
                probs = self.backend.empty(probs_dtype, request.tokens, request.columns)
            reduction = Reduction(_dense_rows(rows), y, weights, row_probs, probs)
            signature = sign(operation, dtype, hidden, probs_dtype, recipe=recipe)
            try:
                self._protocol.combine(signature, tables, reduction)
            except BaseException as error:
                self.state.break_off(signature, error)
                raise
        return y, probs

    def replicate(
        self, tables: Tables, parts: Sequence[Tensor], is_stacked: bool, out: Tensor | None
    ) -> Tensor:
        """`parts` are a tensor for each local expert, or one of them all."""
        with OperationScope(self.state, operation := Operation.REPLICATE):
            parts = [
                part if are_experts_dense(part, is_stacked) else part.contiguous()
                for part in map(Tensor.resolve_conj, parts)
            ]
            if out is None:
                shape = self.config.spare_experts, *parts[0].shape[is_stacked:]
                out = torch.empty(shape, dtype=parts[0].dtype, device=self.config.device)
            self._move_replicas(operation, tables, list_replications(parts, is_stacked, out, False))
        return out

    def return_gradients(
        self, tables: Tables, gradients: Tensor, parts: Sequence[Tensor], is_stacked: bool
    ) -> None:
        with OperationScope(self.state, operation := Operation.RETURN_GRADIENTS):
            moves = list_replications(parts, is_stacked, gradients.contiguous(), True)
            self._move_replicas(operation, tables, moves)

    def _move_replicas(
        self, operation: Operation, tables: Tables, moves: Sequence[Replication]
    ) -> None:
        replicas, passes = moves[0].replicas, tables.layout.count_passes(moves[0].nbytes)
        signature = sign_replication(operation, replicas.dtype, replicas.shape[1])
        try:
            for moved in moves:
                self._protocol.replicate(signature, tables, moved, passes)
        except BaseException as error:
            self.state.break_off(signature, error)
            raise

    def input_tensor(self, tokens: int) -> Tensor:
        with OperationScope(self.state, Operation.INPUT_TENSOR):
            if self.input is None:
                self.input = ZeroCopyInput(self.config, self.backend, self.static_layouts[0])
                self._lifetime.keep_mapped_for(self.input.storage)
            return self.input.acquire(tokens)

    def reserve(self, max_tokens: int, top_k: int) -> None:
        with self.state.lock:
            self.state.raise_if_unusable()
            self._refuse_capture("reserve")
            with self.state.host_barrier("reserve"):
                sizes = self.static_layouts[-1].sizes
                own = (max(max_tokens, sizes.max_tokens), max(top_k, sizes.top_k))
                group = self.rendezvous.all_gather(
                    [*own, self.backend.registers_transfers], "reserve"
                )
                max_tokens, top_k, registers = (max(each) for each in zip(*group, strict=True))
                if not sizes.holds(max_tokens, top_k):
                    self._reserve(max_tokens, top_k, registers)
                self.rendezvous.exit_barrier()

    def _reserve(self, max_tokens: int, top_k: int, registers: bool) -> None:
        windows, grown = self.backend.windows, self.exact_layout.sizes
        wanted = (max_tokens, top_k), (max(max_tokens, grown.max_tokens), max(top_k, grown.top_k))
        layouts, nbytes = [self._lay_out(*sizes, grown.start) for sizes in wanted], 0
        if registers and not all(windows.is_one_allocation(each.transfers) for each in layouts):
            # To stay fit for graphs, the transfers move to a new allocation. What they leave is
            # stranded, so this one has room for the largest.
            layouts = [self._lay_out(*sizes, windows.nbytes) for sizes in wanted]
            nbytes = windows.nbytes + 4 * SEND_BUFFER_BYTES
        self._grow_windows(max(nbytes, *(each.nbytes for each in layouts)), "reserve")
        self.static_layouts, self.exact_layout = [*self.static_layouts, layouts[0]], layouts[1]

    def _grow(self, required: RequiredSize) -> None:
        """Every rank saw the same required size, so all come here together."""
        sizes = self.exact_layout.sizes
        tokens, top_k = sizes.max_tokens, max(sizes.top_k, required.top_k)
        if required.tokens > tokens:
            tokens = max(required.tokens, _with_room(tokens))
        try:
            layout = self._lay_out(tokens, top_k, sizes.start)
        except ValueError:
            layout = self._lay_out(max(required.tokens, sizes.max_tokens), top_k, sizes.start)
        self._grow_windows(layout.nbytes, _GROWING)
        self.exact_layout = layout

    def _grow_windows(self, nbytes: int, during: str) -> None:
        windows, rail = self.backend.windows, self._lifetime.rail
        if not (rail and rail.is_one_sided and nbytes > windows.nbytes):
            return windows.grow(nbytes, self.rendezvous, during)
        # A registered window is one allocation, so a larger one has to take its place.
        self.backend.drain()
        self.rendezvous.all_gather_status(None, during)
        with windows.larger(self.config.local_rank, nbytes, self.rendezvous, during) as replace:
            self._set_registered(False, during)
            replace()
        self._set_registered(True, during)

    def _set_registered(self, registered: bool, during: str) -> None:
        if rail := self._lifetime.rail:
            with self.state.no_way_back():
                rail.set_registered(registered, during)

    def _shrink(self, required: RequiredSize) -> None:
        """Between nodes, planning takes time in proportion to the layout, and not to the batch. So
        every rank leaves one that is over twice too large. The window keeps its memory."""
        sizes, least = self.exact_layout.sizes, self.static_layouts[-1].sizes
        tokens, top_k = max(least.max_tokens, required.tokens), max(least.top_k, required.top_k)
        if 2 * tokens * top_k >= sizes.max_tokens * sizes.top_k:
            return
        if tokens > least.max_tokens:
            tokens = min(sizes.max_tokens, _with_room(tokens))
        layout = self._lay_out(tokens, top_k, sizes.start)
        if layout.nbytes <= self.backend.windows.nbytes:
            self.exact_layout = layout

    def _lay_out(self, max_tokens: int, top_k: int, start: int = 0) -> Layout:
        return lay_out(self.config, max_tokens, top_k, self.backend.place, start)

    def check(self) -> None:
        with self.state.lock:
            self._finish_work("check")
            self.backend.misrouting.raise_once(self.config, self.static_layouts[-1].sizes.top_k)

    def suspend(self) -> None:
        state = self.state
        with state.lock:
            state.raise_if_broken()
            if state.suspended:
                return
            # What fills the zero-copy input passes no event of ours.
            self._finish_work("suspend", whole_device=self.input is not None)
            with state.host_barrier("suspend"):
                # Once all are here, no peer's signal is still on its way to this window.
                registered = self.rendezvous.all_gather(self.backend.registered_nbytes, "suspend")
                self._set_registered(False, "suspend")
                state.suspended = True
                if self.input:
                    self.input.release(())
                self.backend.windows.suspend(self.config.local_rank, keep=max(registered))
                # Memory is free only when the last rank has let go of it.
                self.rendezvous.exit_barrier()

    def resume(self) -> None:
        with self.state.lock:
            self.state.raise_if_broken()
            if self.state.suspended:
                self._refuse_capture("resume")
                with self.state.host_barrier("resume"):
                    self.backend.windows.resume(self.rendezvous)
                    self._set_registered(True, "resume")
                    self.rendezvous.exit_barrier()
                self.state.suspended = False

    def counters(self) -> Counters:
        """Since the last reset."""
        return self._read_counters().since(self._counters_at_reset)

    def reset_counters(self) -> None:
        with self.state.lock:
            self.state.raise_if_unusable()
            self._counters_at_reset = self._read_counters()
            start = History.since_reset.offset
            zeros, offset = bytes(ctypes.sizeof(History) - start), self.backend.history_offset
            self.backend.windows.write_header(self.config.local_rank, offset + start, zeros)

    def report(self, describe: Callable[[Counters, History], Any], summarize: Summarize) -> Any:
        """Collective. What one rank makes of all the ranks' descriptions of their statistics."""
        with self.state.lock:
            self._finish_work("report")
            history = History.from_buffer_copy(self._read_header(), self.backend.history_offset)
            for sample in history.samples:
                sample.waited_ns -= self._counters_at_reset.wait_ns
            own = describe(self.counters(), history)
            with self.state.host_barrier("report"):
                summary = self.rendezvous.all_gather(own, "report", summarize=summarize)
                self.rendezvous.exit_barrier()
        return summary

    def abort(self) -> None:
        if self.state.closed and not self._lifetime.is_ending():
            return
        windows, config = self.backend.windows, self.config
        # First, since another thread may close the buffer as soon as it sees the error.
        if config.local_ranks > 1:
            windows.post(self.backend.aborted_offset + 8 * config.local_rank, b"\1")
        self.state.abort()
        # The copies may be held up by the caller's own work, if that is stuck on the device.
        thread = Thread("abort", windows.deliver)
        thread.start()
        thread.join(_ABORTING_SECONDS)

    def close(self) -> None:
        with self.state.lock:
            self.state.close()
            self.input = None
            self._lifetime.end()

    def _read_counters(self) -> Counters:
        return Counters.from_buffer_copy(self._read_header(), self.backend.counters_offset)

    def _read_header(self) -> bytes:
        with self.state.lock:
            if self.state.closed:
                raise HybridEPError(self.state.closed)
            self._refuse_capture("stats")
            self.backend.drain()
            return self.backend.windows.read_header(self.config.local_rank)

    def _finish_work(self, name: str, whole_device: bool = False) -> None:
        self.state.raise_if_unusable()
        self._refuse_capture(name)
        while not self.backend.wait_idle(TICK_SECONDS):
            self.backend.status.raise_if_abort_is_unanswered()
        self.backend.drain(whole_device)
        self.state.raise_if_unusable()

    def _refuse_capture(self, name: str) -> None:
        if self.state.on_gpu and torch.cuda.is_current_stream_capturing():
            raise CaptureError(
                f"{name}() needs the host, so it cannot be captured in a CUDA graph."
            )

    def _connect(self) -> Internode:
        config, backend = self.config, self.backend
        start = backend.windows.address(config.local_rank, backend.handshakes.start)
        handshakes = backend.view(start, len(backend.handshakes))
        # An attempt that is given up on may still try its transfer there.
        self._lifetime.keep_mapped_for(handshakes.untyped_storage())
        rail = Rail(config, self.rendezvous, backend.status, backend.open_engine, handshakes)
        self._lifetime.rail = rail
        self._lifetime.keep_mapped_for(None)
        return Internode(backend, rail)


def _with_room(tokens: int) -> int:
    """So that counts which creep upwards do not grow the layout every step."""
    return tokens + tokens // 8


def _dense_rows(matrix: Tensor) -> Tensor:
    """The movers take any distance between rows, but none within one."""
    return matrix if matrix.stride()[1] == 1 else matrix.contiguous()
