"""New tensors, by the shortest way. After an exact plan's wait, the device is idle meanwhile."""

from __future__ import annotations

import torch
from torch import Tensor

from .._core.config import Settings
from .._protocol.backend import Allocate


class Allocators:
    """The direct one takes the way past torch's dispatcher that compiled graphs take. It knows only
    the current device, fills nothing with NaN in deterministic mode, and keeps the GIL, which the
    watchdog between nodes needs if an allocation waits for the device."""

    def __init__(self, settings: Settings) -> None:
        self._device = settings.device
        self._direct_on = settings.device.index if settings.nodes == 1 else -1
        self._direct: Allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]

    def choose(self) -> Allocate:
        direct = torch._C._cuda_getDevice() == self._direct_on
        if direct and not torch._C._get_deterministic_algorithms():
            return self._direct
        return self._ordinary

    def _ordinary(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
    ) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=self._device)
