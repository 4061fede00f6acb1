"""Launches every kernel on small, awkward cases. For compute-sanitizer, under torchrun.

Its argument is the number of nodes.
"""

import contextlib
import sys
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import hybrid_ep
from hybrid_ep._tools.bench.cluster import take_gpu

from ..balance.checks import check_balanced, check_replicas
from ..cases import MIXED, Case, Group, check_case
from ..harness.ranks import Rank
from ..operations.test_fp8 import (
    FORMATS,
    RECIPES,
    check_both_directions,
    check_given_scales,
    check_quantised,
)

FORMS = (torch.bool, torch.int64, torch.int16)
CASES = [
    Case((19, 0, 7), hidden=7168, top_k=(4,), pad_multiple=(4,), form=FORMS),
    Case((9,), hidden=5000, dtype=torch.float32, routing="unrouted", weighted=False),
    Case((400, 3), hidden=8, top_k=(7,), routing="repeats", form=FORMS[::-1]),
    Case((3,), hidden=1024, top_k=(40,), routing="holes", dtype=torch.float16),
    Case((11,), hidden=2880, routing="expert 0", probs_dtype=torch.float64),
    Case((11,), hidden=100, pad_multiple=(8,), probs_dtype=torch.bfloat16),
    Case((11,), hidden=33, routing="twice", dtype=torch.float16),
]

STATIC_CASES = [
    Case((19, 0, 7), hidden=2304, top_k=(4,), pad_multiple=(4,), form=FORMS, static=MIXED),
    Case((70, 17), hidden=5120, pad_multiple=(4,), static=MIXED),
    Case((9,), hidden=131, dtype=torch.float32, routing="holes", weighted=False, static=MIXED),
]

nodes = int(sys.argv[1])
device = take_gpu()
dist.init_process_group("gloo")
for backend in ("cuda-tma", "cuda-vectorized"):
    with contextlib.ExitStack() as cleanup:
        me = Rank(
            dist.get_rank(),
            dist.get_world_size(),
            dist.group.WORLD,
            backend,
            device,
            cleanup,
            nodes,
        )
        me.use_rounds(2)
        # Few SMs make the rings go round, and the small start makes the buffer grow.
        small = {"num_sms": 1 + me.rank % 2, "max_tokens": 8, "timeout": 600}
        buffer = me.buffer(hidden_size=10_000, num_experts=8 * me.size, **small)
        for case in CASES:
            check_case(me, replace(case, local_experts=8), buffer)[0].plan(me, buffer)
        # One rank alone plans in a single launch.
        alone = replace(me, rank=0, size=1, nodes=1)
        for case in STATIC_CASES:
            check_case(alone, case, case.buffer(alone, alone=True, num_sms=2))
            group, plan = check_case(me, case, case.buffer(me, num_sms=2, timeout=600))
            check_quantised(me, group, plan)
            check_given_scales(me, group, plan, *FORMATS["NVFP4"])
            for recipe in RECIPES:
                check_both_directions(me, group, plan, recipe)
        case = Case((700, 30), hidden=8, top_k=(3,), routing="skewed", form=FORMS)
        spare = case.buffer(me, spare_experts=2, num_sms=2, timeout=600)
        plan, ids = check_balanced(me, case, 2, buffer=spare)
        for shape, dtype in (((8, 1000), torch.bfloat16), ((7001,), torch.float32)):
            check_replicas(me, plan, ids, shape, dtype)
        # More rows for a token than a warp has lanes, in two pieces.
        case = Case((3,), hidden=2056, top_k=(40,), routing="twice", dtype=torch.float16)
        group = Group(case, me.size, me.nodes)
        plan = group.plan(me, case.buffer(me, num_sms=2, timeout=600))
        check_both_directions(me, group, plan, "mxfp8")
        buffer.input_tensor(3).zero_()
        plan = buffer.plan(torch.arange(6, device=device).view(3, 2) % (2 * me.size))
        me.meet()
        rows, _ = hybrid_ep.dispatch(torch.ones(3, 8 * (1 + me.rank), device=device), plan)
        assert rows.isnan().all()
        with pytest.raises(hybrid_ep.RankMismatch):
            buffer.check()
dist.barrier()
print(f"rank {dist.get_rank()}: {2 * len(CASES + STATIC_CASES)} cases right")
dist.destroy_process_group()
