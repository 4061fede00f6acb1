"""Settings that we cannot serve. They are refused when the model is built, not hours later."""

from typing import Any

import torch.distributed as dist

from ._buffers import unwrapped
from ._manager import NEEDS_CAPACITY, has_capacity

MAX_EXPERTS = 8192  # a buffer's limit, which it would report only at the first forward pass
_REASONS = {
    "moe_virtual_expert_load_balance": "it does not move experts between ranks",
    "moe_ep_invariant_combine": "the order of its sums depends on where the experts are",
    "moe_megakernel_backend": "a megakernel moves the tokens itself",
}


def refuse_settings(config: Any) -> None:
    for setting, reason in _REASONS.items():
        if getattr(config, setting, None):
            raise _refusal(setting, reason)


def refuse_layer(config: Any, group: dist.ProcessGroup, num_experts: int) -> None:
    refuse_settings(config)
    if dist.get_backend(unwrapped(group)) == "fake":
        raise _refusal("fake_process_group", "it would wait for peers that do not exist")
    if num_experts > MAX_EXPERTS:
        raise _refusal(
            "num_moe_experts",
            f"times expert_tensor_parallel_size it is {num_experts:,}, past the limit of "
            f"{MAX_EXPERTS:,}",
        )
    if _captures_dispatch(config) and not has_capacity(config):
        raise _refusal(
            f"cuda_graph_impl={config.cuda_graph_impl!r} over whole MoE layers",
            f"{NEEDS_CAPACITY}. Set one, or capture only attn, moe_router and moe_preprocess",
        )


def _captures_dispatch(config: Any) -> bool:
    # For inference, Megatron turns padding on later, or captures a dispatcher of its own. The
    # config of 0.16.1 does not say whether it will.
    kind = config.cuda_graph_impl
    pads_later = getattr(config, "moe_pad_experts_for_cuda_graph_inference", kind == "local")
    if kind == "none" or pads_later or config.transformer_impl == "inference_optimized":
        return False
    newer = hasattr(config, "cuda_graph_modules")
    scope = config.cuda_graph_modules if newer else config.cuda_graph_scope
    return not scope or any(part.name in ("moe", "full_iteration") for part in scope)


def _refusal(setting: str, reason: str) -> ValueError:
    return ValueError(f"The hybrid_ep dispatcher cannot serve {setting}: {reason}.")
