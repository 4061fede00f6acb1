"""A buffer's operations that move tokens: their results, and their way through the protocol."""

from __future__ import annotations

import itertools
import os
import threading
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .._core.config import Settings
from .._core.errors import HybridEPError
from .._core.layout import BLOCK_VALUES, CONTROL_BYTES, ceil_div, widest_token
from .._core.payload import Cargo
from .._core.signature import Operation, sign, sign_plan
from .._core.status import bad_id_error
from .._core.tables import Counts, Request, Tables
from .._transport.rail import Rail
from .._transport.rendezvous import Rendezvous
from .backend import Allocate, Backend
from .growth import Layouts
from .hops import Hops
from .internode import TwoHops
from .intranode import OneHop
from .lifetime import Lifetime
from .state import Gate, Turn
from .zero_copy import Input

# A compiled graph can hold a number, but no object.
_BY_NUMBER: WeakValueDictionary[int, Exchange] = WeakValueDictionary()
_NUMBERS = itertools.count()


def find_exchange(number: int) -> Exchange:
    if (exchange := _BY_NUMBER.get(number)) is None:
        raise HybridEPError("The buffer that this graph was compiled with has been dropped.")
    return exchange


def _close_in_child() -> None:
    for exchange in _BY_NUMBER.values():
        exchange.gate.lock = threading.RLock()
        exchange.gate.closed = "This buffer belongs to the process that this one was forked from."


os.register_at_fork(after_in_child=_close_in_child)


class Exchange:
    """Arguments are already checked. Results are allocated before anything is sent, so running
    out of memory for them leaves the buffer usable."""

    def __init__(self, settings: Settings, rendezvous: Rendezvous, backend: Backend[Any]) -> None:
        self.settings = settings
        self.backend = backend
        self.input: Input | None = None
        self.rendezvous = rendezvous
        self.repeated_plans = 0  # which the device has counted as calls
        self._lifetime = Lifetime(self, backend)
        try:
            self.layouts = Layouts(settings, rendezvous, backend)
            self._protocol = self._connect() if settings.nodes > 1 else OneHop(settings, backend)
        except BaseException:
            self._lifetime.end()
            raise
        self.gate = Gate(settings, backend, self._protocol)
        self.number = next(_NUMBERS)
        _BY_NUMBER[self.number] = self

    def exact_plan(self, routing: Tensor, request: Request) -> tuple[Tables, Counts]:
        planner, protocol = self.backend.planner, self._protocol
        with Turn(self.gate, Operation.PLAN):
            while True:
                layout = self.layouts.latest
                tables, routing = planner.new_tables(request, layout), routing.contiguous()
                self.gate.unfinished = signature = sign_plan(False, layout.max_tokens, layout.top_k)
                protocol.publish(signature, tables, routing)
                counts = planner.count(tables)
                demand = planner.demand(tables)
                self.gate.raise_if_unusable()
                fits = demand.bad_rank < 0 and layout.holds(demand.tokens, demand.top_k)
                if fits:
                    planner.fill(tables)
                    protocol.schedule(tables, demand)
                protocol.done()
                self.gate.unfinished = 0
                if fits:
                    return tables, counts
                if demand.bad_rank >= 0:
                    raise bad_id_error(demand.bad_rank, demand.bad_id, self.settings)
                self.repeated_plans += 1
                with self.gate.meeting("plan (growing the buffer)", signature):
                    self.layouts.grow(demand)

    def static_plan(self, routing: Tensor, request: Request) -> tuple[Tables, Counts, Tensor]:
        """Also returns the tables packed."""
        planner, protocol, layout = self.backend.planner, self._protocol, self.layouts.first
        with Turn(self.gate, Operation.STATIC_PLAN):
            tables, routing = planner.new_tables(request, layout), routing.contiguous()
            self.gate.unfinished = sign_plan(True, layout.max_tokens, layout.top_k)
            protocol.publish(self.gate.unfinished, tables, routing)
            counts = planner.count(tables)
            protocol.schedule(tables, None)
            protocol.done()
            self.gate.unfinished = 0
            return tables, counts, planner.pack(tables)

    def unpack(self, packed: Tensor, request: Request) -> Tables:
        self.gate.raise_if_unusable()
        tables: Tables = self.backend.planner.unpack(packed, request, self.layouts.first)
        self._protocol.schedule(tables, None)
        return tables

    def input_tensor(self, tokens: int) -> Tensor:
        with Turn(self.gate, Operation.INPUT_TENSOR):
            if self.input is None:
                self.input = Input(self.settings, self.backend, self.layouts.first)
                self._lifetime.lend(self.input.storage)
            if self.input.is_shared:
                self.backend.barrier.lend(Operation.INPUT_TENSOR)
            return self.input.lend(tokens)

    def dispatch(
        self, operation: Operation, tables: Tables, x: Tensor, probs: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        with Turn(self.gate, operation, tables):
            cargo = _load(self.backend.allocator(), tables, x, probs, x.dtype)
            cargo.quantises = operation is Operation.DISPATCH_FP8
            cargo.is_forward = operation is not Operation.COMBINE_BACKWARD
            self._send(sign(operation, x, probs), tables, cargo)
        return cargo.rows, cargo.row_probs

    def dispatch_weighted(
        self, tables: Tables, x: Tensor, weights: Tensor, saved_rows: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The backward pass of a weighted combine; the weights' gradient needs `saved_rows`."""
        with Turn(self.gate, Operation.COMBINE_BACKWARD, tables):
            cargo = _load(self.backend.allocator(), tables, x, None, x.dtype)
            cargo.weights, cargo.is_forward = weights.contiguous(), False
            if saved_rows is not None:
                cargo.saved_rows = _dense_rows(saved_rows)
                cargo.dots = weights.new_empty(tables.num_rows)
            self._send(sign(Operation.COMBINE_BACKWARD, x, None), tables, cargo)
        return cargo.rows, cargo.dots

    def dispatch_quantized(
        self, tables: Tables, x: Tensor, probs: Tensor | None, scales: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        with Turn(self.gate, Operation.DISPATCH_QUANTIZED, tables):
            signature = sign(Operation.DISPATCH_QUANTIZED, x, probs, scales)
            new = self.backend.allocator()
            if scales is None:
                cargo = _load(new, tables, x, probs, torch.float8_e4m3fn)
                blocks = ceil_div(x.shape[1], BLOCK_VALUES)
                row_scales = new((tables.num_rows, blocks), (blocks or 1, 1), torch.float32)
                cargo.quantises, cargo.row_scales = True, row_scales
                self._send(signature, tables, cargo)
            else:
                cargo = _load(new, tables, x, probs, x.dtype)
                row_scales = scales.new_empty(tables.num_rows, scales.shape[1])
                cargo.scales, cargo.row_scales = _dense_rows(scales), row_scales
                self._send(signature, tables, *cargo.split(widest_token(self.settings)))
        return cargo.rows, row_scales, cargo.row_probs

    def combine(
        self,
        operation: Operation,
        tables: Tables,
        rows: Tensor,
        weights: Tensor | None,
        row_probs: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        with Turn(self.gate, operation, tables):
            y = rows.new_empty(tables.request.tokens, rows.shape[1])
            probs = None if row_probs is None else row_probs.new_empty(tables.request.routing_shape)
            rows, weights, row_probs = _dense_rows(rows), _dense(weights), _dense(row_probs)
            self.gate.unfinished = signature = sign(operation, rows, row_probs)
            self._protocol.combine(signature, tables, rows, weights, row_probs, y, probs)
            self.gate.unfinished = 0
        return y, probs

    def close(self) -> None:
        with self.gate.lock:
            self.gate.closed = "This buffer is closed."
            self.input = None
            self._lifetime.end()

    def _connect(self) -> Hops:
        settings, backend = self.settings, self.backend
        control = backend.view(backend.windows.address(settings.position), CONTROL_BYTES)
        # An attempt that is given up on may still try its transfer there.
        self._lifetime.lend(control.untyped_storage())
        self._lifetime.rail = rail = Rail(settings, self.rendezvous, backend.failure, control)
        self._lifetime.lend(None)
        return TwoHops(settings, backend, rail)

    def _send(self, signature: int, tables: Tables, *cargoes: Cargo) -> None:
        if self.input:
            self.input.take_back(cargoes)
        self.gate.unfinished = signature
        for cargo in cargoes:
            self._protocol.dispatch(signature, tables, cargo)
        self.gate.unfinished = 0


def _load(
    new: Allocate, tables: Tables, x: Tensor, probs: Tensor | None, dtype: torch.dtype
) -> Cargo:
    width = x.shape[1]
    rows = new((tables.num_rows, width), (width or 1, 1), dtype)
    if probs is None:
        return Cargo(_dense_rows(x), rows)
    row_probs = new((tables.num_rows,), (1,), probs.dtype)
    return Cargo(_dense_rows(x), rows, probs.contiguous(), row_probs)


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _dense_rows(matrix: Tensor) -> Tensor:
    """The movers take any distance between rows, but none within one."""
    return matrix if matrix.stride()[1] == 1 else matrix.contiguous()
