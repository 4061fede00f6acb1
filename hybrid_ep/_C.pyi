"""The CUDA extension: csrc/bindings/module.cpp. csrc/host/backend.h describes the back end."""

from collections.abc import Callable, Sequence
from io import FileIO

from torch import Tensor

from ._core.config import Config
from ._core.layout import WindowSizes
from ._core.payload import Payload, Reduction, Replication
from ._core.steps import Step
from ._core.tables import Counts, Request
from ._cuda.tables import TableSpace

STATUS_OFFSET: int
MISROUTING_OFFSET: int
ABORTED_OFFSET: int
COUNTERS_OFFSET: int
HISTORY_OFFSET: int
HANDSHAKES_OFFSET: int
HANDSHAKE_BYTES: int
REGISTRATION_OFFSET: int
GIN_VERSION: int
MAX_LOCAL_RANKS: int
MAX_NODES: int
WINDOW_STRIDE: int
HEADER_BYTES: int
SLICES: int
CHUNK_BYTES: int
BLOCK_VALUES: int
REPLICA_PIECE_BYTES: int
MAX_LISTED_EXPERTS: int
COUNTERS_BYTES: int
HISTORY_BYTES: int
STATUS_BYTES: int

class CudaError(OSError): ...
class NcclError(RuntimeError): ...

class Memory:
    def __init__(self, device: int, /) -> None: ...
    @property
    def granularity(self) -> int: ...
    def reserve(self, nbytes: int, /) -> int: ...
    def unreserve(self, address: int, nbytes: int, /) -> None: ...
    def create(self, address: int, nbytes: int, shared: bool, /) -> FileIO | None: ...
    def create_on_host(self, address: int, nbytes: int, shared: bool, /) -> FileIO | None: ...
    def attach(self, address: int, nbytes: int, descriptor: int, /) -> None: ...
    def create_on_fabric(self, address: int, nbytes: int, /) -> bytes: ...
    def attach_from_fabric(self, address: int, nbytes: int, handle: bytes, /) -> None: ...
    def unmap(self, address: int, nbytes: int, /) -> None: ...
    def move(self, address: int, nbytes: int, target: int, /) -> None: ...
    def write(self, address: int, data: bytes, /) -> None: ...
    def read(self, address: int, nbytes: int, /) -> bytes: ...

def pinned_bytes(config: Config) -> int: ...

class WindowLayout:
    nbytes: int
    staged: int
    replica_pitch: int
    transfers: tuple[int, int]
    table_words: list[int]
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

class Nccl:
    version: int
    def __init__(self, path: str) -> None: ...
    def make_id(self) -> bytes: ...

class Communicator:
    def __init__(self, nccl: Nccl, rank: int, ranks: int) -> None: ...
    def join(self, id: bytes, channels: int, host_puts: bool) -> None: ...
    def poll(self) -> str: ...
    def abort(self) -> None: ...
    def close(self) -> None: ...

class Network: ...

class SendReceive(Network):
    def __init__(self, communicator: Communicator, device: int) -> None: ...
    def try_transfer(self, source: int, target: int) -> None: ...

class Puts(Network):
    kind: str
    @staticmethod
    def open(communicator: Communicator, device: int) -> Puts: ...
    def register_window(self, address: int, nbytes: int) -> int: ...
    def deregister_window(self) -> None: ...
    def close(self) -> None: ...

class Program:
    def __init__(self, steps: Sequence[Step], rounds: int) -> None: ...

class Backend:
    network: Network | None
    before_step: Callable[[str], object] | None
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
    def replicate(
        self, stream: int, signature: int, tables: PlanTables, moved: Replication, passes: int
    ) -> None: ...
    def plan_between(
        self,
        stream: int,
        signature: int,
        program: Program,
        tables: PlanTables,
        routing: Tensor,
        forwarded: Tensor,
        round_counts: Tensor | None,
        counts: Counts,
        allocate: Callable[[int], Tensor] | None,
    ) -> None: ...
    def dispatch_between(
        self,
        stream: int,
        signature: int,
        program: Program,
        tables: PlanTables,
        payload: Payload,
        pitch: int,
    ) -> None: ...
    def combine_between(
        self,
        stream: int,
        signature: int,
        program: Program,
        tables: PlanTables,
        reduction: Reduction,
        pitch: int,
    ) -> None: ...
    def replicate_between(
        self, stream: int, signature: int, program: Program, tables: PlanTables, moved: Replication
    ) -> None: ...
    def list_parts(
        self, tables: PlanTables, round: int, pitch: int
    ) -> list[list[tuple[int, int]]]: ...
    def meet(self, stream: int, signature: int) -> None: ...
    def acquire_input(self, stream: int, signature: int, is_shared: bool) -> None: ...
    def leave(self, stream: int, signature: int) -> None: ...
    def is_capturing(self, stream: int) -> bool: ...
    def keep_statistics(self, on: bool) -> None: ...
    def simulate(self) -> None: ...
    def stress(self, chunk_bytes: int, jitter_ns: int = 0, stall_ns: int = 0) -> None: ...
    def idle(self) -> bool: ...
