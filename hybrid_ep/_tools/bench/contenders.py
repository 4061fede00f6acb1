"""hybrid-ep and its peers, behind one interface."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol, runtime_checkable

import torch
import torch.distributed as dist
from torch import Tensor

from ... import Buffer, combine, dispatch
from .cluster import Cluster
from .workload import Inputs, Workload

_MOST_SOCKET_BYTES = 2**20
_TIMEOUT_SECONDS = 120


class Unavailable(Exception):
    """A peer cannot run here; the message says why."""


class Contender(Protocol):
    name: str
    pads: bool

    def __init__(self, workload: Workload, cluster: Cluster) -> None: ...

    def plan_and_dispatch(self, inputs: Inputs) -> tuple[Tensor, Tensor | None, Any]:
        """The rows, their probs, and the plan in the contender's own form."""

    def dispatch(self, inputs: Inputs, plan: Any) -> object: ...
    def combine(self, rows: Tensor, plan: Any) -> Tensor: ...


@runtime_checkable
class Capturable(Protocol):
    def static_dispatch(self, inputs: Inputs, num_rows: int) -> tuple[Tensor, Tensor | None, Any]:
        """As `plan_and_dispatch`, but the host does not wait, so a CUDA graph can hold it."""


class Ours:
    name = "hybrid-ep"
    pads = True

    def __init__(self, workload: Workload, cluster: Cluster, **overrides: Any) -> None:
        self._pad_multiple = workload.pad_multiple
        options: dict[str, Any] = {
            "hidden_size": workload.hidden,
            "num_experts": workload.experts,
            "top_k": workload.top_k,
            "max_tokens": workload.tokens,
            "dtype": workload.dtype,
            "device": cluster.device,
            "num_sms": workload.num_sms,
            "timeout": _TIMEOUT_SECONDS,
            "transport": cluster.transport,
            "ranks_per_node": cluster.ranks_per_node,
        }
        self.buffer = Buffer(cluster.group, **options | overrides)

    def plan_and_dispatch(self, inputs: Inputs) -> tuple[Tensor, Tensor | None, Any]:
        plan = self.buffer.plan(inputs.routing, pad_multiple=self._pad_multiple)
        return *dispatch(inputs.x, plan, inputs.probs), plan

    def static_dispatch(self, inputs: Inputs, num_rows: int) -> tuple[Tensor, Tensor | None, Any]:
        plan = self.buffer.plan(inputs.routing, pad_multiple=self._pad_multiple, capacity=num_rows)
        return *dispatch(inputs.x, plan, inputs.probs), plan

    def dispatch(self, inputs: Inputs, plan: Any) -> tuple[Tensor, Tensor | None]:
        return dispatch(inputs.x, plan, inputs.probs)

    def combine(self, rows: Tensor, plan: Any) -> Tensor:
        return combine(rows, plan)


class AllToAll:
    """Permute, all-to-all, and sort by expert, in plain torch."""

    name = "all-to-all"
    pads = False

    def __init__(self, workload: Workload, cluster: Cluster) -> None:
        if cluster.ranks_on_gpu > 1 and workload.tokens * workload.row_bytes > _MOST_SOCKET_BYTES:
            raise Unavailable("between ranks on one GPU, NCCL would go through sockets")
        if workload.num_sms and not cluster.under_mps:
            raise Unavailable("cannot be kept within a number of SMs")
        self._workload = workload
        self._ranks, self._group = cluster.ranks, cluster.group

    def plan_and_dispatch(self, inputs: Inputs) -> tuple[Tensor, Tensor, Any]:
        experts, tokens = inputs.routing.T.nonzero(as_tuple=True)
        sent = received = inputs.routing.sum(0).view(self._ranks, -1)
        order = None
        if self._ranks > 1:
            dist.all_to_all_single(received := torch.empty_like(sent), sent, group=self._group)
            local_experts = torch.arange(sent.shape[1], device=sent.device).repeat(self._ranks)
            order = local_experts.repeat_interleave(received.view(-1)).argsort(stable=True)
        plan = (tokens, experts, order, sent.sum(1).tolist(), received.sum(1).tolist())
        return *self.dispatch(inputs, plan), plan

    def dispatch(self, inputs: Inputs, plan: Any) -> tuple[Tensor, Tensor]:
        tokens, experts, order, sent, received = plan
        rows, probs = inputs.x.index_select(0, tokens), inputs.probs[tokens, experts]
        if order is None:
            return rows, probs
        rows, probs = self._send(rows, sent, received), self._send(probs, sent, received)
        return rows.index_select(0, order), probs[order]

    def combine(self, rows: Tensor, plan: Any) -> Tensor:
        tokens, _, order, sent, received = plan
        if order is not None:
            rows = self._send(torch.empty_like(rows).index_copy_(0, order, rows), received, sent)
        return rows.new_zeros(self._workload.tokens, rows.shape[1]).index_add_(0, tokens, rows)

    def _send(self, tensor: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = tensor.new_empty(sum(received), *tensor.shape[1:])
        dist.all_to_all_single(result, tensor, received, sent, group=self._group)
        return result


class TransformerEngine:
    """Its Triton permute, which is local only. It is given the number of rows in advance."""

    name = "Transformer Engine"
    pads = False

    def __init__(self, workload: Workload, cluster: Cluster) -> None:
        if cluster.device.type != "cuda" or cluster.ranks > 1:
            raise Unavailable("permutes on one GPU only")
        if workload.num_sms:
            raise Unavailable("cannot be kept within a number of SMs")
        self._kernels = _load_permutation()
        self._shape = (workload.tokens, workload.experts)
        self._rows = int((workload.ids(0, cluster.device) >= 0).sum())
        self._hidden = workload.hidden

    def plan_and_dispatch(self, inputs: Inputs) -> tuple[Tensor, Tensor, Any]:
        plan = self._kernels.make_row_id_map(inputs.routing, *self._shape)
        return *self.dispatch(inputs, plan), plan

    def dispatch(self, inputs: Inputs, plan: Any) -> tuple[Tensor, Tensor]:
        rows, _, probs = self._kernels.permute_with_mask_map(
            inputs.x, plan, inputs.probs, None, None, *self._shape, self._rows, self._hidden, None
        )
        return rows, probs

    def combine(self, rows: Tensor, plan: Any) -> Tensor:
        y: Tensor = self._kernels.unpermute_with_mask_map(
            rows, plan, None, None, None, *self._shape, self._hidden
        )[0]
        return y


def _load_permutation() -> ModuleType:
    """Loads two files of Transformer Engine without its package, which needs compiled parts."""
    package = importlib.util.find_spec("transformer_engine")
    if package is None or package.origin is None:
        raise Unavailable("not installed")
    for part in ("common", "pytorch"):
        name = f"transformer_engine.{part}.triton.permutation"
        if name not in sys.modules:
            path = Path(package.origin).parent / part / "triton" / "permutation.py"
            spec = importlib.util.spec_from_file_location(name, path)
            assert spec is not None and spec.loader is not None
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            sys.modules[name] = module
    return sys.modules[name]
