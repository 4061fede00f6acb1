"""Megatron's flex dispatcher, with our manager in place of its own."""

from typing import Any

from megatron.core.transformer.moe.token_dispatcher import (
    MoEFlexTokenDispatcher,
    MoETokenDispatcher,
)
from torch import Tensor

from . import _options
from ._balance import Balancer
from ._manager import Manager
from ._refusals import refuse_balancing, refuse_layer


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

    def __init__(
        self,
        num_local_experts: int,
        local_expert_indices: list[int],
        config: Any,
        pg_collection: Any = None,
    ) -> None:
        # Not the flex dispatcher's own __init__, which needs DeepEP.
        MoETokenDispatcher.__init__(self, config=config, pg_collection=pg_collection)
        _options.take_over_balancing(config)  # if it was set after the config was made
        self._groups = pg_collection
        self.num_local_experts = num_local_experts
        self.local_expert_indices = local_expert_indices
        # With expert tensor parallelism, flex treats each slice of an expert as an expert.
        num_experts = self.tp_size * config.num_moe_experts
        refuse_layer(config, self.tp_ep_group, num_experts)
        # One line at start-up for each pipeline stage, however many groups it has.
        replicas = getattr(pg_collection, "expt_dp", None)
        self._comm_manager = Manager(
            self.tp_ep_group,
            num_experts=num_experts,
            top_k=self.tp_size * config.moe_router_topk,
            config=config,
            announces=self.tp_ep_group.rank() == 0 and (replicas is None or replicas.rank() == 0),
        )
        self.cudagraph_attrs = ["_comm_manager.token_probs", "_comm_manager.routing_map"]
        if hasattr(self, "valid_cudagraph_attrs") and config.cuda_graph_impl == "local":
            # Here 0.16 cannot follow a dotted name, and restores tensors without their gradient.
            self.cudagraph_attrs = ["_routing_map"]

    def _balance(self, layer: Any) -> None:
        """Once the layer is built, if it is to have spare experts. A lone rank needs none."""
        spare, ranks = _options.spare_experts(self.config), self.tp_ep_group.size()
        if spare and ranks > 1:
            refuse_balancing(layer, ranks, spare)
            least = _options.current.min_replica_rows
            self._comm_manager.balance_with(Balancer(layer, self._groups, spare, least))

    @property
    def _routing_map(self) -> Tensor | None:
        return self._comm_manager.routing_map

    @_routing_map.setter
    def _routing_map(self, routing_map: Tensor | None) -> None:
        self._comm_manager.routing_map = routing_map

    def token_dispatch(
        self, hidden_states: Tensor, probs: Tensor | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        if probs is not None and "_routing_map" in self.cudagraph_attrs:
            self._comm_manager.token_probs = probs
        return super().token_dispatch(hidden_states, probs, *args, **kwargs)
