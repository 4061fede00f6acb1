"""One set of workers with Megatron in them, for all its tests: importing it is the slow part."""

import functools
import os
import re
import warnings
from weakref import WeakKeyDictionary

import pytest
import torch

import megatron_integration
from megatron_integration import _buffers, _options

from ..conftest import runner
from ..harness import transport_on

RANKS = 4
ONE_MOVER = ["cpu", "cuda-tma"]

_RUNNER = None
_UNINITIALISED = {}


def prepare(device):
    """In each worker. Megatron's groups are NCCL's on the GPU."""
    warnings.simplefilter("ignore")
    torch._dynamo.config.disable = True
    # Or Transformer Engine rounds the router's fp32 GEMMs to TF32, which magnifies any difference.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    if device.type == "cpu":
        from megatron_integration import _cpu_stand_ins

        _cpu_stand_ins.apply()
    megatron_integration.install()
    megatron_integration.install()
    from megatron.core import parallel_state

    _UNINITIALISED.update(_parallel_state())
    parallel_state.initialize_model_parallel(expert_model_parallel_size=RANKS)


@pytest.fixture(scope="session")
def run(nursery):
    """Each module that imports a fixture gets one of its own, so only the first starts workers."""
    global _RUNNER
    if _RUNNER:
        yield _RUNNER
        return
    for _RUNNER in runner(nursery, RANKS, prepare, nccl=True):
        yield _RUNNER


def use_layout(me, **sizes):
    """Until the end of the test. Each layout's groups are made once, and then swapped in."""
    from megatron.core import parallel_state

    for name, value in _UNINITIALISED.items():
        me.patch(parallel_state, name, value)
    vars(parallel_state).update(_initialised(**sizes))


def use_new_buffers(me):
    """Until the end of the test, so that earlier tests have not sized them."""
    me.patch(_buffers, "_BY_GROUP", WeakKeyDictionary())


def use_options(me, **options):
    """Until the end of the test, which may also call `install()` itself."""
    me.patch(_options, "current", _options.current)
    megatron_integration.install(**{"transport": transport_on(me.device)} | options)


@functools.cache
def _initialised(**sizes):
    from megatron.core import parallel_state

    parallel_state.initialize_model_parallel(**sizes, create_gloo_process_groups=False)
    return _parallel_state()


def _parallel_state():
    from megatron.core import parallel_state

    return {n: value for n, value in vars(parallel_state).items() if re.fullmatch("_[A-Z_]+", n)}
