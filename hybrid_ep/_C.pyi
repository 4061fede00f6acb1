"""The CUDA extension (csrc/bindings.cpp). Addresses are ints, and 0 is null.

A tuple holds the fields of the C++ struct of the same name, in order.
"""

from typing import TypeAlias

MAX_NODE_SIZE: int
MAX_NODES: int
NOTE_BYTES: int
WINDOW_STRIDE: int
CONTROL_BYTES: int
FAILED_OFFSET: int
COUNTERS_BYTES: int
FAILURE_BYTES: int
NEWS_WORDS: int
BLOCK_VALUES: int

_Table: TypeAlias = tuple[int, int, int, int, int]
_Matrix: TypeAlias = tuple[int, int]
_Weights: TypeAlias = tuple[int, int]
_Padding: TypeAlias = tuple[int, int, int, int]
_Guard: TypeAlias = tuple[int, ...]
_Probs: TypeAlias = tuple[int, ...]  # empty for none
_Routing: TypeAlias = tuple[int, ...]  # empty for none
_Letters: TypeAlias = tuple[int, int]
_Fields: TypeAlias = tuple[int, ...]  # the rest of a kernel's struct
_BarrierSetup: TypeAlias = tuple[int, ...]  # BarrierParams less signature and plan

class CudaError(OSError): ...

class Memory:
    def __init__(self, device: int, /) -> None: ...
    @property
    def granularity(self) -> int: ...
    def reserve(self, nbytes: int, /) -> int: ...
    def unreserve(self, address: int, nbytes: int, /) -> None: ...
    def create(self, address: int, nbytes: int, shared: bool, /) -> int: ...
    def create_on_host(self, address: int, nbytes: int, /) -> None: ...
    def attach(self, address: int, nbytes: int, descriptor: int, /) -> None: ...
    def create_on_fabric(self, address: int, nbytes: int, /) -> bytes: ...
    def attach_from_fabric(self, address: int, nbytes: int, handle: bytes, /) -> None: ...
    def unmap(self, address: int, nbytes: int, /) -> None: ...
    def write(self, address: int, data: bytes, /) -> None: ...
    def read(self, address: int, nbytes: int, /) -> bytes: ...

def count_interrupts(address: int, /) -> None: ...
def planning_bytes(ranks: int, experts: int, routes: int, rounds: int, /) -> int: ...
def letter_bytes(rounds: int, round_tokens: int, width: int, /) -> int: ...

class PlanContext:
    def __init__(self, fields: _Fields, region: tuple[int, int, int, int, int], /) -> None: ...

class Queue:
    bulk: bool  # stays False on a card without bulk copies
    @property
    def was_captured(self) -> bool: ...
    def __init__(self, device: int, sms: int, early: bool, /) -> None: ...
    def begin(self, stream: int, /) -> bool: ...
    def end(self) -> None: ...
    def idle(self) -> bool: ...
    def wait_done(self, setup: _BarrierSetup, signature: int, plan: int, /) -> None: ...
    def ready(self, setup: _BarrierSetup, signature: int, plan: int, /) -> None: ...
    def lend(self, setup: _BarrierSetup, signature: int, plan: int, /) -> None: ...
    def done(self, setup: _BarrierSetup, signature: int, spans: _Fields, /) -> None: ...
    def leave(self, setup: _BarrierSetup, signature: int, plan: int, /) -> None: ...
    def rest(self, setup: _BarrierSetup, network_bytes: int, /) -> None: ...
    def write_notes(
        self, setup: _BarrierSetup, signature: int, plan: int, notes: int, /
    ) -> None: ...
    def compare_notes(
        self, setup: _BarrierSetup, signature: int, plan: int, notes: int, /
    ) -> None: ...
    def split_routes(
        self, context: PlanContext, routing: _Routing, letters: _Letters, fields: _Fields, /
    ) -> None: ...
    def join_routes(
        self, context: PlanContext, sent: _Letters, received: _Letters, fields: _Fields, /
    ) -> None: ...
    def mark_rounds(
        self, context: PlanContext, received: _Letters, width: int, is_static: bool, /
    ) -> None: ...
    def publish_routes(
        self, context: PlanContext, routing: _Routing, fields: _Fields, /
    ) -> None: ...
    def count_rows(
        self, context: PlanContext, routing: _Routing, publish: _Fields, count: _Fields, /
    ) -> None: ...
    def fill_tables(self, context: PlanContext, fields: _Fields, /) -> None: ...
    def complete_plan(
        self,
        context: PlanContext,
        routing: _Routing,
        publish: _Fields,
        count: _Fields,
        fill: _Fields,
        /,
    ) -> None: ...
    def await_news(self, address: int, ticket: int, words: int, failure: int, /) -> bool: ...
    def scatter_rows(
        self,
        table: _Table,
        local: _Matrix,
        windows: _Matrix,
        out: _Matrix,
        row_bytes: int,
        padding: _Padding,
        probs: _Probs,
        guard: _Guard,
        /,
    ) -> None: ...
    def scatter_rows_fp8(
        self,
        table: _Table,
        local: _Matrix,
        windows: _Matrix,
        out: _Matrix,
        row_bytes: int,
        padding: _Padding,
        probs: _Probs,
        guard: _Guard,
        fields: _Fields,
        /,
    ) -> None: ...
    def scatter_rows_weighted(
        self,
        table: _Table,
        local: _Matrix,
        windows: _Matrix,
        out: _Matrix,
        row_bytes: int,
        padding: _Padding,
        guard: _Guard,
        row_type: int,
        weights: _Weights,
        rows: _Matrix,
        dots: _Weights,
        /,
    ) -> None: ...
    def sum_rows(
        self,
        table: _Table,
        rows: _Matrix,
        slots: _Matrix,
        local: _Matrix,
        windows: _Matrix,
        row_bytes: int,
        row_type: int,
        weights: _Weights,
        probs: _Probs,
        guard: _Guard,
        /,
    ) -> None: ...
