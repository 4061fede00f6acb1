"""What `install()` changes, its options, and the settings that are refused."""

import pytest
import torch.distributed as dist

import hybrid_ep
import megatron_integration
from megatron_integration import _buffers

from .layers import assert_close, make_config, make_layer, needs_0_21, train_step
from .ranks import RANKS, run, use_new_buffers  # noqa: F401

pytestmark = pytest.mark.megatron
on_the_cpu = pytest.mark.ranks(RANKS, backends=["cpu"])


@on_the_cpu
def test_the_flag_is_an_alias_and_other_flex_back_ends_are_untouched(me):
    config = make_config("hybrid_ep")
    assert config.moe_token_dispatcher_type == "flex"
    assert config.moe_flex_dispatcher_backend == "hybridep"
    layer = make_layer(me, "flex", moe_flex_dispatcher_backend="hybridep")
    assert isinstance(layer.token_dispatcher, megatron_integration.HybridEPTokenDispatcher)
    with pytest.raises(ImportError, match="DeepEP is not installed"):
        make_layer(me, "flex", moe_flex_dispatcher_backend="deepep")


@on_the_cpu
def test_an_unknown_megatron_is_refused_with_the_supported_versions(me):
    from megatron.core.transformer.moe import moe_layer

    me.cleanup.callback(
        setattr, moe_layer, "MoEFlexTokenDispatcher", moe_layer.MoEFlexTokenDispatcher
    )
    del moe_layer.MoEFlexTokenDispatcher
    with pytest.raises(hybrid_ep.HybridEPError, match=r"no MoEFlexToken.* 0\.16\.1 and 0\.21"):
        megatron_integration.install()


def build_dispatcher(config):
    from megatron.core.transformer.moe.moe_utils import get_default_pg_collection

    groups = get_default_pg_collection()
    return megatron_integration.HybridEPTokenDispatcher(2, [0, 1], config, groups)


@on_the_cpu
@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("moe_virtual_expert_load_balance", True),
        ("moe_ep_invariant_combine", True),
        ("moe_megakernel_backend", "mok"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(me, setting, value):
    config = make_config("flex", moe_flex_dispatcher_backend="hybridep")
    setattr(config, setting, value)
    with pytest.raises(ValueError, match=f"cannot serve {setting}"):
        build_dispatcher(config)
    with pytest.raises(ValueError, match=f"cannot serve {setting}"):
        make_config("hybrid_ep", **{setting: value})


@on_the_cpu
def test_too_many_experts_and_a_fake_group_are_refused(me):
    build_dispatcher(make_config("hybrid_ep", num_moe_experts=8192))
    with pytest.raises(ValueError, match="limit of 8,192"):  # the dispatcher repeats this number
        me.buffer(num_experts=8196)
    with pytest.raises(ValueError, match=r"num_moe_experts.*8,196"):
        build_dispatcher(make_config("hybrid_ep", num_moe_experts=8196))
    me.patch(dist, "get_backend", lambda _: "fake")
    with pytest.raises(ValueError, match="fake_process_group"):
        build_dispatcher(make_config("hybrid_ep"))


@on_the_cpu
def test_graphs_of_whole_layers_are_refused_without_a_capacity(me):
    newer = hasattr(make_config("hybrid_ep"), "cuda_graph_modules")
    scope = "cuda_graph_modules" if newer else "cuda_graph_scope"
    padded = {"moe_expert_capacity_factor": 1.0, "moe_pad_expert_input_to_capacity": True}
    for kind in ("transformer_engine", *(["local", "full_iteration"] if newer else [])):
        whole = {"cuda_graph_impl": kind, scope: []}
        with pytest.raises(ValueError, match=r"cuda_graph_impl.*moe_pad_expert_input_to_capacity"):
            build_dispatcher(make_config("hybrid_ep", **whole))
        build_dispatcher(make_config("hybrid_ep", **whole, **padded))
    partial = {"cuda_graph_impl": "transformer_engine", scope: ["moe_router"]}
    build_dispatcher(make_config("hybrid_ep", **partial))


@on_the_cpu
def test_shared_expert_overlap_is_refused_where_flex_lacks_it(me):
    from megatron.core import __version__

    if not __version__.startswith("0.16"):
        pytest.skip("this Megatron has it")
    settings = {"moe_shared_expert_intermediate_size": 32, "moe_shared_expert_overlap": True}
    with pytest.raises(ValueError, match="moe_shared_expert_overlap"):
        make_layer(me, "hybrid_ep", **settings)


@on_the_cpu
def test_sequence_packing_needs_no_padding_flag_and_no_all_reduce(me):
    from megatron.core.transformer import transformer_config

    needs_0_21()
    me.patch(transformer_config, "is_te_min_version", lambda _: True)
    settings = {"sequence_packing_scheduler": "dp_balanced", "max_seqlen_per_dp_cp_rank": 64}
    sequence = (12, 31, 1, 8)[me.rank]
    right = train_step(me, make_layer(me, "alltoall", **settings), sequence)[1]
    ours = make_layer(me, "hybrid_ep", **settings)
    me.patch(dist, "all_reduce", None)
    assert_close(train_step(me, ours, sequence)[1], right)


@on_the_cpu
def test_the_timeout_reaches_the_buffer_of_later_layers(me):
    use_new_buffers(me)
    me.patch(megatron_integration.HybridEPTokenDispatcher, "_timeout", 600.0)
    train_step(me, make_layer(me, "hybrid_ep"))
    megatron_integration.install(timeout=77)
    megatron_integration.install()
    layer = make_layer(me, "hybrid_ep")
    train_step(me, layer)
    assert [b._exchange.config.timeout for _, b in _buffers.every_buffer()] == [600, 77]


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("timeout", 0, ValueError),
        ("timeout", float("nan"), ValueError),
        ("timeout", "1", TypeError),
        ("report_every", -1, ValueError),
        ("report_every", 1.5, TypeError),
        ("report_every", True, TypeError),
    ],
)
def test_a_wrong_option_is_refused(name, value, error):
    with pytest.raises(error, match=name):
        megatron_integration.install(**{name: value})
