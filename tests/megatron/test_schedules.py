"""Overlap, pipeline and data parallelism, and checkpoints, each against plain `alltoall`."""

import importlib.util
import multiprocessing

import pytest
import torch

from .experts import GROUPED_TENSOR, make_budgeted_layer, use_grouped_experts
from .layers import REORDERED, assert_close, make_layer, needs, train_step
from .models import make_model, step_model
from .ranks import ONE_MOVER, RANKS, run, use_layout  # noqa: F401

pytestmark = pytest.mark.megatron

FULL_RECOMPUTE = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}


def watch(me, owner, method, streams, late):
    """Notes the stream of each call, and holds it up, so that a missing wait gives wrong rows."""
    call = getattr(owner, method)

    def watched(*args, **kwargs):
        streams.add(torch.cuda.current_stream().cuda_stream)
        if late and me.device.type == "cuda":
            me.dawdle(0.002)
        return call(*args, **kwargs)

    setattr(owner, method, watched)


def watch_streams(me, layers, other):
    """Those of the exchanges, and those of `other(layer)`. Ranks differ in which are late."""
    exchanging, computing = set(), set()
    for layer in layers:
        for method in ("dispatch", "combine"):
            watch(me, layer.token_dispatcher._comm_manager, method, exchanging, me.rank == 1)
        watch(me, other(layer), "forward", computing, me.rank == 2)
    return exchanging, computing


def assert_apart(me, exchanging, computing):
    assert len(exchanging) == len(computing) == 1
    assert me.device.type == "cpu" or exchanging != computing


@pytest.mark.ranks(RANKS, backends=ONE_MOVER)
@pytest.mark.parametrize("kind", ["fp32", "bf16", "rank capacity", "full recompute"])
def test_1f1b_overlap(me, kind):
    settings = {"dtype": torch.bfloat16, "moe_router_dtype": "fp32"} if kind == "bf16" else {}
    only_ours = {
        "bf16": {"overlap_moe_expert_parallel_comm": True},
        "rank capacity": GROUPED_TENSOR | {"moe_expert_rank_capacity_factor": 16.0},
        "full recompute": FULL_RECOMPUTE,
    }
    if kind == "full recompute":
        needs("0.21")
    ours = make_model(me, "hybrid_ep", **settings, **only_ours.get(kind, {}))
    # Megatron's validation wants 16 bits, but only fp32 would show a small error.
    ours.config.overlap_moe_expert_parallel_comm = True
    layers = [layer.mlp for layer in ours.decoder.layers]
    for layer in layers if kind == "rank capacity" else ():
        use_grouped_experts(me, layer)
    streams = watch_streams(me, layers, lambda layer: layer.experts)
    schedules = set()
    watch(me, ours, "build_schedule_plan", schedules, late=False)
    results, right = step_model(me, ours), step_model(me, make_model(me, "alltoall", **settings))
    assert schedules
    assert_apart(me, *streams)
    assert_close(results, right, 8 if kind == "bf16" else REORDERED)


@pytest.mark.ranks(RANKS, backends=ONE_MOVER)
@pytest.mark.parametrize("budget", [False, True])
def test_shared_expert_overlap(me, budget):
    needs("0.18")
    shared = {"moe_shared_expert_intermediate_size": 32}
    overlapped = shared | {"moe_shared_expert_overlap": True}
    if budget:
        ours = make_budgeted_layer(me, 16.0, **overlapped)
    else:
        ours = make_layer(me, "hybrid_ep", **overlapped)
    theirs = make_layer(me, "alltoall", **shared)
    streams = watch_streams(me, [ours], lambda layer: layer.shared_experts.linear_fc1)
    for sequence in (12, 10):
        results = train_step(me, ours, sequence, micro_batches=2)[1]
        torch.cuda.synchronize()
        assert_close(results, train_step(me, theirs, sequence, micro_batches=2)[1], REORDERED)
    assert_apart(me, *streams)


@pytest.mark.ranks(RANKS, backends=["cpu"])
def test_full_recompute(me):
    ours, theirs = make_model(me, "hybrid_ep", **FULL_RECOMPUTE), make_model(me, "alltoall")
    assert_close(step_model(me, ours), step_model(me, theirs), REORDERED)


@pytest.mark.ranks(RANKS, backends=ONE_MOVER)
def test_pp2_by_ep2(me):
    sizes = {"pipeline_model_parallel_size": 2, "expert_model_parallel_size": 2}
    use_layout(me, **sizes)
    ours, theirs = (
        step_model(me, make_model(me, name, **sizes, pipeline_dtype=torch.float32))
        for name in ("hybrid_ep", "alltoall")
    )
    assert ("losses" in ours) == (me.rank >= 2)
    assert_close(ours, theirs, REORDERED)


@pytest.mark.ranks(RANKS, backends=ONE_MOVER)
def test_dp2_by_ep2(me):
    from megatron.core import distributed, parallel_state

    use_layout(me, expert_model_parallel_size=2)
    assert parallel_state.get_expert_data_parallel_world_size() == 2
    results = []
    for name in ("hybrid_ep", "alltoall"):
        model = make_model(me, name, expert_model_parallel_size=2)
        # Gradients are then reduced on other groups, between our exchanges.
        options = distributed.DistributedDataParallelConfig(
            overlap_grad_reduce=True, bucket_size=8192
        )
        model = distributed.DistributedDataParallel(model.config, options, model)
        model.config.no_sync_func = model.no_sync
        model.config.finalize_model_grads_func = distributed.finalize_model_grads
        step_model(me, model)  # from which it learns when each bucket is full
        model.zero_grad_buffer()
        results.append(step_model(me, model, seed=1))
    assert_close(*results, REORDERED)


def allow_child_writers(me):
    """0.16 saves from child processes, and would keep one of them for good."""
    name = "megatron.core.dist_checkpointing.strategies.filesystem_async"
    if importlib.util.find_spec(name):
        me.patch(multiprocessing.current_process(), "daemon", False)
        manager = me.cleanup.enter_context(multiprocessing.get_context("fork").Manager())
        writers = importlib.import_module(name)
        me.patch(writers, "_results_queue", manager.Queue())
        me.patch(writers, "_process_memory", lambda: 0)  # without psutil, it hangs the save


def learn(me, model, seed):
    results = step_model(me, model, seed, micro_batches=1)
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return results


@pytest.mark.ranks(RANKS, backends=["cpu"])
@pytest.mark.parametrize(
    "names", [("hybrid_ep", "alltoall"), ("alltoall", "hybrid_ep")], ids="-".join
)
def test_a_checkpoint_resumes_under_the_other_dispatcher(me, names, tmp_path):
    from megatron.core import dist_checkpointing

    allow_child_writers(me)
    saver, resumer = (make_model(me, name) for name in names)
    for weight in saver.parameters():
        weight.data *= 1.25  # so that it differs from its twin
    step_model(me, saver, micro_batches=1)
    assert saver.sharded_state_dict().keys() == resumer.sharded_state_dict().keys()
    dist_checkpointing.save(saver.sharded_state_dict(), str(tmp_path))
    resumer.load_state_dict(dist_checkpointing.load(resumer.sharded_state_dict(), str(tmp_path)))
    for seed in (1, 2):
        assert_close(learn(me, resumer, seed), learn(me, saver, seed), REORDERED)
