"""The CUDA extension: csrc/bindings/module.cpp. csrc/host/backend.h describes the back end."""

from collections.abc import Callable

from torch import Tensor

from ._core.config import Config
from ._core.layout import Round, WindowSizes
from ._core.payload import Payload, Reduction
from ._core.tables import Counts, Request, Tables
from ._cuda.tables import TableSpace

STATUS_OFFSET: int
MISROUTING_OFFSET: int
COUNTERS_OFFSET: int
HANDSHAKES_OFFSET: int
HANDSHAKE_BYTES: int
MAX_LOCAL_RANKS: int
MAX_NODES: int
WINDOW_STRIDE: int
HEADER_BYTES: int
BLOCK_VALUES: int
COUNTERS_BYTES: int
STATUS_BYTES: int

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

def pinned_bytes(config: Config) -> int: ...

class WindowLayout:
    nbytes: int
    staged: int
    transfers: tuple[int, int]
    table_words: list[int]
    metadata_bytes: int
    def __init__(self, config: Config, sizes: WindowSizes) -> None: ...

class RequiredSize:
    tokens: int
    top_k: int
    bad_rank: int
    bad_id: int

class PlanTables:
    is_filled: bool
    num_rows: int
    tokens_received: int
    split_sizes: list[int]
    required: RequiredSize
    def __init__(
        self, layout: WindowLayout, request: Request, memory: Tensor, space: TableSpace
    ) -> None: ...

class Backend:
    before_step: Callable[[str], object] | None
    keeps_statistics: bool
    tma: bool
    was_captured: bool
    def __init__(
        self,
        config: Config,
        *,
        device: int,
        windows: int,
        pinned: Tensor,
        interrupts: Tensor | None,
        sms: int,
        pdl: bool,
        on_wait: Callable[[], None],
    ) -> None: ...
    def plan(
        self,
        stream: int,
        signature: int,
        layout: WindowLayout,
        request: Request,
        routing: Tensor,
        memory: Tensor,
        space: TableSpace,
        counts: Counts,
        allocate: Callable[[int], Tensor] | None,
    ) -> PlanTables: ...
    def dispatch(
        self, stream: int, signature: int, tables: PlanTables, payload: Payload
    ) -> None: ...
    def combine(
        self, stream: int, signature: int, tables: PlanTables, reduction: Reduction
    ) -> None: ...
    def is_capturing(self, stream: int) -> bool: ...
    def idle(self) -> bool: ...
    def begin(self, stream: int) -> bool: ...
    def end(self) -> None: ...
    def wait_done(self, signature: int) -> None: ...
    def ready(self, signature: int, tables: Tables | None) -> None: ...
    def done(self) -> None: ...
    def acquire_input(self, signature: int) -> None: ...
    def leave(self, signature: int) -> None: ...
    def write_handshake(self, signature: int, tables: Tables | None) -> None: ...
    def check_handshake(self, signature: int, tables: Tables | None) -> None: ...
    def end_operation(self, network_bytes: int) -> None: ...
    def publish_routes(self, tables: PlanTables, routing: Tensor) -> None: ...
    def split_routes(self, tables: PlanTables, routing: Tensor, metadata: Tensor) -> None: ...
    def join_routes(
        self,
        tables: PlanTables,
        sent: Tensor,
        received: Tensor,
        forwarded: Tensor,
        round_counts: Tensor | None,
    ) -> None: ...
    def complete_plan(
        self, tables: PlanTables, counts: Counts, allocate: Callable[[int], Tensor]
    ) -> None: ...
    def stage(
        self, tables: Tables, payload: Payload, this: Round | None = None, pitch: int = 0
    ) -> None: ...
    def pull(
        self, tables: Tables, payload: Payload, this: Round | None = None, pitch: int = 0
    ) -> None: ...
    def push(
        self, tables: Tables, reduction: Reduction, this: Round | None = None, pitch: int = 0
    ) -> None: ...
    def sum_slots(
        self, tables: Tables, reduction: Reduction, this: Round | None = None, pitch: int = 0
    ) -> None: ...
    def sum_nodes(self, tables: Tables, reduction: Reduction, this: Round, pitch: int) -> None: ...
    def transfer_offsets(self, tables: Tables, this: Round, pitch: int) -> tuple[int, int]: ...
