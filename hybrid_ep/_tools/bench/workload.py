"""A shape to time, and random inputs of that shape."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Inputs(NamedTuple):
    """One rank's, as Megatron's router gives them."""

    x: Tensor
    routing: Tensor  # boolean [tokens, experts]
    probs: Tensor  # fp32 [tokens, experts]


@dataclass(frozen=True)
class Workload:
    tokens: int
    hidden: int
    experts: int
    top_k: int
    dtype: torch.dtype
    pad_multiple: int
    num_sms: int | None = None
    share_of: int | None = None
    skewed: bool = False  # expert 0 takes half the tokens

    def check(self, ranks: int) -> None:
        if self.top_k > self.experts:
            raise ValueError(f"--top-k {self.top_k} is more than the {self.experts} experts.")
        if self.experts % ranks:
            raise ValueError(f"--experts {self.experts} is not a multiple of the {ranks} ranks.")

    def title(self) -> str:
        title = f"{self.tokens} x {self.hidden}, {self.experts} experts, top-{self.top_k}"
        if self.skewed:
            title += ", half the tokens to one expert"
        if self.num_sms:
            title += f", within {self.num_sms} SMs"
        if self.share_of:
            title += f": one rank's share of EP{self.share_of}, peers' windows in local memory"
        return title

    def inputs(self, rank: int, device: torch.device) -> Inputs:
        """The same rank always gets the same inputs."""
        generator = torch.Generator(device).manual_seed(rank)
        x = torch.randn(
            self.tokens, self.hidden, dtype=self.dtype, device=device, generator=generator
        )
        scores = torch.rand(self.tokens, self.experts, device=device, generator=generator)
        if self.skewed:
            scores[:, 0] = scores[:, 0].round()
        routing = torch.zeros_like(scores, dtype=torch.bool)
        routing.scatter_(1, scores.topk(self.top_k).indices, True)
        return Inputs(x, routing, scores * routing)
