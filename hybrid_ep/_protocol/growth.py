"""A buffer's layouts: the one that it was built with, and the one that it has grown to."""

from __future__ import annotations

from typing import Any

from .._core.config import Settings
from .._core.layout import Layout, lay_out
from .._core.tables import Demand
from .._transport.rendezvous import Rendezvous
from .backend import Backend


class Layouts:
    """Building and growing are collective, and fail on every rank or on none."""

    def __init__(self, settings: Settings, rendezvous: Rendezvous, backend: Backend[Any]) -> None:
        self._settings = settings
        self._rendezvous = rendezvous
        self._backend = backend
        # Static plans keep to the first, so graphs agree whenever each was captured.
        self.first = self.latest = self._allocate(settings.max_tokens, settings.top_k, "Buffer()")

    def grow(self, demand: Demand) -> None:
        """Every rank saw the same demand, so all come here together."""
        tokens, top_k = self.latest.max_tokens, max(self.latest.top_k, demand.top_k)
        if demand.tokens > tokens:
            # With room to spare, so that counts which creep upwards do not grow it every step.
            tokens = max(demand.tokens, tokens + tokens // 8)
            try:
                self._lay_out(tokens, top_k)
            except ValueError:
                tokens = demand.tokens
        self.latest = self._allocate(tokens, top_k, "plan (growing the buffer)")

    def _lay_out(self, max_tokens: int, top_k: int) -> Layout:
        return lay_out(self._settings, max_tokens, top_k, self._backend.planner.region_bytes)

    def _allocate(self, max_tokens: int, top_k: int, during: str) -> Layout:
        layout = self._lay_out(max_tokens, top_k)
        self._backend.windows.grow(layout.nbytes, self._rendezvous, during)
        return layout
