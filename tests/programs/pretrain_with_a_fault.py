"""pretrain.py under `--inprocess-restart`. One rank fails while the others wait for its tokens."""

import itertools
import os
import sys

import pretrain
import torch
import torch.distributed as dist
from megatron.training.inprocess_restart import maybe_wrap_for_inprocess_restart
from nvidia_resiliency_ext.checkpointing.async_ckpt import (
    cached_metadata_filesystem_reader as reader,
)
from nvidia_resiliency_ext.inprocess import CallWrapper

import hybrid_ep

STEPS, SEEN = itertools.count(1), set()


def forward_step(batches, model):
    SEEN.update(hybrid_ep.buffers())
    if next(STEPS) == 8 and dist.get_rank() == 1:
        raise RuntimeError("a fault")
    return pretrain.forward_step(batches, model)


def attempt(store, wrapper: CallWrapper = None):
    # Megatron forgets its arguments at a restart, so each attempt parses them.
    pretrain.main(forward_step, store=store, inprocess_call_wrapper=wrapper)


if "gloo" in sys.argv:  # the wrapper insists on a device
    torch.cuda.is_initialized = lambda: True
    del os.environ["LOCAL_RANK"]
# Megatron's abort needs this, which version 0.4.1 lacks.
if not hasattr(reader.CachedMetadataFileSystemReader, "clear_metadata_cache"):
    reader.CachedMetadataFileSystemReader.clear_metadata_cache = lambda: None
restarting, store = maybe_wrap_for_inprocess_restart(attempt)
restarting(store)
first, second = sorted(SEEN, key=lambda buffer: buffer.nbytes)
assert first.nbytes == 0 < second.nbytes
