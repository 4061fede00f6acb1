"""NCCL's two engines, on a communicator that nobody else uses. csrc/host/network.h moves the bytes.

Torch's process groups are left out of it: they cost several times as much for each call, and one
error in one of them makes torch end every rank of the job.
"""

import os
import time

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _C
from .._core.config import Config
from .._core.layout import ceil_div
from .._core.status import Status
from .._transport.engines import call_off
from .._transport.threads import TICK_SECONDS
from .._transport.windows import Windows

_HOME = "HYBRID_EP_NCCL_HOME"
_GET_NCCL = (
    "Run `pip install --no-deps --target DIR 'nvidia-nccl-cu13>=2.31'` (or cu12), set "
    f"{_HOME}=DIR/nvidia/nccl, and install hybrid-ep again. Torch keeps its own NCCL."
)
# NCCL's makers count 14 GB/s for a channel, so this many fill 800 Gbit/s. Up to 2.28, NCCL would
# give each peer two, however few peers there are.
_CHANNELS = 8


def load_nccl(transport: str) -> _C.Nccl:
    """Raises RuntimeError, with the cure, where this rank cannot have the transport."""
    if transport == "gin" and not _C.GIN_VERSION:
        raise RuntimeError(
            'transport="gin" needs the headers of NCCL 2.31 or later, and hybrid-ep was built '
            f"without them. {_GET_NCCL}"
        )
    home = os.environ.get(_HOME) if transport == "gin" else None
    try:
        nccl = _C.Nccl(os.path.join(home, "lib", "libnccl.so.2") if home else "libnccl.so.2")
    except _C.NcclError as error:
        cure = _GET_NCCL if home else "Put the folder of a libnccl.so.2 on LD_LIBRARY_PATH."
        raise RuntimeError(f"NCCL could not be loaded ({error}). {cure}") from None
    if transport == "gin" and nccl.version < _C.GIN_VERSION:
        raise RuntimeError(
            f'transport="gin" was built for NCCL {version_text(_C.GIN_VERSION)}, but found '
            f"{version_text(nccl.version)}. {_GET_NCCL}"
        )
    return nccl


def version_text(code: int) -> str:
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}"


def count_channels(nodes: int) -> int:
    """For each peer of a rail, or 0 where NCCL's own two are enough."""
    channels = 1 << (ceil_div(_CHANNELS, nodes - 1) - 1).bit_length()
    return channels if channels > 2 else 0


class NcclEngine:
    is_one_sided = False

    def __init__(
        self, nccl: _C.Nccl, native: _C.Backend, config: Config, stores: tuple[dist.Store, ...]
    ) -> None:
        self._nccl, self._native, self._config = nccl, native, config
        self._store: dist.Store | None
        self._store, self._shared_store = stores
        self._communicator = _C.Communicator(nccl, config.node, config.nodes)

    def connect(self, source: Tensor, target: Tensor) -> None:
        self._join(count_channels(self._config.nodes))
        network = _C.SendReceive(self._communicator, self._config.device.index)
        network.try_transfer(source.data_ptr(), target.data_ptr())
        self._native.network = network

    def poll(self) -> str | None:
        return self._communicator.poll() or None

    def abort(self) -> None:
        if self._store is not None:
            call_off(self._shared_store, ["id"])
        self._adopt_thread()
        self._communicator.abort()

    def close(self) -> None:
        # NCCL would wait for the graphs to go, usually until the interpreter is stopping, and a
        # thread that comes back then aborts the process. So such a one is never destroyed.
        if not self._native.was_captured:
            self._adopt_thread()
            self._communicator.close()

    def _join(self, channels: int) -> None:
        assert self._store is not None
        self._adopt_thread()
        if self._config.node == 0:
            self._store.set("id", self._nccl.make_id().hex())
        unique = bytes.fromhex(self._store.get("id").decode())
        self._store = None  # a connection of its own
        self._communicator.join(unique, channels, host_puts=not self.is_one_sided)

    def _adopt_thread(self) -> None:
        """A new thread is on GPU 0, and would leave a context there."""
        torch.cuda.set_device(self._config.device)


class GinEngine(NcclEngine):
    is_one_sided = True

    def __init__(
        self,
        nccl: _C.Nccl,
        native: _C.Backend,
        config: Config,
        stores: tuple[dist.Store, ...],
        windows: Windows,
        status: Status,
    ) -> None:
        super().__init__(nccl, native, config, stores)
        self._windows, self._status = windows, status

    def connect(self, source: Tensor, target: Tensor) -> None:
        self._join(channels=0)
        try:
            self.puts = _C.Puts.open(self._communicator, self._config.device.index)
        except _C.NcclError as error:
            raise RuntimeError(
                f'transport="gin" cannot be had: {error}. It needs RDMA to GPU memory between all '
                "the nodes, and neither NCCL_GIN_ENABLE=0 nor NCCL_CUMEM_ENABLE=0. NCCL_DEBUG=INFO "
                'says more, and transport="nccl" needs none of this'
            ) from None
        self.register()
        self._native.network = self.puts

    def register(self) -> None:
        windows, own = self._windows, self._config.local_rank
        self._adopt_thread()
        handle = self.puts.register_window(windows.address(own), windows.nbytes)
        windows.write_header(own, _C.REGISTRATION_OFFSET, handle.to_bytes(8, "little"))

    def deregister(self) -> None:
        self._adopt_thread()
        self.puts.deregister_window()

    def abort(self) -> None:
        self._stop_kernels()
        super().abort()

    def close(self) -> None:
        self._stop_kernels()  # at exit, a graph's replays may still be queued
        self._adopt_thread()
        try:
            self.puts.close()
        finally:
            self._communicator.close()

    def _stop_kernels(self) -> None:
        """NCCL does not end our waits, and frees what they read. Once a kernel has recorded a
        failure, or if no operation has begun, none touches it again."""
        status = self._status
        status.abort = 1
        time.sleep(TICK_SECONDS)  # which also orders the flag before the reads
        while status.heartbeat and not status.failure:
            time.sleep(TICK_SECONDS)
