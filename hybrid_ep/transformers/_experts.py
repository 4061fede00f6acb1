"""transformers' `EPImplementation`, which takes one layer's tokens to its experts and back."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from transformers.distributed.expert_parallel import EPImplementation

from .. import Buffer, buffers, combine, dispatch

# Held for the group's life, and not a model's: ranks collect a dropped model at different times,
# and one of them would then build the next model's buffer alone.
_BUFFERS: WeakKeyDictionary[dist.ProcessGroup, dict[object, Buffer]] = WeakKeyDictionary()


class HybridEP(EPImplementation):  # type: ignore[misc]
    def __init__(
        self, experts: torch.nn.Module, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh, **settings: Any
    ) -> None:
        super().__init__(experts, ep_mesh, tp_mesh)
        self._settings = settings

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, ids, weights = map(self._own_share, (hidden_states, top_k_index, top_k_weights))
        plan = self._buffer(x, ids).plan(ids)
        rows, row_weights = dispatch(x, plan, weights)
        outputs = self._run_experts(rows, plan.tokens_per_expert)
        return self._all_shares(combine(outputs, plan, row_weights), hidden_states.shape)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _buffer(self, x: Tensor, ids: Tensor) -> Buffer:
        """Layers of the same shape share one, which the first builds and later batches grow."""
        group = self.ep_mesh.get_group()
        experts = self.num_local_experts * group.size()
        shape = {"hidden_size": x.shape[1], "num_experts": experts, "dtype": x.dtype}
        settings = {**shape, "device": x.device, **self._settings}
        known, key = _BUFFERS.setdefault(group, {}), tuple(settings.items())
        if known.get(key) not in buffers():  # a closed one is built again
            known[key] = Buffer(group, top_k=ids.shape[1], max_tokens=len(x), **settings)
        return known[key]

    def _run_experts(self, rows: Tensor, counts: Tensor) -> Tensor:
        """They take each row as a token with one expert. `combine` applies the weights."""
        real = len(rows)
        ids = torch.repeat_interleave(counts, output_size=real)[:, None]
        if not real:
            # Without a row the weights would get no gradient, and FSDP's ranks would disagree.
            rows, ids = torch.nn.functional.pad(rows, (0, 0, 0, 1)), ids.new_zeros(1, 1)
        outputs: Tensor = self.experts_forward(rows, ids, rows.new_ones(ids.shape))
        return (outputs if real else outputs[:0]).to(rows.dtype)

    def _own_share(self, tokens: Tensor) -> Tensor:
        """Tensor-parallel ranks hold the same batch, so each sends only a part of it."""
        if self.tp_mesh.size() == 1:
            return tokens
        whole = DTensor.from_local(tokens, self.tp_mesh, [Replicate()])
        return whole.redistribute(placements=[Shard(0)]).to_local()

    def _all_shares(self, share: Tensor, shape: torch.Size) -> Tensor:
        if self.tp_mesh.size() == 1:
            return share
        strides = (shape[1], 1)
        whole = DTensor.from_local(share, self.tp_mesh, [Shard(0)], shape=shape, stride=strides)
        return whole.full_tensor()
