"""DeepEP's tuning objects and size hints. Our buffers size themselves."""

from __future__ import annotations

from dataclasses import dataclass

from .._arguments import integer


@dataclass
class Config:
    """Only `num_sms` has an effect."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return hidden_bytes * num_ranks * self.num_max_nvl_chunked_recv_tokens

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        nodes = deep_ep_nodes(num_ranks)
        return 0 if nodes == 1 else hidden_bytes * nodes * self.num_max_rdma_chunked_recv_tokens


class HybridEpConfigInstance:
    """Callers take its `topk` to mean that `HybridEPBuffer` accepts expert ids."""

    topk = 0


class LowLatencyHint(int):
    """Remembers what it was asked for, so that a buffer given it can be built at once."""

    sizes: tuple[int, int, int]  # tokens, hidden, experts


_NODE_SIZE = 8


def deep_ep_nodes(ranks: int) -> int:
    """DeepEP's normal mode takes its forms from this count, whatever the real nodes are."""
    return ranks // _NODE_SIZE if ranks % _NODE_SIZE == 0 else 1


def low_latency_token_bytes(hidden: int, num_experts: int) -> int:
    """Just under DeepEP's, so that any size which is enough there is enough here."""
    return 8 * hidden * num_experts


def low_latency_sizes(tokens: int, hidden: int, num_experts: int) -> tuple[int, int, int]:
    # A row's origin has 16 bits for its token.
    tokens = integer("num_max_dispatch_tokens_per_rank", tokens, 1, 2**16)
    return tokens, integer("hidden", hidden, 1), integer("num_experts", num_experts, 1)
