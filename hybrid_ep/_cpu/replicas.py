"""One pass of `replicate`, or of its gradients' return, as csrc/kernels/replicate.cu makes it."""

import itertools

import torch
from torch import Tensor

from .._core.config import Config
from .._core.layout import REPLICA_PIECE_BYTES, ceil_div
from .._core.payload import Replication
from .._core.tables import Tables
from .._transport.windows import Windows
from .balance import Replica
from .memory import view
from .rows import as_bytes, widen
from .schedule import Chunk


class Pass:
    """Its tokens are pieces of the experts. A replica passes through the window of its own rank."""

    def __init__(
        self, config: Config, windows: Windows, tables: Tables, moved: Replication, number: int
    ) -> None:
        self._windows, self._layout, self._moved = windows, tables.layout, moved
        self._own = config.local_rank
        self._start = number * tables.layout.replica_pitch
        self._nbytes = min(tables.layout.replica_pitch, moved.nbytes - self._start)
        self._slots = as_bytes(moved.replicas)[:, self._start : self._start + self._nbytes]
        self.pieces = ceil_div(self._nbytes, REPLICA_PIECE_BYTES)
        self._share = share = config.local_experts
        replicas: list[Replica] = tables.indices.replicas
        used = {replica.slot for replica in replicas if replica.local_rank == self._own}
        self._unused = [slot for slot in range(config.spare_experts) if slot not in used]
        moving = range(moved.first_expert, moved.first_expert + len(moved.experts))
        replicas = [replica for replica in replicas if replica.expert % share in moving]
        self._lent = [replica for replica in replicas if replica.expert // share == self._own]
        self._borrowed = [replica for replica in replicas if replica.local_rank == self._own]

    def write(self, chunk: Chunk) -> None:
        part = self._part(chunk)
        if self._moved.returns:
            for replica in self._borrowed:
                self._window(replica)[part] = self._slots[replica.slot, part]
        else:
            for replica in self._lent:
                self._window(replica)[part] = self._expert(replica.expert)[part]

    def read(self, chunk: Chunk) -> None:
        part, dtype = self._part(chunk), self._moved.replicas.dtype
        if not self._moved.returns:
            for replica in self._borrowed:
                self._slots[replica.slot, part] = self._window(replica)[part]
            self._slots[self._unused, part] = 0
        elif part.start < part.stop:
            for expert, replicas in itertools.groupby(self._lent, lambda replica: replica.expert):
                total = sum(widen(self._window(replica)[part].view(dtype)) for replica in replicas)
                gradient = self._expert(expert)[part].view(dtype)
                gradient.copy_(total + widen(gradient))

    def _part(self, chunk: Chunk) -> slice:
        pieces = chunk.tokens(self.pieces)
        ends = (REPLICA_PIECE_BYTES * count for count in (pieces.start, pieces.stop))
        return slice(*(min(self._nbytes, end) for end in ends))

    def _window(self, replica: Replica) -> Tensor:
        offset = self._layout.offsets.replicas + replica.slot * self._layout.replica_pitch
        return view(self._windows.address(replica.local_rank, offset), torch.uint8, self._nbytes)

    def _expert(self, expert: int) -> Tensor:
        address = self._moved.experts[expert % self._share - self._moved.first_expert]
        return view(address + self._start, torch.uint8, self._nbytes)
