"""Mapping one new allocation of each rank into the others: by file descriptor, or over a fabric."""

import contextlib
import os
from dataclasses import dataclass, field
from typing import Any, Protocol

from .._core.errors import PeerTimeout, name_ranks
from . import file_descriptors
from .rendezvous import Rendezvous


class Memory(Protocol):
    """Virtual memory of one kind; see csrc/host/memory.h. Failures are OSError."""

    @property
    def granularity(self) -> int: ...
    def reserve(self, nbytes: int, /) -> int: ...
    def unreserve(self, address: int, nbytes: int, /) -> None: ...
    def create(self, address: int, nbytes: int, shared: bool, /) -> int: ...
    def attach(self, address: int, nbytes: int, descriptor: int, /) -> None: ...
    def create_on_fabric(self, address: int, nbytes: int, /) -> bytes: ...
    def attach_from_fabric(self, address: int, nbytes: int, handle: bytes, /) -> None: ...
    def unmap(self, address: int, nbytes: int, /) -> None: ...
    def write(self, address: int, data: bytes, /) -> None: ...
    def read(self, address: int, nbytes: int, /) -> bytes: ...


@dataclass
class Sharing:
    """What is mapped is the caller's to unmap, even if `run` raises. The caller must also meet the
    group afterwards: no rank may let go of its memory before the others have had their try."""

    memory: Memory
    rendezvous: Rendezvous
    fabric: bool
    addresses: dict[int, int]  # where to map each rank's allocation, this rank's included
    nbytes: int
    mapped: list[int] = field(default_factory=list)  # ranks
    problems: dict[int, str] = field(default_factory=dict)  # why not, for the others

    def run(self, first_bytes: bytes, during: str) -> None:
        """Collective. This rank's allocation starts with `first_bytes`."""
        rank = self.rendezvous.rank
        with contextlib.ExitStack() as self._cleanup:
            problem = offer = None
            try:
                offer = self._create()
                self.memory.write(self.addresses[rank], first_bytes)
            except OSError as error:
                problem = (
                    f"rank {rank} could not allocate {self.nbytes:,} bytes for its window "
                    f"({error}). Free some memory, or lower max_tokens."
                )
            group = self.rendezvous.all_gather([problem, offer], during)
            offers = {}
            for peer in self.addresses:
                if reason := problem or group[peer][0]:
                    self.problems[peer] = reason
                elif peer != rank:
                    offers[peer] = group[peer][1]
            handles = offers if self.fabric else self._swap_descriptors(offers, during)
            for peer, handle in handles.items():
                self._attach(peer, handle)

    def unmap(self) -> None:
        while self.mapped:
            self.memory.unmap(self.addresses[self.mapped.pop()], self.nbytes)

    def _create(self) -> Any:
        """Returns what a peer needs from the store."""
        rank, shared = self.rendezvous.rank, len(self.addresses) > 1
        if self.fabric and shared:
            handle = self.memory.create_on_fabric(self.addresses[rank], self.nbytes)
            self.mapped.append(rank)
            return handle.hex()
        self._descriptor = self.memory.create(self.addresses[rank], self.nbytes, shared)
        self.mapped.append(rank)
        if not shared:
            return None
        self._cleanup.callback(os.close, self._descriptor)
        self._inbox = self._cleanup.enter_context(contextlib.closing(file_descriptors.Inbox()))
        return self._inbox.address

    def _swap_descriptors(
        self, inboxes: dict[int, file_descriptors.Address], during: str
    ) -> dict[int, int]:
        rank, timeout = self.rendezvous.rank, self.rendezvous.timeout
        reached = []
        for peer, inbox in inboxes.items():
            try:
                file_descriptors.give(self._descriptor, rank, inbox, timeout)
                reached.append(peer)
            except OSError as error:
                self.problems[peer] = (
                    f"rank {rank} cannot reach rank {peer} on its host, in its network namespace "
                    f"and as its user ({error})."
                )
        group = self.rendezvous.all_gather(reached, during)
        givers = {peer for peer in inboxes if rank in group[peer]}
        for peer in inboxes.keys() - givers:
            self.problems.setdefault(peer, f"rank {peer} cannot reach rank {rank} on its host.")
        received = self._inbox.collect(givers, timeout) if givers else {}
        if missing := givers - received.keys():
            raise PeerTimeout(f"{during}: no window came from {name_ranks(missing)}.", missing)
        return received

    def _attach(self, peer: int, handle: Any) -> None:
        address = self.addresses[peer]
        try:
            if self.fabric:
                self.memory.attach_from_fabric(address, self.nbytes, bytes.fromhex(handle))
            else:
                self.memory.attach(address, self.nbytes, handle)
            self.mapped.append(peer)
        except OSError as error:
            self.problems[peer] = (
                f"rank {self.rendezvous.rank} cannot map the memory of rank {peer} ({error}). "
                "`nvidia-smi topo -p2p r` shows which GPUs have peer access."
            )
