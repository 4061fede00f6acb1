"""Models that are built again: after a timeout, and under nvidia-resiliency-ext."""

import sys
import threading
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import hybrid_ep
import megatron_integration
from megatron_integration import _buffers

from .layers import assert_close, make_layer, make_twins, train_step
from .ranks import ONE_MOVER, RANKS, run, use_new_buffers, use_options  # noqa: F401

pytestmark = pytest.mark.megatron


def assert_a_new_model_trains(me):
    ours, theirs = make_twins(me)
    assert_close(train_step(me, ours)[1], train_step(me, theirs)[1])


def only_buffer():
    ((_, buffer),) = _buffers.every_buffer()
    return buffer


@pytest.mark.ranks(RANKS, backends=ONE_MOVER)
def test_a_new_model_after_a_timeout_gets_a_new_buffer(me):
    use_new_buffers(me)
    use_options(me, timeout=5)
    layer = make_layer(me, "hybrid_ep")
    me.meet()
    train_step(me, layer)
    old = only_buffer()
    if me.rank != 2:  # which never hears of it
        with pytest.raises(hybrid_ep.PeerTimeout):
            train_step(me, layer)
    me.meet()
    assert_a_new_model_trains(me)
    assert only_buffer() is not old and old not in hybrid_ep.buffers()


@pytest.mark.ranks(RANKS, backends=["cpu"])
def test_a_new_model_keeps_a_sound_buffer_and_asks_once(me):
    use_new_buffers(me)
    train_step(me, make_layer(me, "hybrid_ep"))
    old, asked = only_buffer(), []
    reserve = old.reserve
    me.patch(old, "reserve", lambda: asked.append(reserve()))
    layers = [make_layer(me, "hybrid_ep") for _ in range(3)]
    for layer in layers:
        train_step(me, layer)
    if me.rank == 0:
        make_layer(me, "hybrid_ep")  # which the others know nothing of
    train_step(me, layers[0])
    megatron_integration.suspend()
    with pytest.raises(hybrid_ep.HybridEPError, match="resume"):
        train_step(me, make_layer(me, "hybrid_ep"))
    megatron_integration.resume()
    assert only_buffer() is old and len(asked) == 1


@pytest.mark.ranks(RANKS, backends=["cpu"])
def test_the_broken_buffer_of_a_destroyed_group_is_passed_over(me):
    """A restart skips our abort if an earlier step of its own has failed."""
    from megatron.core import parallel_state

    use_new_buffers(me)
    name, doomed = "_EXPERT_TENSOR_AND_MODEL_PARALLEL_GROUP", dist.new_group()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parallel_state, name, doomed)
        train_step(me, make_layer(me, "hybrid_ep"))
    me.meet()
    (old := only_buffer()).abort()
    dist.destroy_process_group(doomed)
    assert_a_new_model_trains(me)
    megatron_integration.suspend()
    megatron_integration.resume()
    assert only_buffer() is not old


@pytest.mark.ranks(RANKS, backends=ONE_MOVER)
def test_buffers_are_aborted_before_nccl_and_the_restarted_model_builds_new_ones(me):
    """With a stand-in for nvidia-resiliency-ext. test_training.py has the real one."""
    use_new_buffers(me)
    me.patch(hybrid_ep._buffer, "_BY_NUMBER", type(hybrid_ep._buffer._BY_NUMBER)())
    seen = []

    class AbortTorchDistributed:
        def __call__(self, state):
            with pytest.raises(hybrid_ep.HybridEPError, match="was aborted"):
                old.check()
            seen.append(state)

    inprocess = SimpleNamespace(abort=SimpleNamespace(AbortTorchDistributed=AbortTorchDistributed))
    patch = me.cleanup.enter_context(pytest.MonkeyPatch.context())
    patch.setitem(sys.modules, "nvidia_resiliency_ext.inprocess", inprocess)
    megatron_integration.install()
    megatron_integration.install()
    train_step(me, layer := make_layer(me, "hybrid_ep"))
    old = only_buffer()
    me.meet()
    monitor = threading.Timer(0.5, AbortTorchDistributed(), ["state"])
    monitor.start()
    if me.rank == 2:
        time.sleep(1)
    with pytest.raises(hybrid_ep.HybridEPError, match="aborted"):
        train_step(me, layer)
    monitor.join()
    torch.cuda.synchronize()
    assert seen == ["state"]
    assert_a_new_model_trains(me)
    assert hybrid_ep.buffers() == [only_buffer()] != [old]
