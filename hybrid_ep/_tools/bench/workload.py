"""A shape to time, its routing and random inputs, and the check of a contender's results."""

from __future__ import annotations

import pickle
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..oracle import Oracle

_ROUTING_FORM = "integer expert ids of [tokens, top_k], optionally after [layers,] ranks"


class Inputs(NamedTuple):
    """One rank's, as Megatron's router gives them."""

    x: Tensor
    routing: Tensor  # boolean [tokens, experts]
    probs: Tensor  # fp32 [tokens, experts]


@dataclass(frozen=True)
class Recording:
    """What a real router chose."""

    name: str
    ids: Tensor = field(compare=False)  # [ranks, tokens, top_k], with -1 for none

    @classmethod
    def load(cls, path: Path, layer: int) -> Recording:
        try:
            ids = _read_ids(path)
            if ids.dim() not in (2, 3, 4) or not ids.numel() or not _is_integer(ids.dtype):
                raise ValueError(f"it holds {ids.dtype} {list(ids.shape)}, not {_ROUTING_FORM}")
            layers = ids.reshape((1,) * (4 - ids.dim()) + ids.shape)
            if not 0 <= layer < len(layers):
                raise ValueError(f"--layer {layer} is not among its layers 0 to {len(layers) - 1}")
            ids = layers[layer].long()
            if ids.min() < -1 or ids.max() < 0:
                span = f"{ids.min()} to {ids.max()}"
                raise ValueError(f"its ids are {span}, but experts count from 0, with -1 for none")
            ordered = ids.sort().values
            if ((ordered.diff() == 0) & (ordered[..., 1:] >= 0)).any():
                raise ValueError("a token names one expert twice, which a routing map cannot hold")
        except (ValueError, TypeError, OSError, EOFError, ImportError, zipfile.BadZipFile) as error:
            raise ValueError(f"--routing {path}: {str(error).rstrip('.')}.") from error
        return cls(path.name + f", layer {layer}" * (len(layers) > 1), ids)

    def of_rank(self, rank: int, tokens: int) -> Tensor:
        """Ranks and tokens past those recorded start again from the first."""
        turn, source = divmod(rank, len(self.ids))
        return self.ids[source, (turn * tokens + torch.arange(tokens)) % self.ids.shape[1]]


def _read_ids(path: Path) -> Tensor:
    if path.suffix == ".pt":
        try:
            found = torch.load(path, map_location="cpu", weights_only=True)
        except (RuntimeError, KeyError, IndexError, pickle.UnpicklingError) as error:
            raise ValueError("it is not a file of tensors that torch.save wrote") from error
    elif path.suffix in (".npy", ".npz"):
        import numpy

        found = numpy.load(path)
    else:
        raise ValueError("its name must end in .npz, .npy or .pt")
    if hasattr(found, "keys"):
        names = list(found.keys())
        if "ids" not in names and len(names) != 1:
            raise ValueError(f"it holds {names}. Save one array, or name the right one 'ids'")
        found = found["ids" if "ids" in names else names[0]]
    return torch.as_tensor(found)


def _is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)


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
    skew: float = 0  # the n-th most popular expert is drawn in proportion to n ** -skew
    recording: Recording | None = None
    spare_experts: int = 0
    min_replica_rows: int = 0
    inner: int = 0  # of a SwiGLU expert, if there are spare experts

    @property
    def row_bytes(self) -> int:
        return self.hidden * self.dtype.itemsize

    def check(self, ranks: int) -> None:
        if self.recording:
            name, ids = self.recording.name, self.recording.ids
            if self.top_k != ids.shape[2]:
                raise ValueError(f"--top-k is {self.top_k}, but {name} has top-{ids.shape[2]}.")
            if self.experts <= ids.max():
                raise ValueError(f"--experts is {self.experts}, but {name} has expert {ids.max()}.")
        if self.top_k > self.experts:
            raise ValueError(f"--top-k {self.top_k} is more than the {self.experts} experts.")
        if self.experts % ranks:
            raise ValueError(f"--experts {self.experts} is not a multiple of the {ranks} ranks.")

    def title(self) -> str:
        title = f"{self.tokens} x {self.hidden}, {self.experts} experts, top-{self.top_k}"
        if self.recording:
            title += f", routed as in {self.recording.name}"
        if self.skew:
            title += f", skew {self.skew:g}"
        if self.skewed:
            title += ", half the tokens to one expert"
        if self.spare_experts:
            title += f", {self.spare_experts} spare, inner size {self.inner}"
        if self.num_sms:
            title += f", within {self.num_sms} SMs"
        if self.share_of:
            title += f": one rank's share of EP{self.share_of}"
        return title

    def ids(self, rank: int, device: torch.device) -> Tensor:
        """`[tokens, top_k]`, with -1 for none. The same rank always gets the same."""
        if self.recording:
            return self.recording.of_rank(rank, self.tokens).to(device)
        generator = torch.Generator(device).manual_seed(2 * rank)
        scores = torch.rand(self.tokens, self.experts, device=device, generator=generator)
        if self.skewed:
            scores[:, 0] = scores[:, 0].round()
        elif self.skew:
            # The largest of these are a weighted draw without replacement (the Gumbel trick).
            places = 1 + torch.randperm(self.experts, generator=torch.Generator().manual_seed(0))
            scores = -(-scores.log()).log() - self.skew * places.to(device).log()
        return scores.topk(self.top_k).indices

    def inputs(self, rank: int, device: torch.device) -> Inputs:
        generator = torch.Generator(device).manual_seed(2 * rank + 1)
        x = torch.randn(
            self.tokens, self.hidden, dtype=self.dtype, device=device, generator=generator
        )
        scores = torch.rand(self.tokens, self.experts, device=device, generator=generator)
        marks = torch.zeros(self.tokens, 1 + self.experts, dtype=torch.bool, device=device)
        routing = marks.scatter_(1, 1 + self.ids(rank, device), True)[:, 1:].contiguous()
        return Inputs(x, routing, scores * routing)


class Expected:
    """What the oracle says of a workload on one rank, and how many tokens the group moves."""

    def __init__(self, workload: Workload, rank: int, ranks: int, device: torch.device) -> None:
        self._workload, self._rank = workload, rank
        self._ids = ids = torch.stack([workload.ids(source, device) for source in range(ranks)])
        # For each source and destination, the tokens and the routes between them.
        destinations = ids // (workload.experts // ranks)
        hits = (destinations == destination for destination in range(ranks))
        counts = torch.stack([torch.stack([to.any(2).sum(1), to.sum((1, 2))]) for to in hits], 2)
        self.tokens, self.routes = counts.cpu()

    def problem(
        self, rows: Tensor, probs: Tensor | None, y: Tensor, padded: bool = True
    ) -> str | None:
        """What is wrong with a dispatch's results, and the combine of those same rows."""
        workload, ids, device = self._workload, self._ids, self._ids.device
        options = [{"pad_multiple": workload.pad_multiple if padded else 1}] * len(ids)
        oracle = Oracle(ids, workload.experts, options, self._rank, device)
        sources = [workload.inputs(source, device) for source in range(len(ids))]
        all_x = torch.cat([inputs.x for inputs in sources])
        if not torch.equal(rows, oracle.dispatched(lambda routes: all_x[routes // workload.top_k])):
            return "its dispatched rows are wrong"
        all_probs = torch.stack([inputs.probs for inputs in sources]).gather(2, ids.clamp(min=0))
        if probs is None or not torch.equal(probs, oracle.dispatched(all_probs.take)):
            return "its dispatched probs are wrong"
        # A peer may round after each of a token's terms.
        tolerance = workload.top_k * torch.finfo(y.dtype).eps / 2
        right = oracle.combined(sources[self._rank].x.float())
        is_right = torch.allclose(y.float(), right, rtol=tolerance, atol=1e-6)
        return None if is_right else "its combined tokens are wrong"
