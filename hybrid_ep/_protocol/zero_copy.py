"""The zero-copy input: the place where tokens are staged, handed to the caller to fill."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.config import Config
from .._core.layout import Layout
from .._core.payload import Payload, Scaled
from .._core.signature import Operation
from .backend import Backend


class ZeroCopyInput:
    """A rank that is alone stages nothing, and between nodes tokens are packed by destination. So
    there the memory is a local allocation and not the window's, but the rules are the same.

    Every tensor handed out shares one version counter with the whole. It moves whenever the
    contents may change, which is how autograd comes to refuse a saved input tensor.
    """

    def __init__(self, config: Config, backend: Backend, layout: Layout) -> None:
        nbytes = config.max_tokens * config.row_bytes
        self._backend = backend
        self._is_shared = config.ranks > 1 and config.nodes == 1
        if self._is_shared:
            address = backend.windows.address(config.local_rank, layout.input_offset)
        else:
            address = backend.windows.local.open(nbytes)
        with torch.inference_mode(False):
            memory = backend.view(address, max(nbytes, 8))[:nbytes]
            self._whole = memory.view(config.dtype).view(config.max_tokens, config.hidden_size)
        self.storage = memory.untyped_storage()
        self._addresses = range(address, address + nbytes)
        self._acquired = False

    def acquire(self, tokens: int) -> Tensor:
        self._backend.acquire_input(Operation.INPUT_TENSOR, self._is_shared)
        torch.autograd.graph.increment_version(self._whole)
        self._acquired = True
        return self._whole[:tokens].detach()

    def holds(self, tensor: Tensor) -> bool:
        return tensor.data_ptr() in self._addresses

    def release(self, payloads: Sequence[Payload]) -> list[Payload]:
        """Before a dispatch, which may stage over it. What the payloads have in it is kept safe."""
        safe = [self._make_safe(payload, payload is payloads[0]) for payload in payloads]
        torch.autograd.graph.increment_version(self._whole)
        self._acquired = False
        return safe

    def _make_safe(self, payload: Payload, is_first: bool) -> Payload:
        x, rows, probs, row_probs, form, is_forward, _ = payload
        in_place = (
            self._is_shared
            and self._acquired
            and is_first
            and x.data_ptr() == self._addresses.start
            and x.is_contiguous()
        )
        if not in_place:
            x = self._apart(x)
        if probs is not None:
            probs = self._apart(probs)
        if isinstance(form, Scaled):
            form = Scaled(self._apart(form.scales), form.row_scales)
        return Payload(x, rows, probs, row_probs, form, is_forward, in_place)

    def _apart(self, tensor: Tensor) -> Tensor:
        if not self.holds(tensor):
            return tensor
        if not self._acquired:
            raise ValueError(
                "An input tensor lasts until the buffer's next dispatch, backward pass of a "
                "combine, or suspension. Call input_tensor() before each fill."
            )
        return tensor.clone() if self._is_shared else tensor


def autograd_checks_versions() -> bool:
    """Saved-tensor hooks, which checkpointing uses, switch that check off."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return True
    except RuntimeError:
        return False
