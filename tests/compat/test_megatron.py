"""Unpatched Megatron, given only `hybrid_ep.compat.install()`, against its own `alltoall`."""

import sys
import warnings

import pytest
import torch

import hybrid_ep.compat
from megatron_integration import _cpu_stand_ins, _transformer_engine

from ..conftest import runner
from ..megatron.layers import assert_close, make_layer, train_step
from ..megatron.ranks import ONE_MOVER, RANKS

pytestmark = pytest.mark.megatron

BUFFERS = {"hybridep": "_hybrid_ep_buffer", "deepep": "_buffer", "deepepv2": "_elastic_buffer"}


def prepare(device):
    warnings.simplefilter("ignore")
    torch._dynamo.config.disable = True
    hybrid_ep.compat.install()
    # The rest is what Megatron needs to run here at all, with any dispatcher.
    _transformer_engine.hide_if_unusable()
    if device.type == "cpu":
        _cpu_stand_ins.apply()
    from megatron.core import parallel_state
    from megatron.core.transformer.moe import moe_utils

    vars(moe_utils).setdefault("te_general_gemm", None)
    parallel_state.initialize_model_parallel(expert_model_parallel_size=RANKS)


@pytest.fixture(scope="module")
def run(nursery):
    yield from runner(nursery, RANKS, prepare, nccl=True)


def check_against_alltoall(me, dispatcher, sequence, **settings):
    settings["moe_router_dtype"] = "fp32"
    layer = make_layer(me, "flex", moe_flex_dispatcher_backend=dispatcher, **settings)
    twin = make_layer(me, "alltoall", **settings)
    assert_close(*(train_step(me, one, sequence, micro_batches=2)[1] for one in (layer, twin)))

    fused = sys.modules["megatron.core.transformer.moe.fused_a2a"]
    buffer = getattr(fused, BUFFERS[dispatcher])
    assert type(buffer).__module__.startswith("hybrid_ep.compat")
    assert type(layer.token_dispatcher._comm_manager).__module__.startswith("megatron.core")


SETTINGS = {
    "fp32": {},
    "bf16": {"dtype": torch.bfloat16},
    "top-6 of 16, wider": {"num_moe_experts": 16, "moe_router_topk": 6, "hidden_size": 128},
    "capacity factor": {"moe_expert_capacity_factor": 0.75},
    "recompute": {"recompute_granularity": "selective", "recompute_modules": ["moe"]},
}


@pytest.mark.ranks(RANKS, backends=ONE_MOVER)
@pytest.mark.parametrize("dispatcher", ["hybridep", "deepep"])
@pytest.mark.parametrize("setting", SETTINGS)
def test_same_as_alltoall(me, dispatcher, setting):
    check_against_alltoall(me, dispatcher, (12, 31, 1, 8)[me.rank], **SETTINGS[setting])


@pytest.mark.ranks(RANKS, backends=ONE_MOVER)
@pytest.mark.parametrize(
    "setting", [pytest.param(s, marks=[pytest.mark.slow] * (s != "bf16")) for s in SETTINGS]
)
def test_deepepv2_is_the_same_as_alltoall(me, setting):
    """It makes a new buffer when a rank has more tokens than before, so ranks' must be equal."""
    if not hasattr(sys.modules["megatron.core.transformer.moe.fused_a2a"], BUFFERS["deepepv2"]):
        pytest.skip("this Megatron has no deepepv2")
    for sequence in (12, 31):
        check_against_alltoall(me, "deepepv2", sequence, **SETTINGS[setting])


@pytest.mark.ranks(RANKS, backends=ONE_MOVER)
def test_padding_to_capacity_is_non_blocking(me):
    padding = {"moe_expert_capacity_factor": 1.5, "moe_pad_expert_input_to_capacity": True}
    check_against_alltoall(me, "hybridep", 12, **padding)


@pytest.mark.ranks(RANKS, backends=["cpu"])
def test_a_map_where_ids_are_the_default(me):
    check_against_alltoall(me, "hybridep", 12, moe_hybridep_routing_map_mode="bool")
