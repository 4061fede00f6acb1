"""The windows of a node's ranks, mapped side by side at addresses that never change."""

from __future__ import annotations

from ._layout import CONTROL_BYTES, round_up
from ._limits import WINDOW_STRIDE
from ._rendezvous import Rendezvous
from ._sharing import Memory, Share


class Windows:
    """The window of the rank at position p starts at `base + p * WINDOW_STRIDE`.

    Growing maps more memory behind what is there. Nothing moves and nothing is freed, so kernels
    in flight, earlier plans and captured graphs are all untouched.
    """

    def __init__(self, memory: Memory, node_size: int, *, fabric: bool = False) -> None:
        self._memory = memory
        self._node_size = node_size
        self._fabric = fabric
        self._mappings: list[tuple[int, int]] = []
        self.nbytes = 0
        self.base = memory.reserve(node_size * WINDOW_STRIDE)

    @property
    def first_nbytes(self) -> int:
        """Of the allocation that each window started with."""
        return self._mappings[0][1] if self._mappings else 0

    def address(self, position: int, offset: int = 0) -> int:
        return self.base + position * WINDOW_STRIDE + offset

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
        self._mappings += [(address, extra) for address in ends.values()]
        self.nbytes += extra

    def grow_alone(self, nbytes: int) -> None:
        """Backs every rank's window with this process's memory, to play a whole node by itself."""
        extra = self._shortfall(nbytes)
        for position in range(self._node_size):
            address = self.address(position, self.nbytes)
            self._memory.create(address, extra, False)
            self._mappings.append((address, extra))
            self._memory.write(address, self._first_bytes())
        self.nbytes += extra

    def release(self) -> None:
        while self._mappings:
            self._memory.unmap(*self._mappings.pop())
        self._memory.unreserve(self.base, self._node_size * WINDOW_STRIDE)
        self.nbytes = 0

    def _shortfall(self, nbytes: int) -> int:
        return round_up(nbytes, self._memory.granularity) - self.nbytes

    def _first_bytes(self) -> bytes:
        return bytes(0 if self.nbytes else CONTROL_BYTES)
