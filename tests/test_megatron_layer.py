"""A Megatron `MoELayer` on hybrid_ep against its twin on `alltoall`."""

import dataclasses
import warnings

import pytest
import torch

import hybrid_ep
import megatron_integration

from .conftest import runner

pytestmark = pytest.mark.megatron

RANKS = 4
ONE_MOVER = ["cpu", "cuda-bulk"]


def prepare(device):
    """In each worker. Megatron's groups are NCCL's on the GPU."""
    warnings.simplefilter("ignore")
    torch._dynamo.config.disable = True
    if device.type == "cpu":
        from megatron_integration import _cpu_stand_ins

        _cpu_stand_ins.apply()
    megatron_integration.install()
    megatron_integration.install()
    from megatron.core import parallel_state

    parallel_state.initialize_model_parallel(expert_model_parallel_size=RANKS)


@pytest.fixture(scope="module")
def run():
    yield from runner(RANKS, prepare, nccl=True)


def make_config(dispatcher, dtype=torch.float32, **settings):
    from megatron.core.transformer import TransformerConfig

    defaults = {"num_layers": 1, "hidden_size": 64, "num_attention_heads": 4}
    defaults |= {"num_moe_experts": 8, "moe_router_topk": 2, "moe_ffn_hidden_size": 32}
    defaults |= {"expert_model_parallel_size": RANKS, "add_bias_linear": False}
    defaults |= {"params_dtype": dtype, "bf16": dtype == torch.bfloat16, "init_method_std": 0.2}
    if unknown := settings.keys() - {field.name for field in dataclasses.fields(TransformerConfig)}:
        pytest.skip(f"this Megatron has no {unknown.pop()}")
    return TransformerConfig(moe_token_dispatcher_type=dispatcher, **defaults | settings)


def make_layer(me, dispatcher, **settings):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
    from megatron.core.transformer.transformer_layer import TransformerLayer

    config = make_config(dispatcher, **settings)
    torch.manual_seed(0)
    model_parallel_cuda_manual_seed(0)
    spec = get_gpt_layer_local_spec(num_experts=config.num_moe_experts)
    return TransformerLayer(config, spec.submodules).mlp.to(me.device)


def random_tokens(me, layer, sequence, seed):
    generator = torch.Generator().manual_seed(100 * seed + me.rank)
    tokens = torch.randn(sequence, 2, layer.config.hidden_size, generator=generator)
    return tokens.to(me.device, layer.config.params_dtype)


def train_step(me, layer, sequence=12, micro_batches=1, **arguments):
    """What the experts were given, and every output and gradient."""
    given = []
    hook = layer.experts.register_forward_pre_hook(lambda _, inputs: given.append(inputs))
    xs = [random_tokens(me, layer, sequence, n).requires_grad_() for n in range(micro_batches)]
    ys = [layer(x, **arguments)[0] for x in xs]
    for n, y in enumerate(ys):
        y.backward(random_tokens(me, layer, sequence, 50 + n))
    hook.remove()
    results = {name: parameter.grad for name, parameter in layer.named_parameters()}
    return given, results | {"outputs": torch.cat(ys), "inputs": torch.cat([x.grad for x in xs])}


def assert_close(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, right in theirs.items():
        # alltoall rounds after each term of a sum, and we round once or twice.
        tolerance = 8 * torch.finfo(right.dtype).eps * float(right.abs().max())
        torch.testing.assert_close(
            ours[name], right, rtol=0, atol=tolerance, msg=lambda text, n=name: f"{n}: {text}"
        )


SETTINGS = {
    "fp32": {},
    "bf16": {"dtype": torch.bfloat16, "moe_router_dtype": "fp32"},
    "bf16 probs": {"dtype": torch.bfloat16},
    "top-6 of 16": {"num_moe_experts": 16, "moe_router_topk": 6},
    "one expert a rank": {"num_moe_experts": 4},
    "capacity factor": {"moe_expert_capacity_factor": 0.75},
    "recompute": {"recompute_granularity": "selective", "recompute_modules": ["moe"]},
    "shared expert": {"moe_shared_expert_intermediate_size": 32},
}


@pytest.mark.ranks(RANKS, backends=ONE_MOVER)
@pytest.mark.parametrize("setting", SETTINGS)
def test_same_as_alltoall(me, setting):
    ours, theirs = (make_layer(me, name, **SETTINGS[setting]) for name in ("hybrid_ep", "alltoall"))
    assert isinstance(ours.token_dispatcher, megatron_integration.HybridEPTokenDispatcher)
    assert not isinstance(theirs.token_dispatcher, megatron_integration.HybridEPTokenDispatcher)
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    sequence = (12, 31, 1, 8)[me.rank]
    given, results = train_step(me, ours, sequence, micro_batches=2)
    right_given, right_results = train_step(me, theirs, sequence, micro_batches=2)
    for (rows, counts, probs), right in zip(given, right_given, strict=True):
        assert torch.equal(rows, right[0])
        assert counts.device.type == "cpu" and counts.tolist() == right[1].tolist()
        assert torch.equal(probs, right[2])
    assert_close(results, right_results)


@pytest.mark.ranks(RANKS, backends=ONE_MOVER)
def test_quantised_experts_get_padded_rows_and_counts(me):
    from megatron.core.transformer.moe.moe_utils import get_align_size_for_quantization

    ours, theirs = make_layer(me, "hybrid_ep"), make_layer(me, "alltoall")
    # For the dispatcher alone: real FP8 experts need Transformer Engine.
    manager = ours.token_dispatcher._comm_manager
    manager._config = make_config("hybrid_ep")
    manager._config.fp8, manager._config.fp8_recipe = "e4m3", "mxfp8"
    multiple = get_align_size_for_quantization(manager._config)
    [(rows, counts, _)], results = train_step(me, ours)
    [(_, real_counts, _)], right_results = train_step(me, theirs)
    assert multiple == 32 and counts.tolist() == [n + -n % 32 for n in real_counts.tolist()]
    assert len(rows) == counts.sum()
    assert_close(results, right_results)


@pytest.mark.ranks(RANKS, backends=ONE_MOVER)
def test_index_routing_and_a_padding_mask(me):
    """Through the dispatcher itself: Megatron's router gives ids only with Transformer Engine."""
    layer = make_layer(me, "hybrid_ep")
    manager, x = layer.token_dispatcher._comm_manager, random_tokens(me, layer, 6, 0).view(12, -1)
    probs = torch.rand(12, 8, device=me.device)
    ids = probs.topk(2).indices
    boolean = torch.zeros_like(probs, dtype=torch.bool).scatter_(1, ids, True)
    mask = torch.zeros(2, 6, dtype=torch.bool, device=me.device)
    mask[1, 4:] = True  # tokens 9 and 11, sequence-first
    right = x * (probs * boolean).sum(1, keepdim=True)
    right[[9, 11]] = 0
    for routing in (ids.short(), boolean):
        manager.setup_metadata(routing, probs, padding_mask=mask)
        rows, row_probs = manager.get_permuted_hidden_states_by_experts(manager.dispatch(x))
        torch.testing.assert_close(manager.combine(rows * row_probs[:, None]), right)


@pytest.mark.ranks(RANKS, backends=ONE_MOVER)
def test_layers_share_one_buffer_with_the_users_num_sms(me):
    built, build = [], hybrid_ep.Buffer
    hybrid_ep.Buffer = lambda *args, **kwargs: built.append(kwargs) or build(*args, **kwargs)
    me.cleanup.callback(setattr, hybrid_ep, "Buffer", build)
    for hidden, sequence in ((64, 4), (64, 40), (32, 4)):
        layer = make_layer(me, "hybrid_ep", hidden_size=hidden, moe_hybridep_num_sms=5)
        train_step(me, layer, sequence)
    assert [(kwargs["num_sms"], kwargs["device"]) for kwargs in built] == [(5, me.device)]


@pytest.mark.ranks(RANKS, backends=ONE_MOVER)
def test_every_buffer_is_suspended_and_resumed(me):
    from megatron_integration._buffers import every_buffer

    layers = [make_layer(me, "hybrid_ep", num_moe_experts=experts) for experts in (4, 8)]
    before = [train_step(me, layer)[1]["outputs"] for layer in layers]
    megatron_integration.suspend()
    assert len(every_buffer()) >= 2 and not any(buffer.nbytes for _, buffer in every_buffer())
    megatron_integration.resume()
    for layer, right in zip(layers, before, strict=True):
        assert torch.equal(train_step(me, layer)[1]["outputs"], right)


@pytest.mark.ranks(RANKS, backends=["cpu"])
def test_the_flag_is_an_alias_and_other_flex_back_ends_are_untouched(me):
    config = make_config("hybrid_ep")
    assert config.moe_token_dispatcher_type == "flex"
    assert config.moe_flex_dispatcher_backend == "hybridep"
    layer = make_layer(me, "flex", moe_flex_dispatcher_backend="hybridep")
    assert isinstance(layer.token_dispatcher, megatron_integration.HybridEPTokenDispatcher)
    with pytest.raises(ImportError, match="DeepEP is not installed"):
        make_layer(me, "flex", moe_flex_dispatcher_backend="deepep")


@pytest.mark.ranks(RANKS, backends=["cpu"])
def test_a_setting_that_would_be_ignored_is_refused(me):
    config = make_config("hybrid_ep")
    config.moe_expert_rank_capacity_factor = 1.5
    with pytest.raises(ValueError, match="moe_expert_rank_capacity_factor"):
        megatron_integration.HybridEPTokenDispatcher(2, [0, 1], config)


@pytest.mark.ranks(RANKS, backends=["cpu"])
def test_an_unknown_megatron_is_refused_with_the_supported_versions(me):
    from megatron.core.transformer.moe import moe_layer

    me.cleanup.callback(
        setattr, moe_layer, "MoEFlexTokenDispatcher", moe_layer.MoEFlexTokenDispatcher
    )
    del moe_layer.MoEFlexTokenDispatcher
    with pytest.raises(hybrid_ep.HybridEPError, match=r"no MoEFlexToken.* 0\.16\.1 and 0\.21"):
        megatron_integration.install()
