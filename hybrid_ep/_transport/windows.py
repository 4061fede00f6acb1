"""The windows of a node's ranks, mapped side by side at addresses that never change."""

from __future__ import annotations

from .._core.errors import HybridEPError
from .._core.layout import CONTROL_BYTES, round_up
from .._core.limits import WINDOW_STRIDE
from .ipc import Memory, Share
from .rendezvous import Rendezvous


class Windows:
    """The window of the rank at position p starts at `base + p * WINDOW_STRIDE`.

    Growing maps more memory behind what is there. Nothing moves and nothing is freed, so kernels
    in flight, earlier plans and captured graphs are all untouched. Suspending frees the memory and
    keeps the addresses.
    """

    def __init__(self, memory: Memory, node_size: int, *, fabric: bool = False) -> None:
        self._memory = memory
        self._node_size = node_size
        self._fabric = fabric
        self._extents: list[int] = []  # the size of each allocation of a window, in order
        self._control = bytes(CONTROL_BYTES)  # what a window starts with
        self._suspended_nbytes = 0
        self.nbytes = 0
        self.annex = Annex(memory)
        self.base = memory.reserve(node_size * WINDOW_STRIDE)

    @property
    def first_nbytes(self) -> int:
        """Of the allocation that each window starts with."""
        return self._extents[0] if self._extents else 0

    def address(self, position: int, offset: int = 0) -> int:
        return self.base + position * WINDOW_STRIDE + offset

    def read_control(self, position: int) -> bytes:
        """Also while suspended."""
        return (
            self._memory.read(self.address(position), CONTROL_BYTES)
            if self.nbytes
            else self._control
        )

    def grow(self, nbytes: int, rendezvous: Rendezvous, during: str) -> None:
        """Collective. Succeeds on every rank of the group, or raises on all and changes nothing."""
        extra = self._shortfall(nbytes)
        if extra <= 0:
            return
        first = rendezvous.rank - rendezvous.rank % self._node_size
        ends = {first + p: self.address(p, self.nbytes) for p in range(self._node_size)}
        share = Share(self._memory, rendezvous, self._fabric, ends, extra)
        try:
            share.run(self._first_bytes(), during)
            rendezvous.settle(next(iter(share.problems.values()), None), during)
        except BaseException:
            share.unmap()
            raise
        self._extents.append(extra)
        self.nbytes += extra

    def grow_alone(self, nbytes: int) -> None:
        """Backs every rank's window with this process's memory, to play a whole node by itself."""
        extra = self._shortfall(nbytes)
        for position in range(self._node_size):
            address = self.address(position, self.nbytes)
            self._memory.create(address, extra, False)
            self._memory.write(address, self._first_bytes())
        self._extents.append(extra)
        self.nbytes += extra

    def suspend(self, position: int, keep_first: bool) -> None:
        """Once the whole node is idle. The control block is kept: plans are known by its epoch."""
        self._control, self._suspended_nbytes = self.read_control(position), self.nbytes
        self._unmap(keep=int(keep_first))
        self.annex.unmap()

    def resume(self, rendezvous: Rendezvous) -> None:
        """As `grow`."""
        problem = None
        try:
            self.annex.map()
        except HybridEPError as error:
            problem = f"rank {rendezvous.rank} {error}"
        try:
            rendezvous.settle(problem, "resume")
            self.grow(self._suspended_nbytes, rendezvous, "resume")
        except BaseException:
            self.annex.unmap()
            raise

    def release(self) -> None:
        self._unmap(keep=0)
        self.annex.release()
        self._memory.unreserve(self.base, self._node_size * WINDOW_STRIDE)

    def _unmap(self, keep: int) -> None:
        while len(self._extents) > keep:
            extent = self._extents.pop()
            self.nbytes -= extent
            for position in range(self._node_size):
                self._memory.unmap(self.address(position, self.nbytes), extent)

    def _shortfall(self, nbytes: int) -> int:
        return round_up(nbytes, self._memory.granularity) - self.nbytes

    def _first_bytes(self) -> bytes:
        return b"" if self.nbytes else self._control


class Annex:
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
        self.nbytes = self._reserved

    def unmap(self) -> None:
        if self.nbytes:
            self._memory.unmap(self._address, self.nbytes)
            self.nbytes = 0

    def release(self) -> None:
        self.unmap()
        if self._reserved:
            self._memory.unreserve(self._address, self._reserved)
