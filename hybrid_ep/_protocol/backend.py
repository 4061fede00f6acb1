"""What the exchange asks of a back end: a barrier, and planners and movers for each hop."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from .._core.layout import Layout
from .._core.payload import Cargo
from .._core.rounds import Round
from .._core.status import Failure, Misrouting
from .._core.tables import Counts, Demand, Request, Tables
from .._transport.windows import Windows

T = TypeVar("T", bound=Tables)
T_contra = TypeVar("T_contra", bound=Tables, contravariant=True)

# A new tensor on the device, from its shape, its strides, which are contiguous, and its type.
Allocate = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]


class Barrier(Protocol[T_contra]):
    """Peers are the ranks of the node. A failure is recorded, not raised. After one, every step of
    the back end does nothing but fill the caller's results with NaN, and its counts with zeros."""

    def wait_done(self, signature: int) -> None:
        """Waits until every peer has finished reading the previous operation's data."""

    def ready(self, signature: int, tables: T_contra | None) -> None:
        """Announces this rank's data, waits for every peer's, and compares the operations."""

    def lend(self, signature: int) -> None:
        """As `wait_done`, before the input tensor is filled. That happens even if this fails, and
        then the peers are told."""

    def done(self, signature: int = 0, cargo: Cargo | None = None) -> None:
        """Announces that this rank has finished reading. If it has pulled a cargo from where the
        input tensors lie, and one may have been filled meanwhile, it fails."""

    def leave(self, signature: int) -> None:
        """Announces that this rank has broken off an operation, and will make no more."""

    def write_notes(self, signature: int, tables: T_contra | None, notes: Tensor) -> None:
        """Writes a note for each node: the operation, and whether this rank has failed. An
        operation has two. From the first, the watchdog watches."""

    def compare_notes(self, signature: int, tables: T_contra | None, notes: Tensor) -> None:
        """Fails unless the rail's notes have arrived, healthy and for the same operation."""

    def rest(self, network_bytes: int) -> None:
        """Ends an operation, which has sent so much. The watchdog stops watching."""


class Planner(Protocol[T]):
    def region_bytes(self, routes: int, rounds: int) -> int:
        """The size of a window's planning region."""

    def new_tables(self, request: Request, layout: Layout) -> T: ...

    def publish(self, tables: T, routing: Tensor) -> None:
        """Puts this rank's routes in its window or, if they do not fit, only their size."""

    def count(self, tables: T) -> Counts:
        """Reads what the group has published, and lays out this rank's rows. That completes a
        static plan."""

    def demand(self, tables: T) -> Demand:
        """Waits for `count`, and gives the tables their sizes. The result is the whole group's,
        and meaningless after a failure."""

    def fill(self, tables: T) -> None:
        """Completes an exact plan. Only if the demand fits its layout."""

    def pack(self, tables: T) -> Tensor:
        """A static plan's tables as one int32 tensor, for a compiled graph to pass on."""

    def packed_length(self, request: Request, layout: Layout) -> int:
        """Of that tensor. The compiler traces this, with symbols for sizes."""

    def unpack(self, packed: Tensor, request: Request, layout: Layout) -> T: ...


class Movers(Protocol[T_contra]):
    """Matrices have contiguous rows; probs and weights are contiguous."""

    def stage(self, tables: T_contra, cargo: Cargo) -> None:
        """Copies tokens and their probs into this rank's window."""

    def pull(self, tables: T_contra, cargo: Cargo) -> None:
        """Reads each token that comes here once, writes all its rows, and zeroes the padding."""

    def push(
        self, tables: T_contra, rows: Tensor, weights: Tensor | None, row_probs: Tensor | None
    ) -> None:
        """Sums each visiting token's rows into its slot at the source, and sends its probs."""

    def sum_slots(
        self,
        tables: T_contra,
        rows: Tensor,
        weights: Tensor | None,
        row_probs: Tensor | None,
        y: Tensor,
        probs: Tensor | None,
    ) -> None:
        """Sums each token's slots and this rank's own rows into `y`, and fills `probs`."""


class RailPlanner(Protocol[T_contra]):
    """Takes the place of `Planner.publish` among several nodes."""

    def split(self, tables: T_contra, routing: Tensor) -> Tensor:
        """Sorts this rank's routes by node. Returns a *letter* for each node with its routes:
        bytes, whose number only the layout decides."""

    def join(self, tables: T_contra, sent: Tensor, arrived: Tensor) -> None:
        """Publishes the routes of the rail's letters to the node, as if they were this rank's."""

    def sizes(self, tables: T_contra) -> list[tuple[list[int], list[int]]]:
        """After `Planner.fill`: each round's tokens to and from each node."""


class RailMovers(Protocol[T_contra]):
    """As `Movers`, a round at a time, with `pitch` bytes between the rows of banks and slots. The
    last round's step is the one that marks the results after a failure."""

    def stage(self, tables: T_contra, this: Round, pitch: int, cargo: Cargo) -> None:
        """Copies each token into the banks, once for each node that it goes to."""

    def pull(self, tables: T_contra, this: Round, pitch: int, cargo: Cargo) -> None:
        """From the relayed banks of the node."""

    def push(
        self,
        tables: T_contra,
        this: Round,
        pitch: int,
        rows: Tensor,
        weights: Tensor | None,
        row_probs: Tensor | None,
    ) -> None:
        """Sums go to the relays' slots, and probs straight to their relayed banks."""

    def sum_slots(
        self, tables: T_contra, this: Round, pitch: int, rows: Tensor, weights: Tensor | None
    ) -> None:
        """The node's sum for each token, into the relayed bank."""

    def sum_nodes(
        self, tables: T_contra, this: Round, pitch: int, y: Tensor, probs: Tensor | None
    ) -> None:
        """Adds up the nodes' sums for each of the round's tokens, and fills its probs."""


class Backend(Protocol[T]):
    windows: Windows
    failure: Failure
    misrouting: Misrouting

    @property
    def barrier(self) -> Barrier[T]: ...
    @property
    def planner(self) -> Planner[T]: ...
    @property
    def movers(self) -> Movers[T]: ...
    @property
    def rail_planner(self) -> RailPlanner[T]: ...
    @property
    def rail_movers(self) -> RailMovers[T]: ...

    def allocator(self) -> Allocate:
        """For this operation's results."""

    def view(self, address: int, nbytes: int) -> Tensor:
        """Mapped memory as bytes. It outlasts the caller's inference mode."""

    def must_stay_mapped(self) -> bool:
        """Whether the network may hold on to the first allocation of this rank's window."""

    def begin(self, tables: T | None, host_waits: bool = False) -> None:
        """Starts an operation, after the one before. Raises if it is being captured in a graph,
        and cannot be."""

    def end(self) -> None:
        """Ends it."""

    def wait_idle(self, seconds: float) -> bool:
        """Waits for the operations launched outside graphs. False if the time ran out first."""

    def drain(self, whole_device: bool = False) -> None:
        """Waits for every operation so far, or for everyone's work."""
