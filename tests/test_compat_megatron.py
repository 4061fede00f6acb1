"""Unpatched Megatron, given only `hybrid_ep.compat.install()`, against its own `alltoall`."""

import dataclasses
import sys
import warnings

import pytest
import torch

import hybrid_ep.compat
from megatron_integration import _cpu_stand_ins, _transformer_engine

from .conftest import runner
from .test_compat_install import ONE_MOVER

pytestmark = pytest.mark.megatron

RANKS = 4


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
def run():
    yield from runner(RANKS, prepare, nccl=True)


def make_layer(me, dispatcher, dtype=torch.float32, **settings):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.transformer_layer import TransformerLayer

    if unknown := settings.keys() - {field.name for field in dataclasses.fields(TransformerConfig)}:
        pytest.skip(f"this Megatron has no {unknown.pop()}")
    defaults = {"num_layers": 1, "hidden_size": 64, "num_attention_heads": 4}
    defaults |= {"num_moe_experts": 8, "moe_router_topk": 2, "moe_ffn_hidden_size": 32}
    defaults |= {"expert_model_parallel_size": RANKS, "add_bias_linear": False}
    defaults |= {"params_dtype": dtype, "bf16": dtype == torch.bfloat16, "init_method_std": 0.2}
    defaults |= {"moe_token_dispatcher_type": "alltoall", "moe_router_dtype": "fp32"}
    if dispatcher != "alltoall":
        defaults |= {"moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": dispatcher}
    config = TransformerConfig(**defaults | settings)
    torch.manual_seed(0)
    model_parallel_cuda_manual_seed(0)
    spec = get_gpt_layer_local_spec(num_experts=config.num_moe_experts)
    return TransformerLayer(config, spec.submodules).mlp.to(me.device)


def train_step(me, layer, sequence):
    """Every output and gradient of two micro-batches that are in flight together."""
    generator = torch.Generator().manual_seed(me.rank)
    tokens = torch.randn(4, sequence, 2, layer.config.hidden_size, generator=generator)
    tokens = tokens.to(me.device, layer.config.params_dtype)
    xs = [x.clone().requires_grad_() for x in tokens[:2]]
    ys = [layer(x)[0] for x in xs]
    for y, gradient in zip(ys, tokens[2:], strict=True):
        y.backward(gradient)
    results = {name: parameter.grad for name, parameter in layer.named_parameters()}
    return results | {"outputs": torch.cat(ys), "inputs": torch.cat([x.grad for x in xs])}


def check_against_alltoall(me, dispatcher, sequence, **settings):
    layer = make_layer(me, dispatcher, **settings)
    ours = train_step(me, layer, sequence)
    theirs = train_step(me, make_layer(me, "alltoall", **settings), sequence)
    assert ours.keys() == theirs.keys()
    for name, right in theirs.items():
        # alltoall rounds after each term of a sum, and we round once or twice.
        tolerance = 8 * torch.finfo(right.dtype).eps * float(right.abs().max())
        torch.testing.assert_close(
            ours[name], right, rtol=0, atol=tolerance, msg=lambda text, n=name: f"{n}: {text}"
        )

    fused = sys.modules["megatron.core.transformer.moe.fused_a2a"]
    buffer = fused._hybrid_ep_buffer if dispatcher == "hybridep" else fused._buffer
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
def test_padding_to_capacity_is_non_blocking(me):
    padding = {"moe_expert_capacity_factor": 1.5, "moe_pad_expert_input_to_capacity": True}
    check_against_alltoall(me, "hybridep", 12, **padding)


@pytest.mark.ranks(RANKS, backends=["cpu"])
def test_a_map_where_ids_are_the_default(me):
    check_against_alltoall(me, "hybridep", 12, moe_hybridep_routing_map_mode="bool")
