"""Our kernels and GEMMs on two streams: what each costs the other."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise

import torch

from ... import HybridEPError
from ..._core.torch_private import keep_cublas_off_sms, spin_gpu
from .cluster import Cluster, timing_events
from .contenders import Ours
from .report import Overlap, Section
from .share import checked_share
from .workload import Workload

_GEMM_SIZE = 8192
_CALLS = 40  # of each. With `_GEMM_SIZE`, the two streams are then busy for about as long.
_HEAD_START_CYCLES = 3 * 10**7  # in which the host queues them all
_SHORT_GEMM = (4096, 7168, 4096)  # about 300 us on an H100
_STARTS = 24  # of a dispatch, spread over one short GEMM
_ROUNDS = 8
_DELAY_BYTES = 2**26

Job = tuple[torch.cuda.Stream, Callable[[], object]]


def time_beside_gemms(workload: Workload, cluster: Cluster) -> Section:
    """One rank's dispatch on a stream of high priority, while another runs short GEMMs."""
    section = Section(workload)
    if cluster.device.type != "cuda":
        section.skipped[Ours.name] = "needs a GPU"
        return section
    gemms = _Gemms(cluster.device)

    def measure(name: str, call: Callable[[], object], rows: torch.Tensor) -> None:
        rows.fill_(torch.nan)  # so that the check afterwards sees these calls' rows
        alone = statistics.median(gemms.time_beside(call, 0, 0) for _ in range(_STARTS))
        # Enough to outlast a call whose every mover waits for one.
        count = math.ceil(alone / gemms.microseconds) + 3 * _ROUNDS
        beside = [gemms.time_beside(call, count, start / _STARTS) for start in range(_STARTS)]
        check()
        median = statistics.median(beside)
        section.times[name] = {"alone": alone, "beside GEMMs": median, "at worst": max(beside)}
        section.figures[name] = {"GEMMs waited": (median - alone) / gemms.microseconds}

    with checked_share(workload, cluster) as (share, check):
        measure("the pull only", share.pull, share.results[0])
        measure("the whole dispatch", share.dispatch, share.results[0])
    part = replace(workload, tokens=math.ceil(workload.tokens / _ROUNDS))
    with checked_share(part, cluster) as (share, check):
        rounds = [share.dispatch] * _ROUNDS
        measure("eight rounds", lambda: [call() for call in rounds], share.results[0])
    section.notes.append(
        f"A GEMM takes {gemms.microseconds:,.0f} us, and no SM is kept from it. Eight rounds are "
        "eight dispatches of an eighth of the tokens, as among eight nodes."
    )
    return section


class _Gemms:
    def __init__(self, device: torch.device) -> None:
        rows, inner, columns = _SHORT_GEMM
        self._a = torch.randn(rows, inner, dtype=torch.bfloat16, device=device)
        self._b = torch.randn(inner, columns, dtype=torch.bfloat16, device=device)
        self._theirs, self._ours = torch.cuda.Stream(), torch.cuda.Stream(priority=-1)
        self._near = torch.empty(_DELAY_BYTES, dtype=torch.uint8, device=device)
        self._far = torch.empty(_DELAY_BYTES, dtype=torch.uint8, pin_memory=True)
        self._gemm_bytes = 0.0  # that the copy engine moves in the time of a GEMM

        def median(call: Callable[[], object]) -> float:
            return statistics.median(self.time_beside(call, 0, 0) for _ in range(5))

        self.time_beside(lambda: None, 1, 0)  # cuBLAS sets each stream up at its first use
        self.microseconds = median(lambda: [self._a @ self._b for _ in range(8)]) / 8
        copy = median(lambda: self._near.copy_(self._far, non_blocking=True))
        self._gemm_bytes = _DELAY_BYTES * min(1, self.microseconds / copy)

    def time_beside(self, call: Callable[[], object], count: int, start: float) -> float:
        """Microseconds of a call that begins `start` of the way into the first of `count` GEMMs."""
        torch.cuda.synchronize()
        time.sleep(0.01)  # or the GPU slows its clock
        first, began, ended = timing_events(3)
        with torch.cuda.stream(self._theirs):
            spin_gpu(_HEAD_START_CYCLES // 3)
            for _ in range(2 if count else 0):
                self._a @ self._b
            first.record()
            for _ in range(count):
                self._a @ self._b
        with torch.cuda.stream(self._ours):
            self._ours.wait_event(first)
            # A copy is the delay, since a sleeping kernel would take an SM from the GEMMs.
            nbytes = int(start * self._gemm_bytes)
            self._near[:nbytes].copy_(self._far[:nbytes], non_blocking=True)
            began.record()
            call()
            ended.record()
        torch.cuda.synchronize()
        return float(began.elapsed_time(ended) * 1e3)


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
        if keep_cublas_off_sms:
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
        spin_gpu(_HEAD_START_CYCLES)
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
    keep_cublas_off_sms(sms)
    try:
        yield
    finally:
        keep_cublas_off_sms(None)
        torch.backends.cuda.preferred_blas_library(library)
