"""What all of `HybridEPBuffer`'s calls share: its sizes, its nodes and its buffers."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from .._arguments import check_group, integer
from .._errors import HybridEPError
from . import _checks as checks
from ._pool import Member, Pool, Room, is_capturing, likely_device, row_bytes

_USUAL_TOP_K = 8


class HybridBase:
    def __init__(
        self,
        group: dist.ProcessGroup | None,
        hidden_dim: int,
        max_num_of_tokens_per_rank: int,
        num_local_experts: int,
        use_fp8: bool = False,
        num_sms_dispatch_api: int | None = None,
        num_sms_combine_api: int | None = None,
        num_sms_preprocessing_api: int | None = None,
        num_blocks_permute: int | None = None,
        num_blocks_unpermute: int | None = None,
        load_cached_kernels: bool = False,
        use_shared_buffer: bool = True,
        enable_custom_allgather: bool = False,
        num_of_hybrid_ep_ranks_per_nvlink_domain: int | None = None,
        use_mnnvl: bool | None = None,
    ) -> None:
        check_group(group)
        self.group = group
        self.rank, self.group_size = (0, 1) if group is None else (group.rank(), group.size())
        self._row_bytes = 2 * integer("hidden_dim", hidden_dim, 1)
        self._tokens = integer("max_num_of_tokens_per_rank", max_num_of_tokens_per_rank, 0)
        self._local_experts = integer("num_local_experts", num_local_experts, 1)
        limits = {"dispatch": num_sms_dispatch_api, "combine": num_sms_combine_api}
        self._num_sms = max(
            (integer(f"num_sms_{of}_api", sms, 1) for of, sms in limits.items() if sms is not None),
            default=None,
        )
        self._permuting = Pool(group, num_of_hybrid_ep_ranks_per_nvlink_domain)
        self._plain = Pool(group, num_of_hybrid_ep_ranks_per_nvlink_domain)

        # Now, because callers read the nodes at once.
        device, experts = likely_device(group), self._local_experts * self.group_size
        room = Room(self._row_bytes, self._tokens, min(experts, _USUAL_TOP_K))
        node_size = self._permuting.exact(device, experts, room, self._num_sms).node_size
        self.num_of_hybrid_ep_ranks_per_nvlink_domain = node_size
        self.num_of_nodes = self.group_size // node_size
        self.node_rank, self.local_rank = divmod(self.rank, node_size)
        # Copied from the host, which waits for it, so any stream may read it.
        self._never_overflowed = torch.tensor([0], dtype=torch.int32, device=device)

    def empty_jit_cache(self) -> None:
        """There is none: nothing is compiled at run time."""

    @staticmethod
    def _check_hidden(hidden: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Hybrid-EP moves scales only with 8-bit tokens, and its callers pass them regardless."""
        if isinstance(hidden, Tensor) and hidden.itemsize > 1:
            return checks.tensor("hidden", hidden, (None, None), checks.FLOATS), None
        return checks.tokens("hidden", hidden, "scaling_factor", scales)

    def _count_experts(self, per_rank: int | None, total: int | None) -> int:
        if per_rank is None:
            per_rank = self._local_experts
        experts = integer("num_of_experts_per_rank", per_rank, 1) * self.group_size
        checks.same("num_of_experts", total, experts, "the local experts times the ranks")
        return experts

    def _room(self, x: Tensor, top_k: int, group_tokens: int | None = None) -> Room:
        tokens = x.shape[0]
        if group_tokens is not None:
            tokens = integer("num_of_tokens_per_rank", group_tokens, tokens)
        return Room(max(self._row_bytes, row_bytes(x)), max(self._tokens, tokens), top_k)

    def _exact_member(self, x: Tensor, experts: int) -> Member:
        if is_capturing(x.device):
            raise HybridEPError(
                "dispatch_with_permute needs non_blocking=True or a handle while a CUDA graph is "
                "being captured, since the host cannot wait there for the number of rows."
            )
        need = self._room(x, min(experts, _USUAL_TOP_K))
        return self._permuting.exact(x.device, experts, need, self._num_sms)
