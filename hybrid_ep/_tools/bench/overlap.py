"""Our kernels and a large GEMM on two streams: what each costs the other."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Callable, Iterator
from itertools import pairwise

import torch

from ..._core.errors import HybridEPError
from .cluster import Cluster
from .contenders import Ours
from .report import Overlap, Section
from .workload import Workload

_GEMM_SIZE = 8192
_CALLS = 40  # of each. With `_GEMM_SIZE`, the two streams are then busy for about as long.
_HEAD_START_CYCLES = 3 * 10**7  # in which the host queues them all

Job = tuple[torch.cuda.Stream, Callable[[], object]]


def time_overlap(workload: Workload, cluster: Cluster) -> Section:
    """For a rank that is alone, within `num_sms`. Ours is a dispatch and a combine."""
    assert workload.num_sms
    ours, inputs = Ours(workload, cluster), workload.inputs(0, cluster.device)
    matrix = torch.randn(_GEMM_SIZE, _GEMM_SIZE, dtype=torch.bfloat16, device=cluster.device)
    with ours.buffer:
        rows, _, plan = ours.plan_and_dispatch(inputs)
        y = right = ours.combine(rows, plan)

        def exchange() -> None:
            nonlocal y
            y = ours.combine(ours.dispatch(inputs, plan)[0], plan)

        gemm: Job = (torch.cuda.Stream(), lambda: matrix @ matrix)
        usual, urgent = ((torch.cuda.Stream(priority=priority), exchange) for priority in (0, -1))
        (gemm_alone,), (ours_alone,) = _time_together(gemm), _time_together(usual)
        settings = {"as it comes": (usual, 0), "ours on a stream of high priority": (urgent, 0)}
        if hasattr(torch._C, "_set_sm_carveout_experimental"):
            settings["that, and cuBLAS kept off our SMs"] = (urgent, workload.num_sms)
        section = Section(workload, buffer_bytes=ours.buffer.nbytes)
        for name, (job, sms) in settings.items():
            with _carve_out(sms) if sms else contextlib.nullcontext():
                gemm_time, our_time = _time_together(gemm, job)
            if not torch.equal(y, right):
                raise HybridEPError(f"{Ours.name}: its results are wrong beside a GEMM.")
            section.overlaps[name] = Overlap(gemm_alone / gemm_time, our_time / ours_alone)
    return section


def _time_together(*jobs: Job) -> list[float]:
    """Each job's mean time for a call, over the calls that began while all were still running."""
    for calls in (2, _CALLS):
        torch.cuda.synchronize()
        torch.cuda._sleep(_HEAD_START_CYCLES)
        (start := torch.cuda.Event(enable_timing=True)).record()
        ends = []
        for stream, call in jobs:
            stream.wait_event(start)
            ends.append([torch.cuda.Event(enable_timing=True) for _ in range(calls)])
            with torch.cuda.stream(stream):
                for end in ends[-1]:
                    call()
                    end.record()
    torch.cuda.synchronize()
    times = [[0.0, *map(start.elapsed_time, events)] for events in ends]
    first_to_end = min(job[-1] for job in times)
    return [
        statistics.mean(end - begin for begin, end in pairwise(job) if begin < first_to_end)
        for job in times
    ]


@contextlib.contextmanager
def _carve_out(sms: int) -> Iterator[None]:
    """Only cuBLASLt heeds it."""
    library = torch.backends.cuda.preferred_blas_library()
    torch.backends.cuda.preferred_blas_library("cublaslt")
    torch._C._set_sm_carveout_experimental(sms)
    try:
        yield
    finally:
        torch._C._set_sm_carveout_experimental(None)
        torch.backends.cuda.preferred_blas_library(library)
