"""An operation between nodes: the steps of _core/steps.py for its rounds and its transport."""

from torch import Tensor

from .._core import steps
from .._core.errors import HybridEPError
from .._core.layout import ceil_div, wire_pitch
from .._core.payload import Payload, Reduction, Replication, row_bytes
from .._core.tables import RequiredSize, Tables
from .._transport.rail import Rail
from .backend import Backend


class Internode:
    def __init__(self, backend: Backend, rail: Rail) -> None:
        self._backend = backend
        self._rail = rail

    def plan(self, signature: int, tables: Tables, routing: Tensor) -> RequiredSize | None:
        program = steps.BALANCED_PLAN if tables.request.is_balanced() else steps.PLAN
        required = self._backend.plan_between(program, signature, tables, routing)
        if required is not None:
            # Every rank runs as many rounds as the one with the most tokens needs.
            tables.rounds = max(1, ceil_div(required.tokens, tables.layout.sizes.rounds.tokens))
        return required

    def dispatch(self, signature: int, tables: Tables, payload: Payload) -> None:
        program = steps.dispatch(tables.rounds, self._rail.is_one_sided)
        pitch = _pitch(tables, payload.token_bytes, payload.probs)
        self._backend.dispatch_between(program, signature, tables, payload, pitch)

    def combine(self, signature: int, tables: Tables, reduction: Reduction) -> None:
        program = steps.combine(tables.rounds, self._rail.is_one_sided)
        pitch = _pitch(tables, row_bytes(reduction.y), reduction.probs)
        self._backend.combine_between(program, signature, tables, reduction, pitch)

    def replicate(self, signature: int, tables: Tables, moved: Replication, passes: int) -> None:
        self._backend.replicate_between(steps.replicate(passes), signature, tables, moved)

    def leave(self, signature: int) -> None:
        self._rail.leave()
        # Not if it was broken off while its window was being replaced.
        if self._backend.windows.nbytes:
            self._backend.leave(signature)

    def abort(self) -> None:
        self._rail.abort()

    def error(self) -> HybridEPError:
        return self._rail.error()


def _pitch(tables: Tables, token_bytes: int, probs: Tensor | None) -> int:
    probs_bytes = 0 if probs is None else tables.layout.sizes.top_k * probs.itemsize
    return wire_pitch(token_bytes, probs_bytes)
