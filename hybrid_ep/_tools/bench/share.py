"""One rank's share of a larger group's work, step by step, on one device."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from .cluster import Cluster
from .contenders import Ours
from .report import Section
from .simulated import Share
from .workload import Expected, Workload

# PCIe is about an eighth of an H100's NVLink, so 2 and 3 SMs stand for 16 and 24. The first
# number keeps the link full.
_SCALE_MODEL_SMS = (16, 2, 3)


@contextmanager
def checked_share(
    workload: Workload, cluster: Cluster, far: bool = False
) -> Iterator[tuple[Share, Callable[[], None]]]:
    """Its results are checked now. Check them again after timing each step."""
    assert workload.share_of
    with closing(Share(workload, cluster.device, far)) as share:
        expected = Expected(workload, 0, workload.share_of, cluster.device)

        def check() -> None:
            cluster.require(Ours.name, expected.problem(*share.results))

        check()
        yield share, check


def _time_steps(
    workload: Workload, cluster: Cluster, names: tuple[str, ...], far: bool = False
) -> tuple[dict[str, float], int]:
    """Also returns the bytes of a window."""
    times = {}
    with checked_share(workload, cluster, far) as (share, check):
        for name in names:
            times[name] = cluster.time(getattr(share, name))
            check()
        return times, share.nbytes


def time_share(workload: Workload, cluster: Cluster) -> Section:
    times, nbytes = _time_steps(workload, cluster, ("plan", "dispatch", "combine", "pull", "push"))
    section = Section(workload, {Ours.name: times}, buffer_bytes=nbytes)
    section.title += ", peers' windows in local memory"
    return section


def time_scale_model(workload: Workload, cluster: Cluster) -> Section:
    """With the peers' windows in the host's memory, pulls and pushes cross a real link."""
    assert workload.share_of
    section, link = Section(workload), None
    section.title += ", peers' windows in the host's memory"
    tokens = Expected(workload, 0, workload.share_of, cluster.device).tokens
    nbytes = int(tokens[1:, 0].sum()) * workload.row_bytes
    for sms in _SCALE_MODEL_SMS:
        steps = ("pull", "push", "dispatch", "combine")
        times, _ = _time_steps(replace(workload, num_sms=sms), cluster, steps, far=True)
        link = link or times["pull"] + times["push"]
        times["together"] = times["dispatch"] + times["combine"]
        section.times[f"{sms} SMs"] = times
        section.figures[f"{sms} SMs"] = {
            **{f"{step} GB/s": nbytes / times[step] / 1e3 for step in ("dispatch", "combine")},
            "of the link's time": times["together"] / link,
        }
    section.notes.append(
        f"{nbytes / 1e6:,.1f} MB cross each way. The link's time is a pull and a push with "
        f"{_SCALE_MODEL_SMS[0]} SMs. This is a model, and no measurement of NVLink."
    )
    return section
