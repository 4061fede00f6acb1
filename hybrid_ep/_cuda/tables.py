"""The memory of a plan's index tables. csrc/host/layout.h lays them out in it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from .. import _C
from .._core.config import Config
from .._core.layout import Layout, WindowSizes
from .._core.tables import Request


class TableSpace(NamedTuple):
    """What a plan's tables can hold of what comes to this rank."""

    rows: int  # dropped routes, padding and unused rows included
    tokens: int

    def after(self, last: TableSpace) -> TableSpace:
        """The next guess: an eighth more than the last plan needed, and slow to shrink."""
        return TableSpace(
            max(last.rows + last.rows // 8, self.rows * 15 // 16),
            max(last.tokens + last.tokens // 8, self.tokens * 15 // 16),
        )


@dataclass(slots=True)
class CudaIndices:
    memories: list[Tensor]  # of int32; an exact plan that outgrows its space has a second
    space: TableSpace  # of the first
    stream: int | None  # the one that they were allocated on, if that is known
    native: _C.PlanTables = field(init=False)

    def allocate(self, words: int) -> Tensor:
        self.memories.append(self.memories[0].new_empty((words,)))
        return self.memories[-1]


def static_space(config: Config, request: Request, sizes: WindowSizes) -> TableSpace:
    """Every route of the group may come here, and a dropped one still has to return a zero."""
    tokens = request.tokens if config.ranks == 1 else config.ranks * sizes.max_tokens
    return TableSpace(tokens * sizes.top_k + request.static_rows, tokens)


def table_words(request: Request, layout: Layout, space: TableSpace) -> int:
    fixed, for_token, for_row, for_received = layout.table_words
    tokens = request.tokens if request.tokens <= layout.sizes.max_tokens else 0  # none are kept
    return fixed + for_token * tokens + for_row * space.rows + for_received * space.tokens
