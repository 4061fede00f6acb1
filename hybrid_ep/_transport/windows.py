"""The windows of a node's ranks, mapped side by side at addresses that never change."""

import contextlib
import itertools
import resource
import threading
from collections.abc import Callable, Iterator

from .._core.errors import HybridEPError
from .._core.layout import round_up
from .._core.limits import HEADER_BYTES, WINDOW_STRIDE
from .ipc import Memory, Sharing
from .rendezvous import Rendezvous


class Windows:
    """The window of local rank r starts at `base + r * WINDOW_STRIDE`.

    Growing maps more memory behind what is there. Nothing moves and nothing is freed, so kernels
    in flight, earlier plans and captured graphs are all untouched. Suspending frees the memory and
    keeps the addresses.
    """

    def __init__(self, memory: Memory, local_ranks: int, *, fabric: bool = False) -> None:
        self._memory = memory
        self._local_ranks = local_ranks
        self._fabric = fabric
        self._extents: list[int] = []  # the size of each allocation of a window, in order
        self._header = bytes(HEADER_BYTES)  # what a window starts with
        self._suspended_nbytes = 0
        self._notice: tuple[int, bytes] | None = None
        self._mapping = threading.RLock()  # keeps the headers mapped while a notice is written
        self.nbytes = 0
        self.local = LocalAllocation(memory)
        try:
            self.base = memory.reserve(local_ranks * WINDOW_STRIDE)
        except OSError as error:
            cap, _ = resource.getrlimit(resource.RLIMIT_AS)
            if cap == resource.RLIM_INFINITY:
                raise
            raise OSError(
                f"a buffer reserves {WINDOW_STRIDE >> 30} GiB of addresses for each of its node's "
                f"{local_ranks} ranks, {local_ranks * WINDOW_STRIDE >> 30} GiB in all, but `ulimit "
                f"-v` allows this process {cap / 2**30:,.0f} GiB ({error}). They are not memory, "
                "so lift that limit: ulimit -v unlimited."
            ) from error

    def is_one_allocation(self, offsets: range) -> bool:
        """Whether they lie in one, or will once the window has grown to hold them."""
        ends = itertools.accumulate(self._extents)
        return not any(offsets.start < end < offsets.stop for end in ends)

    def address(self, local_rank: int, offset: int = 0) -> int:
        return self.base + local_rank * WINDOW_STRIDE + offset

    def read_header(self, local_rank: int) -> bytes:
        """Also while suspended."""
        return (
            self._memory.read(self.address(local_rank), HEADER_BYTES)
            if self.nbytes
            else self._header
        )

    def grow(self, nbytes: int, rendezvous: Rendezvous, during: str) -> None:
        """Collective. Succeeds on every rank of the group, or raises on all and changes nothing."""
        extra = round_up(nbytes, self._memory.granularity) - self.nbytes
        if extra <= 0:
            return
        first = rendezvous.rank - rendezvous.rank % self._local_ranks
        ends = {first + p: self.address(p, self.nbytes) for p in range(self._local_ranks)}
        sharing = Sharing(self._memory, rendezvous, self._fabric, ends, extra)
        try:
            sharing.run(b"" if self.nbytes else self._header, during)
        except BaseException:
            # The others may have succeeded, if this rank was aborted at the last moment.
            if len(sharing.mapped) == self._local_ranks:
                self._deliver()
            sharing.unmap()
            raise
        self._extents.append(extra)
        self.nbytes += extra
        self.deliver()

    @contextlib.contextmanager
    def larger(
        self, local_rank: int, nbytes: int, rendezvous: Rendezvous, during: str
    ) -> Iterator[Callable[[], None]]:
        """As `grow`, once the whole node is idle, but for windows of one allocation. The new ones
        lie elsewhere, until the call that this gives puts them in the place of the old."""
        new = Windows(self._memory, self._local_ranks, fabric=self._fabric)

        def replace() -> None:
            with self._mapping:
                self._unmap(keep=0)
                for peer in range(self._local_ranks):
                    self._memory.move(new.address(peer), new.nbytes, self.address(peer))
                self._extents, self.nbytes, new._extents = new._extents, new.nbytes, []

        try:
            new._header = self.read_header(local_rank)
            new.grow(nbytes, rendezvous, during)
            yield replace
        finally:
            new.release()

    def suspend(self, local_rank: int, keep: int) -> None:
        """Once the whole node is idle. The allocations of the first `keep` bytes stay mapped. The
        header waits on the host, since plans are known by its epoch."""
        self._header, self._suspended_nbytes = self.read_header(local_rank), self.nbytes
        self._unmap(keep)
        self.local.unmap()

    def resume(self, rendezvous: Rendezvous) -> None:
        """As `grow`."""
        problem = None
        try:
            self.local.map()
        except HybridEPError as error:
            problem = f"{rendezvous.name} {error}"
        try:
            rendezvous.all_gather_status(problem, "resume")
            self.grow(self._suspended_nbytes, rendezvous, "resume")
        except BaseException:
            self.local.unmap()
            raise

    def write_header(self, local_rank: int, offset: int, data: bytes) -> None:
        self._memory.write(self.address(local_rank, offset), data)

    def post(self, offset: int, data: bytes) -> None:
        """From any thread: a notice for every header. It is written by `deliver`, or at the latest
        before the windows are unmapped."""
        self._notice = offset, data

    def deliver(self) -> None:
        """From any thread."""
        with self._mapping:
            if self.nbytes:
                self._deliver()

    def _deliver(self) -> None:
        with self._mapping:
            if (notice := self._notice) is not None:
                # After a CUDA fault, peers can only time out.
                with contextlib.suppress(OSError):
                    for local_rank in range(self._local_ranks):
                        self.write_header(local_rank, *notice)
                self._notice = None

    def release(self) -> None:
        self._unmap(keep=0)
        self.local.release()
        self._memory.unreserve(self.base, self._local_ranks * WINDOW_STRIDE)

    def _unmap(self, keep: int) -> None:
        with self._mapping:
            self.deliver()
            while self._extents and self.nbytes - self._extents[-1] >= keep:
                extent = self._extents.pop()
                self.nbytes -= extent
                for local_rank in range(self._local_ranks):
                    self._memory.unmap(self.address(local_rank, self.nbytes), extent)


class LocalAllocation:
    """Memory that no peer maps, and that a rank may add at any time. It too keeps its address."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._address = self._reserved = 0
        self.nbytes = 0

    def open(self, nbytes: int) -> int:
        """Returns the address. Always for the same size."""
        if not self._reserved:
            reserved = round_up(max(1, nbytes), self._memory.granularity)
            self._address, self._reserved = self._memory.reserve(reserved), reserved
        self.map()
        return self._address

    def map(self) -> None:
        if self.nbytes == self._reserved:
            return
        try:
            self._memory.create(self._address, self._reserved, False)
        except OSError as error:
            raise HybridEPError(
                f"could not allocate {self._reserved:,} bytes for the input tensor ({error})."
            ) from error
        except BaseException:  # an interrupt comes as soon as the driver has mapped it
            self._memory.unmap(self._address, self._reserved)
            raise
        self.nbytes = self._reserved

    def unmap(self) -> None:
        if self.nbytes:
            self._memory.unmap(self._address, self.nbytes)
            self.nbytes = 0

    def release(self) -> None:
        self.unmap()
        if self._reserved:
            self._memory.unreserve(self._address, self._reserved)
