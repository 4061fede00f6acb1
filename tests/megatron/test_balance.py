"""Spare experts against plain `alltoall`. test_training.py has them in whole runs."""

import contextlib
import functools
import gc
import io
import weakref

import pytest
import torch

import hybrid_ep
from megatron_integration import _buffers

from .balanced import (
    BF16,
    KINDS,
    make_balanced_twins,
    make_skewed,
    moe_layers,
    watch_replicas,
)
from .layers import REORDERED, assert_close, make_config, make_layer, needs, train_step
from .models import step_model
from .ranks import ONE_MOVER, RANKS, run, use_layout, use_new_buffers, use_options  # noqa: F401
from .test_schedules import FULL_RECOMPUTE, allow_child_writers, learn

pytestmark = pytest.mark.megatron
everywhere = pytest.mark.ranks(RANKS, backends=ONE_MOVER)
on_the_cpu = pytest.mark.ranks(RANKS, backends=["cpu"])


def cases(names, quick):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in names]


def assert_follows(ours, theirs, kind="sequential"):
    if not kind.startswith("TE"):
        return assert_close(ours, theirs, 8 if "bf16" in kind else REORDERED)
    # FP8 weight gradients are quantised down the columns, in blocks that a replica cuts anew. A
    # missing replica's share, or another layer's weights, is off by ten times as much.
    tolerance = 0.02 if kind == "TE" else 0.06
    assert ours.keys() == theirs.keys()
    for name, right in theirs.items():
        assert (ours[name] - right).float().norm() <= tolerance * right.float().norm(), name


def check_step(me, ours, theirs, kind="sequential"):
    replicated = watch_replicas(me)
    assert_follows(step_model(me, ours), step_model(me, theirs), kind)
    assert replicated() > 0


@everywhere
@pytest.mark.parametrize("kind", KINDS)
def test_same_as_alltoall(me, kind):
    ours, theirs = make_balanced_twins(me, kind)
    check_step(me, ours, theirs, kind)
    with torch.no_grad():
        layers = moe_layers(ours)[0], moe_layers(theirs)[0]
        tokens = torch.randn(8, 2, ours.config.hidden_size).to(me.device, ours.config.params_dtype)
        assert_follows(*({"outputs": layer(tokens)[0]} for layer in layers), kind)


DEEPSEEK = {
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_shared_expert_intermediate_size": 32,
    "gated_linear_unit": True,
    "activation_func": torch.nn.functional.silu,
}
SETTINGS = {
    "DeepSeek": DEEPSEEK,
    "bf16": BF16,
    "one slot": {"spare_experts": 1},
    "more slots than experts": {"spare_experts": 5},
    "one expert takes all": {
        "skew": (99, *[0] * 7),
        "moe_router_topk": 1,
        "moe_router_pre_softmax": True,
    },
    "one expert a rank": {"num_moe_experts": 4, "skew": (4, 0, 0, -2)},
    "biases": {"add_bias_linear": True},
    "capacity factor": {"moe_expert_capacity_factor": 1.5},
    "shared-expert overlap": DEEPSEEK | {"moe_shared_expert_overlap": True},
    "recompute": {"recompute_granularity": "selective", "recompute_modules": ["moe"]},
    "full recompute": FULL_RECOMPUTE,
    "activation recompute": {
        "kind": "stand-in",
        "recompute_granularity": "selective",
        "recompute_modules": ["moe_act"],
    },
}


@everywhere
@pytest.mark.parametrize(
    "setting", cases(SETTINGS, ["DeepSeek", "one expert takes all", "recompute"])
)
def test_a_setting(me, setting):
    if setting == "shared-expert overlap":
        needs("0.18")
    if setting == "activation recompute":
        needs("0.20")  # without Transformer Engine
    check_step(me, *make_balanced_twins(me, **SETTINGS[setting]), kind=setting)


@everywhere
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["TE", "TE blockwise"])
@pytest.mark.parametrize("setting", ["DeepSeek", "recompute", "activation recompute", "one slot"])
def test_a_setting_with_transformer_engine(me, setting, kind):
    check_step(me, *make_balanced_twins(me, **SETTINGS[setting] | {"kind": kind}), kind)


@everywhere
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["TE blockwise", "TE fp8 params"])
def test_layers_in_bf16_beside_layers_in_fp8(me, kind):
    settings = {"first_last_layers_bf16": True, "num_layers": 4}
    check_step(me, *make_balanced_twins(me, kind, **settings), kind)


@pytest.mark.ranks("2x2", backends=ONE_MOVER)
def test_two_nodes(me):
    use_options(me, ranks_per_node=2)
    check_step(me, *make_balanced_twins(me))


@everywhere
@pytest.mark.slow
def test_expert_tensor_parallelism(me):
    sizes = {"expert_model_parallel_size": 2, "expert_tensor_parallel_size": 2}
    use_layout(me, **sizes)
    check_step(me, *make_balanced_twins(me, **sizes))


@everywhere
@pytest.mark.slow
def test_pp2_by_ep2(me):
    sizes = {"pipeline_model_parallel_size": 2, "expert_model_parallel_size": 2}
    use_layout(me, **sizes)
    check_step(me, *make_balanced_twins(me, **sizes, pipeline_dtype=torch.float32, num_layers=4))


@everywhere
def test_uneven_ranks_with_micro_batches_in_flight(me):
    ours, theirs = (moe_layers(model)[0] for model in make_balanced_twins(me))
    replicated, sequence = watch_replicas(me), (12, 31, 1, 8)[me.rank]
    first, second, right = (
        train_step(me, layer, sequence, micro_batches=3)[1] for layer in (ours, ours, theirs)
    )
    assert replicated() > 0
    assert_close(first, right, REORDERED)
    assert_close(first, second, 0)


@on_the_cpu
@pytest.mark.slow
@pytest.mark.parametrize("frozen", ["linear_fc1", "linear_fc"])
def test_frozen_experts(me, frozen):
    results = []
    for model in make_balanced_twins(me):
        for name, weight in model.named_parameters():
            weight.requires_grad_(not ("experts" in name and frozen in name))
        found = step_model(me, model)
        results.append({name: value for name, value in found.items() if value is not None})
    assert_follows(*results)


def in_ddp(me, model, **options):
    """On a side stream, as Megatron's training builds it. Its hooks then run on that stream."""
    from megatron.core import distributed

    options = distributed.DistributedDataParallelConfig(
        overlap_grad_reduce=True, grad_reduce_in_fp32=True, bucket_size=4096, **options
    )
    options.delay_wgrad_compute = model.config.delay_wgrad_compute
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        model = distributed.DistributedDataParallel(model.config, options, model)
    torch.cuda.synchronize()
    model.config.no_sync_func = model.no_sync
    model.config.finalize_model_grads_func = distributed.finalize_model_grads
    return model


def return_late(me):
    """So that a reduction which did not wait for the replicas' gradients would miss them."""
    return_gradients = hybrid_ep.return_gradients

    def late(*arguments, **options):
        me.dawdle(0.005)
        return_gradients(*arguments, **options)

    me.patch(hybrid_ep, "return_gradients", late)


def allow_delay(me):
    """Megatron's validation wants 16 bits and Transformer Engine, so this is set afterwards."""
    from megatron.core.tensor_parallel import RowParallelLinear
    from megatron.core.transformer import TransformerConfig

    validate = TransformerConfig.__post_init__

    def validate_then_delay(config):
        validate(config)
        config.delay_wgrad_compute = True

    me.patch(TransformerConfig, "__post_init__", validate_then_delay)
    me.patch(RowParallelLinear, "backward_dw", lambda _: None, False)  # which 0.16 lacks


SCHEDULES = ["plain", "fused", "fused 1F1B", "delayed 1F1B", "fused delayed 1F1B"]


@everywhere
@pytest.mark.parametrize("schedule", cases(SCHEDULES, ["fused", "fused delayed 1F1B"]))
@pytest.mark.parametrize("kind", cases(KINDS, ["stand-in", "TE blockwise"]))
def test_gradients_reach_ddp_before_it_reduces_them(me, kind, schedule):
    if "delayed" in schedule:
        if kind == "sequential":
            pytest.skip("only grouped experts delay their weight gradients")
        allow_delay(me)
    use_layout(me, expert_model_parallel_size=2)
    return_late(me)
    settings = {
        "expert_model_parallel_size": 2,
        "gradient_accumulation_fusion": "fused" in schedule,
    }
    results, replicated = [], watch_replicas(me)
    for model in make_balanced_twins(me, kind, **settings):
        model.config.overlap_moe_expert_parallel_comm = "1F1B" in schedule
        model = in_ddp(me, model)
        for seed in range(2):  # from the first, it learns when each bucket is full
            model.zero_grad_buffer()
            for module in model.modules():  # as Megatron does under FP8
                if hasattr(module, "is_first_microbatch"):
                    module.is_first_microbatch = True
            found = step_model(me, model, seed)
        results.append(found)
    assert replicated() > 0
    assert_follows(*results, kind)


@everywhere
@pytest.mark.slow
def test_1f1b_overlap_with_full_recompute(me):
    needs("0.21")
    ours, theirs = make_balanced_twins(me, **FULL_RECOMPUTE)
    ours.config.overlap_moe_expert_parallel_comm = True
    check_step(me, ours, theirs)


@everywhere
def test_a_weight_is_gathered_before_it_is_copied(me):
    """As after a distributed optimizer's step, a rank's weights are right only in its own shard."""
    use_layout(me, expert_model_parallel_size=2)
    results = []
    for model in make_balanced_twins(me, expert_model_parallel_size=2):
        model = in_ddp(me, model, use_distributed_optimizer=True, overlap_param_gather=True)
        for group in model.expert_parallel_bucket_groups:
            own = group.intra_distributed_optimizer_instance_rank
            for bucket in group.buckets:
                bucket.param_data.data.chunk(2)[1 - own].zero_()
        results.append({"losses": step_model(me, model)["losses"]})
    assert_follows(*results)


@on_the_cpu
@pytest.mark.parametrize("kind", ["sequential", "stand-in"])
def test_replicas_are_no_part_of_the_model(me, kind):
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    use_options(me, min_replica_rows=0)
    seen = []
    for spare_experts in (0, 2):
        use_options(me, spare_experts=spare_experts)
        model = make_skewed(me, "hybrid_ep", kind)
        step_model(me, model, micro_batches=1)
        weights = {name: value for name, value in model.state_dict().items() if value is not None}
        streams = get_cuda_rng_tracker().get_states() | {"torch": torch.get_rng_state()}
        seen.append(
            (list(model.state_dict()), list(dict(model.named_modules())), weights | streams)
        )
    assert seen[0][:2] == seen[1][:2]
    assert all(torch.equal(value, seen[1][2][name]) for name, value in seen[0][2].items())


@on_the_cpu
@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1], ids=["then off", "then on"])
def test_a_checkpoint_resumes_with_the_other_setting(me, order, tmp_path):
    from megatron.core import dist_checkpointing

    allow_child_writers(me)
    saver, resumer = make_balanced_twins(me)[::order]
    for weight in saver.parameters():
        weight.data *= 1.25  # so that it differs from its twin
    step_model(me, saver, micro_batches=1)
    dist_checkpointing.save(saver.sharded_state_dict(), str(tmp_path))
    resumer.load_state_dict(dist_checkpointing.load(resumer.sharded_state_dict(), str(tmp_path)))
    for seed in (1, 2):
        assert_follows(learn(me, resumer, seed), learn(me, saver, seed))


@everywhere
@pytest.mark.parametrize("kind", ["sequential", "TE blockwise"])
def test_layers_share_the_slots_and_keep_no_copy_for_backward(me, kind):
    from megatron_integration import _replicas

    me.patch(_replicas, "_SLOTS", weakref.WeakValueDictionary())
    model, _ = make_balanced_twins(me, kind, num_layers=3)
    fetched, replicate = [], hybrid_ep.replicate

    def watched(*arguments):
        assert sum(earlier() is not None for earlier in fetched) < 2  # a layer has two weights
        fetched.append(weakref.ref(copies := replicate(*arguments)))
        return copies

    me.patch(hybrid_ep, "replicate", watched)
    step_model(me, model, micro_batches=1)
    # The last layer finds its weights still in the slots.
    assert len(fetched) == 2 * (3 + 2) and len(_replicas._SLOTS) == 1
    [slots] = _replicas._SLOTS.values()
    assert hasattr(slots.weights["linear_fc1.weight"][0], "quantize_") == (kind != "sequential")
    del model, slots
    gc.collect()
    assert not _replicas._SLOTS


@on_the_cpu
def test_small_experts_get_no_replicas_unless_asked_for(me):
    from megatron_integration._balance import rows_that_pay

    assert 500 < rows_that_pay(44_000_000) < 2000 < rows_that_pay(4_700_000)
    use_new_buffers(me)
    use_options(me, spare_experts=2)
    replicated = watch_replicas(me)
    with contextlib.redirect_stdout(output := io.StringIO()):
        results = step_model(me, make_skewed(me, "hybrid_ep"), micro_batches=1)
    assert replicated() == 0
    assert_follows(results, step_model(me, make_skewed(me, "alltoall"), micro_batches=1))
    line = f"A rank has 2 spare expert(s), each for at least {rows_that_pay(2 * 64 * 32):,} rows."
    assert (line in output.getvalue()) == (me.rank == 0)


@on_the_cpu
@pytest.mark.parametrize(("option", "spare_experts"), [(0, 2), (3, 3)])
def test_megatrons_flag_asks_for_our_balancing(me, option, spare_experts):
    """With a recipe that Megatron's own balancer refuses."""
    use_new_buffers(me)
    use_options(me, spare_experts=option, min_replica_rows=0)
    ours = make_skewed(me, "hybrid_ep", moe_virtual_expert_load_balance=True, **DEEPSEEK)
    check_step(me, ours, make_skewed(me, "alltoall", **DEEPSEEK))
    assert [buffer.spare_experts for _, buffer in _buffers.every_buffer()] == [spare_experts]
    with pytest.raises(ValueError, match="Virtual-expert load balancing requires"):
        make_config("alltoall", moe_virtual_expert_load_balance=True)


def balance_later(me, **changes):
    """For settings that Megatron itself would refuse here, where it has no Transformer Engine."""
    layer = make_layer(me, "hybrid_ep")
    use_options(me, spare_experts=2)
    vars(layer.config).update(changes)
    return layer, functools.partial(layer.token_dispatcher._balance, layer)


@on_the_cpu
def test_what_cannot_be_balanced_is_refused_by_name(me):
    refused = {
        "moe_expert_rank_capacity_factor": 2.0,
        "moe_single_grouped_weight": True,
        "use_transformer_engine_op_fuser": True,
        "cpu_offloading": True,
        "fp4": "e2m1",
        "quant_recipe": object(),
        "expert_gtp_weight_remat_size": 2,
        "delay_wgrad_compute": True,
        "overlap_dispatch_backward_with_experts_wgrad": True,
    }
    for setting, value in refused.items():
        use_options(me, spare_experts=0)
        with pytest.raises(ValueError, match=f"Spare experts cannot serve {setting}: "):
            balance_later(me, **{setting: value})[1]()
    use_options(me, spare_experts=0)
    with pytest.raises(ValueError, match="cannot serve fp8_recipe='delayed'"):
        balance_later(me, fp8="e4m3", fp8_recipe="delayed")[1]()
    layer, balance = balance_later(me)
    layer.experts = type("GroupedMLP", (torch.nn.Module,), {})()
    with pytest.raises(ValueError, match=r"GroupedMLP \(moe_use_legacy_grouped_gemm\)"):
        balance()
    with pytest.raises(ValueError, match="cannot serve moe_pad_expert_input_to_capacity"):
        make_layer(
            me, "hybrid_ep", moe_expert_capacity_factor=1.0, moe_pad_expert_input_to_capacity=True
        )
    use_options(me, spare_experts=2047)
    with pytest.raises(ValueError, match=r"spare_experts=2047.* 8,196 experts and slots"):
        make_layer(me, "hybrid_ep")


@on_the_cpu
@pytest.mark.parametrize("change", ["adapter", "wrapper", "frozen in only some", "FSDP"])
def test_experts_that_change_after_they_are_built_are_refused(me, change):
    use_options(me, spare_experts=2)
    layer = make_layer(me, "hybrid_ep")
    linear = layer.experts.local_experts[0].linear_fc1
    if change == "adapter":
        linear.adapter = torch.nn.Linear(2, 2)
    elif change == "wrapper":
        linear.__class__ = type("wrapper", (type(linear),), {})
    elif change == "FSDP":
        linear.weight.__fsdp_param__ = True
    else:
        linear.weight.requires_grad_(False)
    with pytest.raises(ValueError, match=f"Spare experts cannot serve .*{change}"):
        train_step(me, layer)


@on_the_cpu
def test_a_layer_that_takes_the_slots_during_anothers_backward_is_an_error(me):
    use_new_buffers(me)
    first, second = moe_layers(make_balanced_twins(me)[0])
    tokens = torch.randn(4, 2, 64, requires_grad=True)

    def intrude(_, __, output):
        output[0].register_hook(lambda _: second(tokens) and None)

    first.experts.register_forward_hook(intrude)
    with pytest.raises(hybrid_ep.HybridEPError, match="took the slots that they share"):
        first(tokens)[0].sum().backward()
