"""The two back ends, and the steps that each gives the protocol between nodes.

Within a node, a back end runs a whole plan, dispatch or combine in one call, as these same steps:
wait until the window is free, write, *ready*, read, *done*.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeAlias

import torch

from .._core.errors import HybridEPError
from .._core.layout import Round
from .._core.payload import Payload, Reduction
from .._core.tables import Tables
from .._cpu.backend import CpuBackend

if TYPE_CHECKING:
    from .._cuda.backend import CudaBackend

Backend: TypeAlias = "CudaBackend | CpuBackend"


def find_backend(device: torch.device) -> type[Backend]:
    if device.type == "cpu":
        return CpuBackend
    try:
        from .._cuda.backend import CudaBackend
    except ImportError as error:
        raise HybridEPError(
            f"The hybrid-ep in {Path(__file__).parents[1]} has no CUDA extension ({error}). Put "
            "CUDA's nvcc on PATH or set CUDA_HOME, then run `pip install .` in the source "
            "folder, with -e if you run Python there. For the CPU back end, pass device='cpu'."
        ) from error
    if torch.cuda.is_current_stream_capturing():
        raise HybridEPError("Build the buffer before capturing a CUDA graph, not during.")
    return CudaBackend


class Barrier(Protocol):
    """Peers are the ranks of the node. A failure is recorded, not raised. After one, every step of
    the back end does nothing but fill the caller's results with NaN, and its counts with zeros."""

    def wait_done(self, signature: int) -> None:
        """Waits until every peer has finished reading the previous operation's data."""

    def ready(self, signature: int, tables: Tables | None) -> None:
        """Announces this rank's data, waits for every peer's, and compares the operations."""

    def done(self) -> None:
        """Announces that this rank has finished reading."""

    def acquire_input(self, signature: int) -> None:
        """As `wait_done`, before the zero-copy input is filled. The caller fills it even if this
        fails, and then the peers are told that it is invalid."""

    def leave(self, signature: int) -> None:
        """Announces that this rank has broken off an operation, and will make no more."""

    def write_handshake(self, signature: int, tables: Tables | None) -> None:
        """Writes the operation, and whether this rank has failed, for each node of the rail. An
        operation has two handshakes. The first starts the heartbeat that the watchdog reads."""

    def check_handshake(self, signature: int, tables: Tables | None) -> None:
        """Fails unless the rail's handshakes have arrived, healthy and for the same operation."""

    def end_operation(self, network_bytes: int) -> None:
        """Counts the bytes that the operation has sent, and stops the heartbeat."""


class Movers(Protocol):
    """Without a round, a step moves all of one node's tokens. With one, it moves that round's, and
    the last round's step marks the results after a failure."""

    before_step: Callable[[str], object] | None
    """Called with each step's name, so that the self-test can delay or interrupt an operation."""

    def stage(self, tables: Tables, payload: Payload, this: Round | None = None) -> None:
        """Copies tokens and their probs into this rank's window; in a round, once for each node."""

    def pull(self, tables: Tables, payload: Payload, this: Round | None = None) -> None:
        """Reads each token that comes here once, writes all its rows, and zeroes the padding."""

    def push(self, tables: Tables, reduction: Reduction, this: Round | None = None) -> None:
        """Sums each received token's rows into its slot at its source, and sends its probs."""

    def sum_slots(self, tables: Tables, reduction: Reduction, this: Round | None = None) -> None:
        """Sums each token's slots and its rows here: into `y`, or a round's receive buffer."""

    def sum_nodes(self, tables: Tables, reduction: Reduction, this: Round) -> None:
        """Adds up the nodes' sums for each of the round's tokens, and fills its probs."""

    def transfer_offsets(self, tables: Tables, this: Round) -> tuple[int, int]:
        """Where the round's tokens for other nodes, and those from them, start in the window."""
