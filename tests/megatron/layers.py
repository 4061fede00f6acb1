"""Megatron's MoE layers, and how one is compared with its twin on `alltoall`."""

import dataclasses

import pytest
import torch

from .ranks import RANKS

# Padding changes the shapes of the GEMMs, and a model adds up the rounding of several layers.
REORDERED = 64


def make_config(dispatcher, dtype=torch.float32, **settings):
    from megatron.core.transformer import TransformerConfig

    defaults = {"num_layers": 1, "hidden_size": 64, "num_attention_heads": 4}
    defaults |= {"num_moe_experts": 8, "moe_router_topk": 2, "moe_ffn_hidden_size": 32}
    defaults |= {"expert_model_parallel_size": RANKS, "add_bias_linear": False}
    defaults |= {"params_dtype": dtype, "bf16": dtype == torch.bfloat16, "init_method_std": 0.2}
    if unknown := settings.keys() - {field.name for field in dataclasses.fields(TransformerConfig)}:
        pytest.skip(f"this Megatron has no {unknown.pop()}")
    return TransformerConfig(moe_token_dispatcher_type=dispatcher, **defaults | settings)


def seeded_spec(config):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

    torch.manual_seed(0)
    model_parallel_cuda_manual_seed(0)
    return get_gpt_layer_local_spec(num_experts=config.num_moe_experts)


def make_layer(me, dispatcher, **settings):
    from megatron.core.transformer.transformer_layer import TransformerLayer

    config = make_config(dispatcher, **settings)
    return TransformerLayer(config, seeded_spec(config).submodules).mlp.to(me.device)


def make_twins(me, **settings):
    return make_layer(me, "hybrid_ep", **settings), make_layer(me, "alltoall", **settings)


def is_at_least(release):
    from megatron.core.package_info import MAJOR, MINOR

    return tuple(map(int, release.split("."))) <= (MAJOR, MINOR)


def needs(release):
    if not is_at_least(release):
        pytest.skip(f"Megatron has this from {release}")


def random_tokens(me, layer, sequence, seed):
    generator = torch.Generator().manual_seed(100 * seed + me.rank)
    tokens = torch.randn(sequence, 2, layer.config.hidden_size, generator=generator)
    return tokens.to(me.device, layer.config.params_dtype)


def train_step(me, layer, sequence=12, micro_batches=1, **arguments):
    """What the experts were given, and every output and gradient."""
    given = []
    layer.zero_grad()
    hook = layer.experts.register_forward_pre_hook(lambda _, inputs: given.append(inputs))
    xs = [random_tokens(me, layer, sequence, n).requires_grad_() for n in range(micro_batches)]
    ys = [layer(x, **arguments)[0] for x in xs]
    for n, y in enumerate(ys):
        y.backward(random_tokens(me, layer, sequence, 50 + n))
    hook.remove()
    results = {name: parameter.grad for name, parameter in layer.named_parameters()}
    return given, results | {"outputs": torch.cat(ys), "inputs": torch.cat([x.grad for x in xs])}


def assert_close(ours, theirs, roundings=8):
    assert ours.keys() == theirs.keys()
    for name, right in theirs.items():
        # alltoall rounds after each term of a sum, and we round once or twice.
        tolerance = roundings * torch.finfo(right.dtype).eps * float(right.detach().abs().max())
        torch.testing.assert_close(
            ours[name], right, rtol=0, atol=tolerance, msg=lambda text, n=name: f"{n}: {text}"
        )
