"""The guarantees of a balanced plan, read off what it does with numbered routes."""

import math

import torch

import hybrid_ep
from hybrid_ep._cpu.balance import choose_replicas

from ..cases import Group, assert_rounded, check_combine, check_counts, check_dispatch
from ..reference import Reference, routes_of


def find_blocks(me, buffer, routing, least):
    """Every rank's expert ids, and the (source, token, column) of each row of each block."""
    plan = buffer.plan(routing, balance=True, min_replica_rows=least)
    numbers = torch.arange(routing.numel(), dtype=torch.float64).view(routing.shape)
    numbers = (numbers * me.size + me.rank).to(me.device)
    x = torch.zeros(len(routing), 1, dtype=buffer.dtype, device=me.device)
    blocks = hybrid_ep.dispatch(x, plan, numbers)[1].long().split(plan.split_sizes)
    group = me.gather((routing.shape[1], plan.expert_ids.tolist(), [b.tolist() for b in blocks]))

    def origin(number):
        index, source = divmod(number, me.size)
        return source, *divmod(index, group[source][0])

    blocks = [[list(map(origin, block)) for block in theirs] for *_, theirs in group]
    return [ids for _, ids, _ in group], blocks


def check_guarantees(me, group, ids, blocks, spare, least):
    share, node_size = group.case.local_experts, me.size // me.nodes
    wanted = [[] for _ in range(group.num_experts)]
    for source, routing in enumerate(group.routings):
        for token, column, expert in routes_of(routing):
            wanted[expert].append((source, token, column))
    found = [[] for _ in wanted]
    for rank in range(me.size):
        assert ids[rank][:share] == list(range(rank * share, (rank + 1) * share))
        assert len(ids[rank]) == len(blocks[rank]) == share + spare
        for slot, (expert, block) in enumerate(zip(ids[rank], blocks[rank], strict=True), -share):
            assert block == sorted(block)
            if expert < 0:
                assert expert == -1 and not block
                continue
            found[expert] += block
            if slot >= 0:
                assert expert // share != rank and ids[rank].count(expert) == 1
                assert expert // share // node_size == rank // node_size
                assert len(block) >= max(1, least)
    assert list(map(sorted, found)) == wanted

    for first in range(0, me.size, node_size):
        ranks = range(first, first + node_size)
        counts = list(map(len, wanted[first * share : (first + node_size) * share]))
        before = [sum(counts[n * share : (n + 1) * share]) for n in range(node_size)]
        after = [sum(map(len, blocks[rank])) for rank in ranks]
        assert max(after) <= max(before)
        if spare >= share and not least:
            assert max(after) <= math.ceil(sum(before) / node_size)
        # Both back ends make the same choice.
        for expert, row, local_rank, slot in choose_replicas(counts, node_size, spare, least):
            rank, expert = first + local_rank, first * share + expert
            assert blocks[rank][share + slot][0] == wanted[expert][row]


def random_experts(count, shape, dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point or dtype.is_complex:
        wide = torch.complex64 if dtype.is_complex else torch.float32
        return torch.randn(count, *shape, generator=generator, dtype=wide).to(dtype)
    return torch.randint(100, (count, *shape), generator=generator).to(dtype)


def borrowed_by(rank, ids, weights, spare):
    """What `replicate` must give. `weights` are the whole group's."""
    zeros = torch.zeros(weights.shape[1:]).to(weights.dtype)
    return torch.stack([weights[expert] if expert >= 0 else zeros for expert in ids[rank][-spare:]])


def assert_returned(me, found, ids, gradients, start=None):
    """`gradients` are [ranks, spare, ...], and `start` what they were added to."""
    share, spare = len(found), gradients.shape[1]
    right = torch.zeros(found.shape, dtype=torch.float64) if start is None else start.double()
    magnitude = right.abs()
    for theirs, slots in zip(ids, gradients.double(), strict=True):
        for expert, gradient in zip(theirs[-spare:], slots, strict=True):
            if expert // share == me.rank:
                right[expert % share] += gradient
                magnitude[expert % share] += gradient.abs()
    assert_rounded(found, right, gradients.dtype, magnitude, me.size, roundings=1)


def check_replicas(me, plan, ids, shape=(5, 3), dtype=torch.bfloat16, listed=False, seed=0):
    """The weights and their gradient, with NaN in the gradients of unused slots."""
    spare = plan._exchange.config.spare_experts
    share = len(ids[0]) - spare
    weights = random_experts(me.size * share, shape, dtype, seed)
    gradients = random_experts(me.size * spare, shape, dtype, seed + 1).unflatten(0, (-1, spare))
    own = weights[me.rank * share :][:share].to(me.device).requires_grad_()
    borrowed = hybrid_ep.replicate([each.clone() for each in own] if listed else own, plan)
    soiled = gradients[me.rank].clone()
    soiled[torch.tensor(ids[me.rank][share:]) < 0] = float("nan")
    borrowed.backward(soiled.to(me.device))
    assert torch.equal(borrowed.cpu(), borrowed_by(me.rank, ids, weights, spare))
    assert_returned(me, own.grad, ids, gradients)


def check_balanced(me, case, spare, least=0, buffer=None):
    """As `check_case`, with the guarantees and the replicas. Gives the plan and all ranks' ids."""
    buffer = buffer or case.buffer(me, spare_experts=spare)
    group = Group(case, me.size, me.nodes)
    routing = group.routings[me.rank].to(me.device)
    ids, blocks = find_blocks(me, buffer, routing, least)
    check_guarantees(me, group, ids, blocks, spare, least)

    group.reference = Reference(group.routings, group.num_experts, group.options, blocks)
    plan = buffer.plan(routing, balance=True, min_replica_rows=least, **group.options[me.rank])
    assert plan.expert_ids.tolist() == ids[me.rank]
    assert (plan.expert_ids.dtype, plan.expert_ids.device) == (torch.int64, me.device)
    check_counts(me, plan, group.reference)
    check_dispatch(me, group, plan)
    check_replicas(me, plan, ids, dtype=case.dtype, listed=case.seed % 2, seed=case.seed)
    check_combine(me, group, plan)
    buffer.check()
    return plan, ids
