"""A buffer's operations, one at a time: their results and their errors."""

from __future__ import annotations

import copy
import itertools
import threading
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ._backend import Backend
from ._cargo import Cargo
from ._errors import HybridEPError, PeerTimeout
from ._failure import bad_id_error
from ._growth import Layouts
from ._input import Input
from ._layout import BLOCK_VALUES, ceil_div, widest_token
from ._lifetime import Lifetime
from ._network import Rail
from ._one_hop import OneHop
from ._rendezvous import Rendezvous
from ._settings import Settings
from ._signature import Operation, describe, sign, sign_plan
from ._tables import Counts, Request, Tables
from ._two_hops import TwoHops

# A compiled graph can hold a number, but no object.
_BY_NUMBER: WeakValueDictionary[int, Exchange] = WeakValueDictionary()
_NUMBERS = itertools.count()


def find_exchange(number: int) -> Exchange:
    if (exchange := _BY_NUMBER.get(number)) is None:
        raise HybridEPError("The buffer that this graph was compiled with has been dropped.")
    return exchange


class Exchange:
    """Arguments are already checked. Results are allocated before anything is sent, so running
    out of memory for them leaves the buffer usable."""

    def __init__(self, settings: Settings, rendezvous: Rendezvous, backend: Backend[Any]) -> None:
        self.number = next(_NUMBERS)
        _BY_NUMBER[self.number] = self
        self.settings = settings
        self.backend = backend
        self.input: Input | None = None
        self._lock = threading.RLock()
        self._final_error: HybridEPError | None = None
        self._unfinished = 0  # the signature of an operation that peers may be waiting on
        self._lifetime = Lifetime(self, backend)
        try:
            self.layouts = Layouts(settings, rendezvous, backend)
            self._protocol: OneHop | TwoHops = OneHop(settings, backend)
            if settings.nodes > 1:
                rail = Rail(settings, rendezvous, backend.failure, backend.view_window())
                self._lifetime.rail = rail
                self._protocol = TwoHops(settings, backend, rail)
        except BaseException:
            self._lifetime.end()
            raise

    def exact_plan(self, routing: Tensor, request: Request) -> tuple[Tables, Counts]:
        planner, protocol = self.backend.planner, self._protocol
        with _Turn(self, None, host_waits=True):
            while True:
                layout = self.layouts.latest
                tables, routing = planner.new_tables(request, layout), routing.contiguous()
                self._unfinished = sign_plan(False, layout.max_tokens, layout.top_k)
                protocol.publish(self._unfinished, tables, routing)
                counts = planner.count(tables)
                demand = planner.demand(tables)
                self.raise_if_unusable()
                fits = demand.bad_rank < 0 and layout.holds(demand.tokens, demand.top_k)
                if fits:
                    planner.fill(tables)
                    protocol.schedule(tables, demand)
                protocol.done()
                self._unfinished = 0
                if fits:
                    return tables, counts
                if demand.bad_rank >= 0:
                    raise bad_id_error(demand.bad_rank, demand.bad_id, self.settings)
                try:
                    self.layouts.grow(demand)
                except PeerTimeout as error:
                    self._final_error = copy.copy(error)
                    raise

    def static_plan(self, routing: Tensor, request: Request) -> tuple[Tables, Counts, Tensor]:
        """Also returns the tables packed."""
        planner, protocol, layout = self.backend.planner, self._protocol, self.layouts.first
        with _Turn(self, None):
            tables, routing = planner.new_tables(request, layout), routing.contiguous()
            self._unfinished = sign_plan(True, layout.max_tokens, layout.top_k)
            protocol.publish(self._unfinished, tables, routing)
            counts = planner.count(tables)
            protocol.schedule(tables, None)
            protocol.done()
            self._unfinished = 0
            return tables, counts, planner.pack(tables)

    def unpack(self, packed: Tensor, request: Request) -> Tables:
        self.raise_if_unusable()
        tables: Tables = self.backend.planner.unpack(packed, request, self.layouts.first)
        self._protocol.schedule(tables, None)
        return tables

    def input_tensor(self, tokens: int) -> Tensor:
        with _Turn(self, None):
            if self.input is None:
                staging = None
                if self.settings.ranks > 1 and self.settings.nodes == 1:
                    staging = self._lifetime.lend_window()
                    staging = staging[self.layouts.first.staged_offset :]
                self.input = Input(self.settings, staging)
            if self.input.is_shared:
                self.backend.barrier.wait_done(Operation.INPUT_TENSOR)
            return self.input.lend(tokens)

    def dispatch(
        self, operation: Operation, tables: Tables, x: Tensor, probs: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        with _Turn(self, tables):
            cargo = _load(tables, x, probs)
            cargo.quantises = operation is Operation.DISPATCH_FP8
            self._send(sign(operation, x, probs), tables, cargo)
        return cargo.rows, cargo.row_probs

    def dispatch_weighted(
        self, tables: Tables, x: Tensor, weights: Tensor, saved_rows: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The backward pass of a weighted combine; the weights' gradient needs `saved_rows`."""
        with _Turn(self, tables):
            cargo = _load(tables, x, None)
            cargo.weights = weights.contiguous()
            if saved_rows is not None:
                cargo.saved_rows = _dense_rows(saved_rows)
                cargo.dots = weights.new_empty(tables.num_rows)
            self._send(sign(Operation.COMBINE_BACKWARD, x, None), tables, cargo)
        return cargo.rows, cargo.dots

    def dispatch_quantized(
        self, tables: Tables, x: Tensor, probs: Tensor | None, scales: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        with _Turn(self, tables):
            signature = sign(Operation.DISPATCH_QUANTIZED, x, probs, scales)
            if scales is None:
                cargo = _load(tables, x, probs, torch.float8_e4m3fn)
                shape = (tables.num_rows, ceil_div(x.shape[1], BLOCK_VALUES))
                cargo.quantises, row_scales = True, x.new_empty(shape, dtype=torch.float32)
            else:
                cargo = _load(tables, x, probs)
                cargo.scales = _dense_rows(scales)
                row_scales = scales.new_empty((tables.num_rows, scales.shape[1]))
            cargo.row_scales = row_scales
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
        with _Turn(self, tables):
            y = rows.new_empty((tables.request.tokens, rows.shape[1]))
            probs = None if row_probs is None else row_probs.new_empty(tables.request.routing_shape)
            rows, weights, row_probs = _dense_rows(rows), _dense(weights), _dense(row_probs)
            self._unfinished = signature = sign(operation, rows, row_probs)
            self._protocol.combine(signature, tables, rows, weights, row_probs, y, probs)
            self._unfinished = 0
        return y, probs

    def check(self) -> None:
        with self._lock:
            self.raise_if_unusable()
            self.backend.drain()
            self.raise_if_unusable()
            self.backend.misrouting.raise_once(self.settings)

    def close(self) -> None:
        with self._lock:
            self._final_error = HybridEPError("This buffer is closed.")
            self.input = None
            self._lifetime.end()

    def raise_if_unusable(self) -> None:
        if self._final_error is not None:
            raise copy.copy(self._final_error)
        if self.backend.failure.kind:
            raise self._protocol.error()

    def _send(self, signature: int, tables: Tables, *cargoes: Cargo) -> None:
        if self.input:
            self.input.take_back(cargoes)
        self._unfinished = signature
        for cargo in cargoes:
            self._protocol.dispatch(signature, tables, cargo)
        self._unfinished = 0

    def _break_off(self, cause: object) -> None:
        """An exception has ended an operation half way, and this rank is out of step for good."""
        signature, self._unfinished = self._unfinished, 0
        if self.settings.ranks > 1 and not self.backend.failure.kind:
            self._final_error = HybridEPError(
                f"{describe(signature)} was interrupted by {cause!r}, which left rank "
                f"{self.settings.rank} out of step with its peers. Build a new buffer."
            )
            self._protocol.leave(signature)


class _Turn:
    """One operation's sole use of the buffer.

    Dispatch modes see none of it. Selective checkpointing replays torch operations by count, and
    growing the buffer, for one, runs in the forward pass and not in its recomputation.
    """

    __slots__ = ("_exchange", "_hidden", "_host_waits", "_tables")

    def __init__(self, exchange: Exchange, tables: Tables | None, host_waits: bool = False) -> None:
        self._exchange = exchange
        self._host_waits = host_waits
        self._tables = tables

    def __enter__(self) -> None:
        exchange = self._exchange
        exchange._lock.acquire()
        self._hidden: Any = None
        if torch._C._len_torch_dispatch_stack():
            self._hidden = torch._C._DisableTorchDispatch()
            self._hidden.__enter__()
        try:
            exchange.raise_if_unusable()
            exchange.backend.begin(self._tables, self._host_waits)
        except BaseException:
            self._leave()
            raise

    def __exit__(self, _type: object, error: object, _traceback: object) -> None:
        exchange = self._exchange
        try:
            if exchange._unfinished:
                exchange._break_off(error)
            exchange.backend.end()
        finally:
            self._leave()

    def _leave(self) -> None:
        if self._hidden is not None:
            self._hidden.__exit__(None, None, None)
        self._exchange._lock.release()


def _load(
    tables: Tables, x: Tensor, probs: Tensor | None, dtype: torch.dtype | None = None
) -> Cargo:
    rows = x.new_empty((tables.num_rows, x.shape[1]), dtype=dtype)
    if probs is None:
        return Cargo(_dense_rows(x), rows)
    return Cargo(_dense_rows(x), rows, probs.contiguous(), probs.new_empty(tables.num_rows))


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _dense_rows(matrix: Tensor) -> Tensor:
    """The movers take any distance between rows, but none within one."""
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()
