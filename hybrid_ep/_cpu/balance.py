"""Balancing a node's rows, as csrc/device/plan_balance.cuh does, which gives the reasons."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core.config import Config
from .._core.layout import ceil_div


class Replica(NamedTuple):
    expert: int  # among the node's
    first: int  # the first of the expert's rows that it takes; later replicas take later rows
    local_rank: int
    slot: int


def choose_replicas(wanted: list[int], ranks: int, slots: int, least: int) -> list[Replica]:
    """`wanted` has the rows of each of the node's experts. Sorted by expert and first row."""
    share, kept, least = len(wanted) // ranks, list(wanted), max(1, least)
    loads = [sum(wanted[rank * share : (rank + 1) * share]) for rank in range(ranks)]
    mean, used = ceil_div(sum(loads), ranks), [0] * ranks
    keeps_pairs = slots >= share and least == 1
    replicas: list[Replica] = []
    donor = receiver = 0
    while True:
        if not (keeps_pairs and replicas and loads[receiver] < mean):
            donor = max(range(ranks), key=loads.__getitem__)
            free = [rank for rank in range(ranks) if used[rank] < slots and loads[rank] < mean]
            if not free or loads[donor] - mean < least:
                break
            receiver = min(free, key=loads.__getitem__)
        expert = max(range(donor * share, (donor + 1) * share), key=kept.__getitem__)
        rows = min(kept[expert], max(mean - loads[receiver], least))
        if rows < least:
            break
        kept[expert] -= rows
        loads[donor] -= rows
        loads[receiver] += rows
        replicas.append(Replica(expert, kept[expert], receiver, used[receiver]))
        used[receiver] += 1
    return sorted(replicas)


def balance(
    config: Config, published: list[Tensor], least: int
) -> tuple[list[Tensor], list[Replica], int]:
    """Takes what each of the node's ranks has published, and numbers the routes' blocks in place of
    their experts. Also gives the replicas, and the rows that this rank would have had."""
    share, nodes, ranks = config.local_experts, config.nodes, config.local_ranks
    targets = torch.cat([theirs.flatten() for theirs in published])
    lengths = [theirs.numel() for theirs in published]
    is_routed = targets >= 0
    routes = targets[is_routed]
    owners, homes, blocks = routes // (nodes * share), routes // share % nodes, routes % share
    experts = owners * share + blocks
    wanted = experts.bincount(minlength=ranks * share)
    # The routes are in the order of their senders, so this sorts by source rank, token and column.
    places = (experts * nodes + homes).argsort(stable=True).argsort()
    places -= (wanted.cumsum(0) - wanted)[experts]
    replicas = choose_replicas(wanted.tolist(), ranks, config.spare_experts, least)
    for replica in replicas:
        moves = (experts == replica.expert) & (places >= replica.first)
        owners[moves], blocks[moves] = replica.local_rank, share + replica.slot
    targets[is_routed] = (owners * nodes + homes) * (share + config.spare_experts) + blocks
    parts = zip(targets.split(lengths), published, strict=True)
    routed_rows = int(wanted.view(ranks, share)[config.local_rank].sum())
    return [part.view_as(theirs) for part, theirs in parts], replicas, routed_rows


def list_experts(config: Config, replicas: list[Replica]) -> Tensor:
    """`Plan.expert_ids`."""
    share, first = config.local_experts, config.rank * config.local_experts
    ids = [*range(first, first + share), *[-1] * config.spare_experts]
    for replica in replicas:
        if replica.local_rank == config.local_rank:
            ids[share + replica.slot] = config.node * config.local_ranks * share + replica.expert
    return torch.tensor(ids, dtype=torch.int64, device="cpu")
