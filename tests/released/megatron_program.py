"""Uses the Megatron adapter as release c603e00 had it, on two ranks. Never edit it."""

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayer

import megatron_integration


def make_layer(dispatcher):
    torch.manual_seed(0)
    model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=16,
        num_attention_heads=1,
        num_moe_experts=4,
        expert_model_parallel_size=2,
        add_bias_linear=False,
        moe_token_dispatcher_type=dispatcher,
    )
    return TransformerLayer(config, get_gpt_layer_local_spec(num_experts=4).submodules).mlp


dist.init_process_group("gloo")
parallel_state.initialize_model_parallel(expert_model_parallel_size=2)
megatron_integration.install(fp8_dispatch=False, report_every=0, timeout=300.0)
ours, theirs = make_layer("hybrid_ep"), make_layer("alltoall")
assert isinstance(ours.token_dispatcher, megatron_integration.HybridEPTokenDispatcher)
x = torch.randn(8 + dist.get_rank(), 2, 16)
first = ours(x)[0]
megatron_integration.suspend()
megatron_integration.resume()
assert torch.equal(ours(x)[0], first)
torch.testing.assert_close(first, theirs(x)[0])
dist.barrier()
print(f"rank {dist.get_rank()}: all right")
dist.destroy_process_group()
