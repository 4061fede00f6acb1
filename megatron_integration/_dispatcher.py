"""Megatron's flex dispatcher, with our manager in place of its own."""

from __future__ import annotations

from typing import Any

from megatron.core.transformer.moe.token_dispatcher import (
    MoEFlexTokenDispatcher,
    MoETokenDispatcher,
)

from ._manager import Manager

# Settings that would be silently ignored, and why.
_REFUSED = {
    "moe_expert_rank_capacity_factor": "its plans are exact, with no fixed budget of rows",
    "moe_virtual_expert_load_balance": "it does not move experts between ranks",
}


class FlexTokenDispatcher(MoEFlexTokenDispatcher):  # type: ignore[misc]
    """What `MoELayer` builds once we are installed: ours for `hybridep`, else Megatron's as it is.

    A class and not a function, because the layer also uses the name in `isinstance`.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        config = args[2] if len(args) > 2 else kwargs.get("config")
        ours = cls is FlexTokenDispatcher and (
            getattr(config, "moe_flex_dispatcher_backend", None) == "hybridep"
        )
        return object.__new__(HybridEPTokenDispatcher if ours else cls)


class HybridEPTokenDispatcher(FlexTokenDispatcher):
    """Moves an MoE layer's tokens with hybrid-ep. It takes its device and sizes from its inputs."""

    _fp8_dispatch = False  # set by install()

    def __init__(
        self,
        num_local_experts: int,
        local_expert_indices: list[int],
        config: Any,
        pg_collection: Any = None,
    ) -> None:
        for setting, reason in _REFUSED.items():
            if getattr(config, setting, None):
                raise ValueError(f"The hybrid_ep dispatcher cannot serve {setting}: {reason}.")
        # Not the flex dispatcher's own __init__, which needs DeepEP.
        MoETokenDispatcher.__init__(self, config=config, pg_collection=pg_collection)
        self.num_local_experts = num_local_experts
        self.local_expert_indices = local_expert_indices
        # With expert tensor parallelism, flex treats each slice of an expert as an expert.
        self._comm_manager = Manager(
            self.tp_ep_group,
            num_experts=self.tp_size * config.num_moe_experts,
            top_k=self.tp_size * config.moe_router_topk,
            config=config,
            fp8=self._fp8_dispatch,
        )
        self.cudagraph_attrs = ["_comm_manager.token_probs", "_comm_manager.routing_map"]
