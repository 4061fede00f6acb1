"""Mapping one new allocation of each rank into the others: by file descriptor, or over a fabric."""

import contextlib
import errno
import os
from dataclasses import dataclass, field
from io import FileIO
from typing import Any, NamedTuple, Protocol

import torch

from . import file_descriptors
from .rendezvous import Rendezvous


class Memory(Protocol):
    """Virtual memory of one kind; see csrc/host/memory.h. Failures are OSError, with
    `ENOTSUP` from a machine that cannot have a fabric."""

    @property
    def granularity(self) -> int: ...
    def reserve(self, nbytes: int, /) -> int: ...
    def unreserve(self, address: int, nbytes: int, /) -> None: ...
    def create(self, address: int, nbytes: int, shared: bool, /) -> FileIO | None: ...
    def attach(self, address: int, nbytes: int, descriptor: int, /) -> None: ...
    def create_on_fabric(self, address: int, nbytes: int, /) -> bytes: ...
    def attach_from_fabric(self, address: int, nbytes: int, handle: bytes, /) -> None: ...
    def unmap(self, address: int, nbytes: int, /) -> None: ...
    def move(self, address: int, nbytes: int, target: int, /) -> None: ...
    def write(self, address: int, data: bytes, /) -> None: ...
    def read(self, address: int, nbytes: int, /) -> bytes: ...


class Offer(NamedTuple):
    handle: Any  # on a fabric, or else the address of the rank's inbox
    problem: str | None = None


@dataclass
class Sharing:
    """The steps are `offer`, `give` and `attach`, with a meeting of the group between them.

    What is mapped is the caller's to unmap, even if a step raises. The caller must also meet the
    group afterwards: no rank may let go of its memory before the others have had their try.
    """

    memory: Memory
    rendezvous: Rendezvous
    fabric: bool
    addresses: dict[int, int]  # where to map each rank's allocation, this rank's included
    nbytes: int
    mapped: list[int] = field(default_factory=list)  # ranks
    refusal: str | None = None  # why a rank's memory could not be had
    unreachable: str | None = None  # why a rank could not be reached, as on another host
    shortage: str | None = None  # the true reason for both, if this rank is out of descriptors
    has_no_fabric: bool = False
    _descriptors: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def run(self, first_bytes: bytes, during: str) -> None:
        """Collective. Maps every rank's allocation, or raises on all."""
        meet = self.rendezvous.all_gather
        with contextlib.closing(self):
            own = self.offer(first_bytes)
            offers = meet(own, during, problem=self.shortage or own.problem)
            reached = []
            if not self.fabric:
                given = self.give(offers)
                reached = meet(given, during, problem=self.shortage or self.unreachable)
            self.attach(offers, reached)
        self.rendezvous.all_gather_status(self.shortage or self.refusal, during)

    def offer(self, first_bytes: bytes) -> Offer:
        """Makes this rank's allocation, which starts with these."""
        try:
            handle = self._create()
            self.memory.write(self.addresses[self.rendezvous.rank], first_bytes)
        except OSError as error:
            self.has_no_fabric = error.errno == errno.ENOTSUP
            name = self.rendezvous.name
            self._refuse(
                f"{name} could not allocate {self.nbytes:,} bytes on a fabric ({error}). A fabric "
                "needs free memory, a running IMEX daemon, and an IMEX channel that the job may "
                "open."
                if self.fabric
                else f"{name} could not allocate {self.nbytes:,} bytes for its window ({error}). "
                "Free some memory, or lower max_tokens."
            )
            return Offer(None, self.refusal)
        return Offer(handle)

    def give(self, offers: list[Any]) -> list[int]:
        """Gives this rank's descriptor to its peers, and returns those that it reached."""
        rendezvous, reached = self.rendezvous, []
        for peer, inbox in self._handles(offers).items():
            try:
                file_descriptors.give(self._descriptor, rendezvous.rank, inbox, rendezvous.timeout)
                reached.append(peer)
            except OSError as error:
                self._note_shortage()
                self.unreachable = self.unreachable or (
                    f"{rendezvous.name} cannot reach {rendezvous.members.name(peer)} on its host, "
                    f"in its network namespace and as its user ({error})."
                )
        return reached

    def attach(self, offers: list[Any], reached: list[list[int]]) -> None:
        """`reached` is what each rank's `give` returned."""
        rendezvous, handles = self.rendezvous, self._handles(offers)
        if handles and not self.fabric:
            givers = {peer for peer in handles if rendezvous.rank in reached[peer]}
            handles = self._inbox.collect(givers, rendezvous.timeout)
            if lost := givers - handles.keys():
                if self._inbox.is_starved:
                    self.shortage = self._describe_shortage()
                self._refuse(
                    f"{rendezvous.name} could not take the windows that "
                    f"{rendezvous.members.name(*lost)} gave it."
                )
        for peer, handle in handles.items():
            self._attach(peer, handle)

    def close(self) -> None:
        """Closes the descriptors. What is mapped stays."""
        self._descriptors.close()

    def unmap(self) -> None:
        while self.mapped:
            self.memory.unmap(self.addresses[self.mapped.pop()], self.nbytes)

    def _create(self) -> Any:
        rank, shared = self.rendezvous.rank, len(self.addresses) > 1
        if self.fabric and shared:
            handle = self.memory.create_on_fabric(self.addresses[rank], self.nbytes)
            self.mapped.append(rank)
            return handle.hex()
        file = self.memory.create(self.addresses[rank], self.nbytes, shared)
        self.mapped.append(rank)
        if file is None:
            return None
        self._descriptor = self._descriptors.enter_context(file).fileno()
        self._inbox = self._descriptors.enter_context(contextlib.closing(file_descriptors.Inbox()))
        return self._inbox.address

    def _handles(self, offers: list[Any]) -> dict[int, Any]:
        """Of the peers that have made an offer; none if this rank has not."""
        rank = self.rendezvous.rank
        handles = {peer: Offer(*offers[peer]).handle for peer in self.addresses}
        if handles.pop(rank) is None:
            return {}
        return {peer: handle for peer, handle in handles.items() if handle is not None}

    def _attach(self, peer: int, handle: Any) -> None:
        address, rendezvous = self.addresses[peer], self.rendezvous
        try:
            if self.fabric:
                self.memory.attach_from_fabric(address, self.nbytes, bytes.fromhex(handle))
            else:
                self.memory.attach(address, self.nbytes, handle)
            self.mapped.append(peer)
        except OSError as error:
            self._refuse(
                f"{rendezvous.name} cannot map the memory of {rendezvous.members.name(peer)} "
                f"({error}). {_advise(self.fabric)}"
            )

    def _refuse(self, reason: str) -> None:
        self._note_shortage()
        self.refusal = self.refusal or reason

    def _note_shortage(self) -> None:
        """The driver's errors do not say so."""
        if file_descriptors.are_short():
            self.shortage = self._describe_shortage()

    def _describe_shortage(self) -> str:
        return (
            f"{self.rendezvous.name} is out of file descriptors. Look there for a leak, or raise "
            "the limit with `ulimit -n`."
        )


def _advise(fabric: bool) -> str:
    if fabric:
        return "`nvidia-imex-ctl -N` shows which hosts share a fabric."
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if torch.cuda.device_count() == 1 or (visible and "," not in visible):
        return (
            "This process sees only one GPU, as under Slurm's --gpus-per-task or --gpu-bind, and "
            "memory on a hidden GPU cannot be mapped. Let every rank see all of its host's GPUs: "
            "use --gpus-per-node, and choose one with torch.cuda.set_device."
        )
    return "`nvidia-smi topo -p2p r` shows which GPUs have peer access."
