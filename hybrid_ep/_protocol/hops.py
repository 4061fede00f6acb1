"""What the exchange asks of a protocol: `OneHop` in a node, or `TwoHops` among several."""

from __future__ import annotations

from typing import Protocol

from torch import Tensor

from .._core.errors import HybridEPError
from .._core.payload import Cargo
from .._core.tables import Demand, Tables


class Hops(Protocol):
    def publish(self, signature: int, tables: Tables, routing: Tensor) -> None:
        """Begins a plan. After this, the planner may read the node's routes, until `done`."""

    def schedule(self, tables: Tables, demand: Demand | None) -> None:
        """Gives the tables their rounds. A static plan has no demand."""

    def done(self) -> None:
        """Ends a plan."""

    def dispatch(self, signature: int, tables: Tables, cargo: Cargo) -> None: ...

    def combine(
        self,
        signature: int,
        tables: Tables,
        rows: Tensor,
        weights: Tensor | None,
        row_probs: Tensor | None,
        y: Tensor,
        probs: Tensor | None,
    ) -> None: ...

    def leave(self, signature: int) -> None:
        """Tells the group that this rank has broken off an operation."""

    def error(self) -> HybridEPError:
        """What the back end's failure stands for."""
