"""Every rank's window, mapped side by side at addresses that never change."""

from __future__ import annotations

import contextlib
import os
from typing import Protocol

from . import _descriptors
from ._errors import PeerTimeout, name_ranks
from ._layout import CONTROL_BYTES, round_up
from ._limits import WINDOW_STRIDE
from ._rendezvous import Rendezvous


class Memory(Protocol):
    """Virtual memory of one kind; see csrc/host/memory.h. Failures are OSError."""

    @property
    def granularity(self) -> int: ...
    def reserve(self, nbytes: int, /) -> int: ...
    def unreserve(self, address: int, nbytes: int, /) -> None: ...
    def create(self, address: int, nbytes: int, shared: bool, /) -> int: ...
    def attach(self, address: int, nbytes: int, descriptor: int, /) -> None: ...
    def unmap(self, address: int, nbytes: int, /) -> None: ...
    def clear(self, address: int, nbytes: int, /) -> None: ...


class Windows:
    """Rank r's window starts at `base + r * WINDOW_STRIDE`.

    Growing maps more memory behind what is there. Nothing moves and nothing is freed, so kernels
    in flight, earlier plans and captured graphs are all untouched.
    """

    def __init__(self, memory: Memory, ranks: int) -> None:
        self._memory = memory
        self._ranks = ranks
        self._mappings: list[tuple[int, int]] = []
        self.nbytes = 0
        self.base = memory.reserve(ranks * WINDOW_STRIDE)

    def address(self, rank: int, offset: int = 0) -> int:
        return self.base + rank * WINDOW_STRIDE + offset

    def grow(self, nbytes: int, rendezvous: Rendezvous, during: str) -> None:
        """Collective. Succeeds on every rank, or raises on every rank and changes nothing."""
        extra = self._shortfall(nbytes)
        if extra <= 0:
            return
        kept = len(self._mappings)
        try:
            self._share(extra, rendezvous, during)
        except BaseException:
            self._unmap_after(kept)
            raise
        self.nbytes += extra

    def grow_alone(self, nbytes: int) -> None:
        """Backs every rank's window with this process's memory, to play a whole group by itself."""
        extra = self._shortfall(nbytes)
        for rank in range(self._ranks):
            self._create(rank, extra, shared=False)
        self.nbytes += extra

    def release(self) -> None:
        self._unmap_after(0)
        self._memory.unreserve(self.base, self._ranks * WINDOW_STRIDE)
        self.nbytes = 0

    def _shortfall(self, nbytes: int) -> int:
        return round_up(nbytes, self._memory.granularity) - self.nbytes

    def _share(self, extra: int, rendezvous: Rendezvous, during: str) -> None:
        rank, alone = rendezvous.rank, rendezvous.ranks == 1
        with contextlib.ExitStack() as stack:
            try:
                descriptor = self._create(rank, extra, shared=not alone)
                if alone:
                    return
                stack.callback(os.close, descriptor)
                inbox = stack.enter_context(contextlib.closing(_descriptors.Inbox()))
            except OSError as error:
                rendezvous.settle(
                    f"could not allocate {extra:,} bytes for its window ({error}). Free some "
                    "memory, or lower max_tokens.",
                    during,
                )
            addresses = rendezvous.settle(None, during, inbox.address)
            rendezvous.settle(
                _give_to_peers(descriptor, rank, addresses, rendezvous.timeout), during
            )
            peers = set(range(self._ranks)) - {rank}
            received = inbox.collect(peers, rendezvous.timeout)
            if missing := peers - received.keys():
                raise PeerTimeout(f"{during}: no window came from {name_ranks(missing)}.", missing)
            rendezvous.settle(self._attach(received, extra), during)

    def _create(self, rank: int, extra: int, *, shared: bool) -> int:
        address = self.address(rank, self.nbytes)
        descriptor = self._memory.create(address, extra, shared)
        self._mappings.append((address, extra))
        if self.nbytes == 0:
            self._memory.clear(address, CONTROL_BYTES)
        return descriptor

    def _attach(self, descriptors: dict[int, int], extra: int) -> str | None:
        for peer, descriptor in descriptors.items():
            address = self.address(peer, self.nbytes)
            try:
                self._memory.attach(address, extra, descriptor)
            except OSError as error:
                return (
                    f"cannot map the memory of rank {peer} ({error}). Every card of the group "
                    "needs peer access to every other: see `nvidia-smi topo -p2p r`."
                )
            self._mappings.append((address, extra))
        return None

    def _unmap_after(self, kept: int) -> None:
        while len(self._mappings) > kept:
            self._memory.unmap(*self._mappings.pop())


def _give_to_peers(
    descriptor: int, rank: int, addresses: list[_descriptors.Address], timeout: float
) -> str | None:
    for peer, address in enumerate(addresses):
        try:
            if peer != rank:
                _descriptors.give(descriptor, rank, address, timeout)
        except OSError as error:
            return (
                f"cannot reach rank {peer} ({error}). This release needs the whole group on one "
                "host, in one network namespace, run by one user."
            )
    return None
