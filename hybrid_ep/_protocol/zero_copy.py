"""The input tensor: lending the place where tokens are staged, and taking it back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.config import Settings
from .._core.layout import Layout
from .._core.payload import Cargo
from .backend import Backend


class Input:
    """A rank that is alone stages nothing, and between nodes tokens are packed by destination. So
    there the memory is not the window's, but the rules are the same.

    Every loan shares one version counter with the whole. It moves whenever the contents may change,
    which is how autograd comes to refuse a saved input tensor.
    """

    def __init__(self, settings: Settings, backend: Backend[Any], layout: Layout) -> None:
        nbytes = settings.max_tokens * settings.row_bytes
        self.is_shared = settings.ranks > 1 and settings.nodes == 1
        if self.is_shared:
            address = backend.windows.address(settings.position, layout.staged_offset)
        else:
            address = backend.windows.annex.open(nbytes)
        with torch.inference_mode(False):
            memory = backend.view(address, max(nbytes, 8))[:nbytes]
            self._whole = memory.view(settings.dtype).view(
                settings.max_tokens, settings.hidden_size
            )
        self.storage = memory.untyped_storage()
        self._addresses = range(address, address + nbytes)
        self._lent = False

    def lend(self, tokens: int) -> Tensor:
        torch.autograd.graph.increment_version(self._whole)
        self._lent = True
        return self._whole[:tokens].detach()

    def holds(self, tensor: Tensor) -> bool:
        return tensor.data_ptr() in self._addresses

    def take_back(self, cargoes: Sequence[Cargo]) -> None:
        """Before a dispatch, which may stage over it. What the cargoes have in it is kept safe."""
        for cargo in cargoes:
            x = cargo.x
            cargo.in_place = (
                self.is_shared
                and self._lent
                and cargo is cargoes[0]
                and x.data_ptr() == self._addresses.start
                and x.is_contiguous()
            )
            cargo.x = x if cargo.in_place else self._apart(x)
            if cargo.probs is not None:
                cargo.probs = self._apart(cargo.probs)
            if cargo.scales is not None:
                cargo.scales = self._apart(cargo.scales)
        torch.autograd.graph.increment_version(self._whole)
        self._lent = False

    def _apart(self, tensor: Tensor) -> Tensor:
        if not self.holds(tensor):
            return tensor
        if not self._lent:
            raise ValueError(
                "An input tensor lasts until the buffer's next dispatch, backward pass of a "
                "combine, or suspension. Call input_tensor() before each fill."
            )
        return tensor.clone() if self.is_shared else tensor


def can_lend() -> bool:
    """Saved-tensor hooks, which checkpointing uses, switch off autograd's check of versions."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return True
    except RuntimeError:
        return False
