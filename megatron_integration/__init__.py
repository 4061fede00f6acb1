"""hybrid-ep in Megatron-Core's MoE layer. Importing this patches nothing; `install()` does."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ._buffers import resume, suspend
from ._install import install

if TYPE_CHECKING:
    from ._dispatcher import HybridEPTokenDispatcher

__all__ = ["HybridEPTokenDispatcher", "install", "resume", "suspend"]


def __getattr__(name: str) -> Any:
    # On demand, because defining the class imports Megatron.
    if name == "HybridEPTokenDispatcher":
        from ._dispatcher import HybridEPTokenDispatcher

        return HybridEPTokenDispatcher
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
