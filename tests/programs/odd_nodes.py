"""Checks results on whatever nodes are found. Arguments renumber torchrun's ranks."""

import contextlib
import os
import sys
import warnings

import torch
import torch.distributed as dist

from tests.cases import Case, check_case
from tests.harness.ranks import Rank

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
if numbers := sys.argv[1:]:
    rank = int(numbers[rank])
dist.init_process_group("gloo", rank=rank, world_size=size)
warnings.simplefilter("always", RuntimeWarning)
with contextlib.ExitStack() as cleanup:
    me = Rank(rank, size, dist.group.WORLD, "cpu", torch.device("cpu"), cleanup)
    me.use_rounds(3)
    case = Case(tokens=(24, 7, 40), top_k=(4,), pad_multiple=(8,))
    buffer = case.buffer(me, ranks_per_node=None)
    me.nodes = buffer._exchange.config.nodes
    check_case(me, case, buffer)
    me.meet()
os.write(1, f"rank {rank} is right on {me.nodes} nodes of {size // me.nodes}\n".encode())
dist.destroy_process_group()
