"""What `install()` changes, its options, and the settings that are refused."""

import argparse
import contextlib
import copy
import io
import sys
import warnings

import pytest
import torch.distributed as dist

import hybrid_ep
import megatron_integration
from megatron_integration import _buffers

from .layers import assert_close, is_at_least, make_config, make_layer, train_step
from .ranks import RANKS, run, use_layout, use_new_buffers, use_options  # noqa: F401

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
    with pytest.raises(hybrid_ep.HybridEPError, match=r"no MoEFlexToken.* 0\.16 to 0\.21"):
        megatron_integration.install()


@on_the_cpu
@pytest.mark.parametrize(("minor", "count"), [(21, 0), (22, 1)])
def test_a_newer_megatron_gets_one_warning(me, minor, count):
    from megatron.core import package_info, parallel_state
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe import moe_layer, token_dispatcher

    # Megatron as it was before install(), until the end of the test.
    me.patch(moe_layer, "MoEFlexTokenDispatcher", token_dispatcher.MoEFlexTokenDispatcher)
    patched = [(TransformerConfig, "__post_init__"), (parallel_state, "initialize_model_parallel")]
    patched.append((moe_layer.MoELayer, "__init__"))
    if arguments := sys.modules.get("megatron.training.arguments"):
        patched.append((arguments, "add_megatron_arguments"))
    for owner, name in patched:
        me.patch(owner, name, getattr(owner, name).__wrapped__)
    me.patch(package_info, "MINOR", minor)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        megatron_integration.install()
        megatron_integration.install()
        train_step(me, make_layer(me, "hybrid_ep"))
    assert sum("0.22 is newer than 0.21" in str(each.message) for each in caught) == count


@on_the_cpu
def test_what_megatron_adds_to_its_managers_reaches_ours(me):
    from megatron.core.transformer.moe.token_dispatcher import _DispatchManager

    me.patch(_DispatchManager, "a_later_addition", lambda self: self.routing_map is None, False)
    assert make_layer(me, "hybrid_ep").token_dispatcher._comm_manager.a_later_addition()


@on_the_cpu
@pytest.mark.parametrize(
    "left", [{"moe_enable_deepep": True}, {"moe_flex_dispatcher_backend": "ncclep"}], ids=str
)
def test_another_back_end_left_in_a_recipe_is_overridden_by_name(me, left):
    with pytest.warns(match=f"moe_token_dispatcher_type='hybrid_ep' overrides {next(iter(left))}"):
        layer = make_layer(me, "hybrid_ep", **left)
    assert isinstance(layer.token_dispatcher, megatron_integration.HybridEPTokenDispatcher)


@on_the_cpu
def test_the_parsed_arguments_name_the_back_end_that_runs(me):
    arguments = pytest.importorskip("megatron.training.arguments")
    parser = arguments.add_megatron_arguments(argparse.ArgumentParser())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for name, backend in (("hybrid_ep", "hybridep"), ("flex", "deepep")):
            parsed = parser.parse_args(["--moe-token-dispatcher-type", name])
            assert parsed.moe_token_dispatcher_type == name
            assert parsed.moe_flex_dispatcher_backend == backend
    with pytest.warns(match="overrides moe_enable_deepep"):
        parsed = parser.parse_args(["--moe-token-dispatcher-type=hybrid_ep", "--moe-enable-deepep"])
    assert not parsed.moe_enable_deepep


def build_dispatcher(config):
    from megatron.core.transformer.moe.moe_utils import get_default_pg_collection

    groups = get_default_pg_collection()
    return megatron_integration.HybridEPTokenDispatcher(2, [0, 1], config, groups)


@on_the_cpu
@pytest.mark.parametrize(
    ("setting", "value"),
    [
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
    if is_at_least("0.18"):
        pytest.skip("this Megatron has it")
    settings = {"moe_shared_expert_intermediate_size": 32, "moe_shared_expert_overlap": True}
    with pytest.raises(ValueError, match="moe_shared_expert_overlap"):
        make_layer(me, "hybrid_ep", **settings)


@on_the_cpu
def test_sequence_packing_needs_no_padding_flag_and_no_all_reduce(me):
    from megatron.core.transformer import transformer_config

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
    use_options(me)
    train_step(me, make_layer(me, "hybrid_ep"))
    use_layout(me, expert_model_parallel_size=RANKS, distributed_timeout_minutes=45)  # only here
    train_step(me, make_layer(me, "hybrid_ep"))
    megatron_integration.install(timeout=77)
    megatron_integration.install()
    layer = make_layer(me, "hybrid_ep")
    train_step(me, layer)
    assert [b._exchange.config.timeout for _, b in _buffers.every_buffer()] == [600, 2700, 77]


@on_the_cpu
def test_the_size_of_a_node_comes_from_the_option_or_else_the_environment(me):
    use_new_buffers(me)
    name = "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN"
    environment = me.cleanup.enter_context(pytest.MonkeyPatch.context())
    environment.setenv(name, "eight")
    with pytest.raises(ValueError, match=f"{name}.*'eight'"):
        make_layer(me, "hybrid_ep")
    right = train_step(me, make_layer(me, "alltoall"))[1]
    for variable, option in (("72", None), ("2", None), ("2", 1)):
        environment.setenv(name, variable)
        use_options(me, ranks_per_node=option)
        assert_close(train_step(me, make_layer(me, "hybrid_ep"))[1], right)
    assert [buffer.ranks_per_node for _, buffer in _buffers.every_buffer()] == [4, 2, 1]


@on_the_cpu
def test_the_transport_reaches_the_buffer(me):
    use_new_buffers(me)
    use_options(me, transport="gin")
    train_step(me, make_layer(me, "hybrid_ep"))  # one node uses none, so the CPU will do
    assert [buffer.transport for _, buffer in _buffers.every_buffer()] == ["gin"]


@on_the_cpu
def test_one_rank_of_the_job_prints_one_line_at_start_up(me):
    use_layout(me, expert_model_parallel_size=2)
    use_new_buffers(me)
    use_options(me, ranks_per_node=1)
    with contextlib.redirect_stdout(output := io.StringIO()):
        for _ in range(2):
            train_step(me, make_layer(me, "hybrid_ep", expert_model_parallel_size=2))
    [(_, buffer)] = _buffers.every_buffer()
    line = (
        f"hybrid-ep {hybrid_ep.__version__} moves the tokens: 2 node(s) x 1 rank(s), "
        f"transport gloo, no SMs (CPU), {buffer.nbytes / 1e6:.1f} MB a rank.\n"
    )
    assert output.getvalue() == line * (me.rank == 0)


@on_the_cpu
@pytest.mark.parametrize("overlap", ["none", "1F1B", "shared expert", "1F1B within 40"])
def test_an_overlap_leaves_sms_to_the_gemms(me, overlap):
    use_new_buffers(me)
    settings = {"moe_hybridep_num_sms": 40 if "40" in overlap else None}
    layer = make_layer(me, "hybrid_ep", moe_shared_expert_intermediate_size=32, **settings)
    # The manager's own copy, so that the layer needs no schedule.
    config = layer.token_dispatcher._comm_manager._config = copy.copy(layer.config)
    config.overlap_moe_expert_parallel_comm = "1F1B" in overlap
    config.moe_shared_expert_overlap = overlap == "shared expert"
    train_step(me, layer)
    [(_, buffer)] = _buffers.every_buffer()
    assert buffer._exchange.config.num_sms == {"none": None, "1F1B within 40": 40}.get(overlap, 24)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("timeout", 0, ValueError),
        ("timeout", float("nan"), ValueError),
        ("timeout", "1", TypeError),
        ("transport", "rdma", ValueError),
        ("fp8", "blockwise", TypeError),
        ("fp8_dispatch", 1, TypeError),
        ("ranks_per_node", 0, ValueError),
        ("ranks_per_node", "8", TypeError),
        ("report_every", -1, ValueError),
        ("report_every", 1.5, TypeError),
        ("report_every", True, TypeError),
    ],
)
def test_a_wrong_option_is_refused(name, value, error):
    with pytest.raises(error, match=name):
        megatron_integration.install(**{name: value})
