"""The GPU's virtual memory (VMM), which has to share the device with torch's cache."""

from collections.abc import Callable
from typing import TypeVar

import torch

from .. import _C

Handle = TypeVar("Handle")


class Memory(_C.Memory):
    def create(self, address: int, nbytes: int, shared: bool, /) -> int:
        return _making_room(super().create, address, nbytes, shared)

    def create_on_fabric(self, address: int, nbytes: int, /) -> bytes:
        return _making_room(super().create_on_fabric, address, nbytes)


def _making_room(create: Callable[..., Handle], *arguments: int) -> Handle:
    try:
        return create(*arguments)
    except _C.CudaError:
        # Torch's cache may hold most of the GPU without using it.
        torch.cuda.empty_cache()
        return create(*arguments)
