"""One rank's share of a larger group's work, step by step, on one device."""

from collections.abc import Iterator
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
def checked_share(workload: Workload, cluster: Cluster, far: bool = False) -> Iterator[Share]:
    """Its results are checked before it is timed, and again after."""
    assert workload.share_of
    with closing(Share(workload, cluster.device, far)) as share:
        expected = Expected(workload, 0, workload.share_of, cluster.device)
        cluster.require(Ours.name, expected.problem(*share.results))
        yield share
        cluster.require(Ours.name, expected.problem(*share.results))


def time_share(workload: Workload, cluster: Cluster) -> Section:
    with checked_share(workload, cluster) as share:
        steps = {
            "plan": share.plan,
            "stage": share.stage,
            "stage, zero-copy": share.stage_in_place,
            "pull": share.pull,
            "push": share.push,
            "sum of slots": share.sum_slots,
        }
        times = {name: cluster.time(step) for name, step in steps.items()}
        section = Section(workload, {Ours.name: times}, buffer_bytes=share.nbytes)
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
        with checked_share(replace(workload, num_sms=sms), cluster, far=True) as share:
            steps = {
                "stage": share.stage,
                "pull": share.pull,
                "push": share.push,
                "sum of slots": share.sum_slots,
            }
            times = {name: cluster.time(step) for name, step in steps.items()}
        link = link or times["pull"] + times["push"]
        times["together"] = sum(times.values())
        section.times[f"{sms} SMs"] = times
        section.figures[f"{sms} SMs"] = {
            **{f"{step} GB/s": nbytes / times[step] / 1e3 for step in ("pull", "push")},
            "of the link's time": times["together"] / link,
        }
    section.notes.append(
        f"{nbytes / 1e6:,.1f} MB cross each way. The link's time is a pull and a push with "
        f"{_SCALE_MODEL_SMS[0]} SMs. This is a model, and no measurement of NVLink."
    )
    return section
