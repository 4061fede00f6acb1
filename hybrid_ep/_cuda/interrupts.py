"""The process's count of Ctrl-C, in pinned memory. csrc/host/interrupts.h says why."""

from __future__ import annotations

import functools
import signal

import torch
from torch import Tensor

from .. import _C


def count_address() -> int:
    """0 if the program has a handler of its own, which may mean it to go on."""
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return 0
    _C.count_interrupts(_count().data_ptr())
    return _count().data_ptr()


@functools.cache
def _count() -> Tensor:
    return torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=True)
