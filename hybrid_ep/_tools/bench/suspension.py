"""What suspending a buffer frees, and how long that and resuming take."""

import statistics
import time

import torch

from ... import HybridEPError
from .cluster import Cluster
from .contenders import Ours
from .report import Section, Suspension
from .workload import Workload

_REPEATS = 9


def time_suspension(workload: Workload, cluster: Cluster) -> Section:
    ours, inputs = Ours(workload, cluster), workload.inputs(cluster.rank, cluster.device)
    with ours.buffer as buffer:
        nbytes = buffer.nbytes
        rows, _, plan = ours.plan_and_dispatch(inputs)
        right = ours.combine(rows, plan)
        buffer.check()

        def meet_and_count_free() -> int:
            cluster.gather(None)
            free = torch.cuda.mem_get_info()[0] if cluster.device.type == "cuda" else 0
            cluster.gather(None)
            return free

        # The driver counts for a whole GPU, whichever ranks share it.
        rounds, held = [], nbytes * buffer._exchange.config.ranks_on_gpu
        for _ in range(_REPEATS):
            before, start = meet_and_count_free(), time.perf_counter()
            buffer.suspend()
            suspending = time.perf_counter() - start
            after, start = meet_and_count_free(), time.perf_counter()
            buffer.resume()
            resuming = time.perf_counter() - start
            rounds.append((suspending * 1e3, resuming * 1e3, (after - before) / held))
        is_right = torch.equal(ours.combine(rows, plan), right)
        group = cluster.gather([is_right, *map(statistics.median, zip(*rounds, strict=True))])
        all_right, suspending_ms, resuming_ms, freed = zip(*group, strict=True)
        if not all(all_right):
            raise HybridEPError(f"{Ours.name}: its results are wrong after resuming.")
        result = Suspension(
            max(suspending_ms),
            max(resuming_ms),
            min(freed) if cluster.device.type == "cuda" else None,
        )
        return Section(workload, suspension=result, buffer_bytes=nbytes, nodes=buffer.num_nodes)
