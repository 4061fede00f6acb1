"""The input tensor: lending the place where tokens are staged, and taking it back."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ._cargo import Cargo
from ._settings import Settings


class Input:
    """A rank that is alone stages nothing, and between nodes tokens are packed by destination. So
    there the memory is an ordinary tensor, but the rules are the same.

    Every loan shares one version counter with the whole. It moves whenever the contents may change,
    which is how autograd comes to refuse a saved input tensor.
    """

    def __init__(self, settings: Settings, staging: Tensor | None) -> None:
        """`staging` is bytes of the window."""
        shape = (settings.max_tokens, settings.hidden_size)
        nbytes = settings.max_tokens * settings.row_bytes
        self.is_shared = staging is not None
        self.nbytes = 0 if self.is_shared else nbytes  # outside the window
        with torch.inference_mode(False):
            if staging is None:
                staging = torch.empty(nbytes, dtype=torch.uint8, device=settings.device)
            self._whole = staging[:nbytes].view(settings.dtype).view(shape)
        self._addresses = range(staging.data_ptr(), staging.data_ptr() + nbytes)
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
                "An input tensor lasts until the buffer's next dispatch or backward pass of a "
                "combine, and there has been one. Call input_tensor() before each fill."
            )
        return tensor.clone() if self.is_shared else tensor


def can_lend() -> bool:
    """Saved-tensor hooks, which checkpointing uses, switch off autograd's check of versions."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return True
    except RuntimeError:
        return False
