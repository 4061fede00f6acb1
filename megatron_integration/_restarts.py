"""Aborts our buffers when nvidia-resiliency-ext aborts NCCL, as under `--inprocess-restart`."""

import functools
import importlib
from typing import Any
from weakref import WeakSet

import hybrid_ep

_ABORTED: WeakSet[hybrid_ep.Buffer] = WeakSet()


@functools.cache
def _extend(abort_type: Any) -> None:
    abort_nccl = abort_type.__call__

    @functools.wraps(abort_nccl)
    def abort_ours_and_nccl(*args: Any, **kwargs: Any) -> Any:
        # Ours first: NCCL's abort waits for its kernels, which may be queued behind our wait.
        for buffer in hybrid_ep.buffers():
            buffer.abort()
            _ABORTED.add(buffer)
        return abort_nccl(*args, **kwargs)

    abort_type.__call__ = abort_ours_and_nccl


def abort_with_nccl() -> None:
    """Megatron's list of things to abort is closed, but every such list has torch's groups."""
    try:
        inprocess = importlib.import_module("nvidia_resiliency_ext.inprocess")
    except ImportError:
        return
    _extend(inprocess.abort.AbortTorchDistributed)


def close_aborted() -> None:
    """Not at the abort itself, when the main thread may still replay a graph that uses them."""
    while _ABORTED:
        _ABORTED.pop().close()
