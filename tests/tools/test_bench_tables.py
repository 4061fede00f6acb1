"""The benchmark's own ranks, its tables and its routings. Nothing here judges a speed."""

import json
import os

import numpy
import psutil
import pytest
import torch

from hybrid_ep._tools.bench import fixed, mps, simulated
from hybrid_ep._tools.bench.workload import Recording, Workload
from hybrid_ep._tools.cli import main

from ..programs import run_python

SMALL = ["bench", "--tokens=40", "--hidden=64", "--top-k=3", "--repeats=1"]
ON_CPU = [*SMALL, "--device=cpu"]
CPU = torch.device("cpu")
HOST = ["host: plan", "host: dispatch", "host: combine"]


def run_tables(tmp_path, *options, **environment):
    path = tmp_path / "out.json"
    process = run_python("-m", "hybrid_ep", *SMALL, *options, f"--json={path}", **environment)
    results, tables = json.loads(path.read_text()), {}
    for section in results["workloads"]:
        tables.setdefault(section["table"], section)
    return process, results, tables


def test_its_own_ranks_give_every_table(tmp_path):
    tables = "--tables=peers,fixed,link,gemms,alone"
    process, results, tables = run_tables(tmp_path, "--device=cpu", "--ranks=2", tables)
    assert list(tables) == ["peers", "fixed", "link", "gemms", "alone"]
    assert (results["ranks"], results["mps"], results["failed"]) == (2, False, {})
    assert "CPU, 2 ranks" in process.stdout and "With peers: 40 x 64, 16 experts" in process.stdout

    peers = tables["peers"]
    totals = {name: us["dispatch"] + us["combine"] for name, us in peers["microseconds"].items()}
    ratio = peers["figures"]["all-to-all"]["over ours"]
    assert ratio == pytest.approx(totals["all-to-all"] / totals["hybrid-ep"])
    ids = torch.cat([Workload(40, 64, 16, 3, torch.bfloat16, 32).ids(rank, CPU) for rank in (0, 1)])
    received = sum(len({expert // 8 for expert in token}) for token in ids.tolist())
    speed = received * 128 / 2 / peers["microseconds"]["hybrid-ep"]["combine"] / 1e3
    assert peers["figures"]["hybrid-ep"]["combine GB/s"] == pytest.approx(speed)
    floor = (2 * 80 + received + 240) * 128 / 2 / peers["copy_gigabytes_per_second"] / 1e3
    assert peers["floor"]["dispatch"] == pytest.approx(floor)

    groups = ["alone", "EP2", "EP2, 2 nodes, 1 round", "EP2, 2 nodes, 8 rounds"]
    times = tables["fixed"]["microseconds"]
    assert list(times) == groups and all(list(row) == HOST for row in times.values())
    times, figures = tables["link"]["microseconds"], tables["link"]["figures"]
    link = times["16 SMs"]["pull"] + times["16 SMs"]["push"]
    share = figures["2 SMs"]["of the link's time"]
    assert share == pytest.approx(times["2 SMs"]["together"] / link)
    assert tables["gemms"]["skipped"] == {"hybrid-ep": "needs a GPU"}


@pytest.mark.ranks(backends=["cuda-tma"])
@pytest.mark.slow
def test_every_table_on_a_gpu(backend, tmp_path):
    process, results, tables = run_tables(tmp_path, "--ranks=2", "--tables=peers,fixed,link,gemms")
    assert results["ranks_share_a_card"] == (torch.cuda.device_count() < 2)
    assert ("under MPS" in process.stdout) == results["mps"]
    assert "static, in a graph" in results["workloads"][1]["microseconds"]["hybrid-ep"]
    launches = {name: row["launches"] for name, row in tables["fixed"]["figures"].items()}
    assert (launches["alone"], launches["EP2"]) == (3, 5)
    assert "EP2, 2 nodes, 8 rounds" in tables["fixed"]["microseconds"]
    assert len(tables["link"]["microseconds"]) == len(tables["gemms"]["microseconds"]) == 3


def balancing(tmp_path, backend="cpu"):
    """Every token goes to the first three of eight experts."""
    torch.save(torch.arange(3).repeat(40, 1), path := tmp_path / "ids.pt")
    device = f"--device={backend.split('-')[0]}"
    return device, f"--routing={path}", "--experts=8", "--spare-experts=2", "--inner=32"


@pytest.mark.ranks(backends=["cpu", "cuda-tma"])
@pytest.mark.slow
def test_what_balancing_costs(backend, tmp_path):
    process, _, tables = run_tables(tmp_path, "--ranks=2", *balancing(tmp_path, backend))
    times, figures = tables[None]["microseconds"], tables[None]["figures"]
    assert figures == {"unbalanced": {"imbalance": 2}, "balanced": {"imbalance": 1}}
    assert {"static plan", *tables[None]["of_copy"]} < times["balanced"].keys()
    assert "Replicas in the group: 2," in process.stdout


@pytest.mark.skipif(torch.__version__ < "2.10", reason="needs a grouped GEMM")
@pytest.mark.ranks(backends=["cpu", "cuda-tma"])
@pytest.mark.slow
def test_each_ranks_share_of_a_balanced_layer(backend, tmp_path):
    section = run_tables(tmp_path, "--share-of=4", *balancing(tmp_path, backend))[2][None]
    before, after = (section["microseconds"][name] for name in ("unbalanced", "balanced"))
    ratio = pytest.approx(after["slowest rank"] / before["slowest rank"])
    assert section["figures"]["balanced"] == {"imbalance": 1, "of unbalanced": ratio}
    assert section["figures"]["unbalanced"]["imbalance"] == pytest.approx(8 / 3)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="needs a grouped GEMM")
def test_wrong_replicas_are_never_timed(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(simulated.SimulatedGroup, "replicate", lambda *_: None)
    assert main([*SMALL, "--share-of=4", *balancing(tmp_path)])
    assert "balancing changes its results" in capsys.readouterr().err


@pytest.mark.slow
def test_a_table_that_fails_leaves_the_others(capfd):
    def grandchildren():
        return {rank for server in psutil.Process().children() for rank in server.children()}

    other_tests_workers = grandchildren()
    # A group of 256 is past the limit of a node, which only the table's own process finds out.
    assert main([*ON_CPU, "--ranks=1", "--share-of=256", "--tables=link,fixed"]) == 1
    output, errors = capfd.readouterr()
    assert "Fixed costs" in output and "On a real link" not in output
    assert "the table 'link' is missing" in errors
    assert grandchildren() <= other_tests_workers


def test_only_the_named_tables_run(capsys):
    assert main([*ON_CPU, "--tables=link", "--json"]) == 0
    (section,) = json.loads(capsys.readouterr().out)["workloads"]
    assert "share of EP8, peers' windows in the host's memory" in section["title"]


def test_wrong_results_give_no_fixed_costs(monkeypatch, capsys):
    combine = fixed.combine
    monkeypatch.setattr(fixed, "combine", lambda *arguments: 2 * combine(*arguments))
    assert main([*ON_CPU, "--tables=fixed"]) == 1
    assert "combined tokens are wrong" in capsys.readouterr().err


def test_a_step_that_goes_wrong_while_it_is_timed_gives_no_figure(monkeypatch, capsys):
    monkeypatch.setattr(simulated.Share, "pull", lambda share: share.results[0].zero_())
    assert main([*ON_CPU, "--tables=link"]) == 1
    assert "dispatched rows are wrong" in capsys.readouterr().err


def test_a_share_repeats_a_whole_dispatch():
    share = simulated.Share(Workload(9, 8, 8, 3, torch.bfloat16, 4, share_of=4), CPU)
    rows = share.results[0]
    right = rows.clone()
    rows.fill_(torch.nan)
    share.dispatch()
    share.close()
    assert torch.equal(rows, right)


@pytest.mark.parametrize(
    ("options", "environment", "message"),
    [
        (["--tables=peers"], {}, "two ranks or more"),
        (["--ranks=2"], {"WORLD_SIZE": "2"}, "without torchrun"),
        (["--tables=alone"], {"WORLD_SIZE": "2"}, "give --ranks"),
        (["--ranks=3", "--experts=8"], {}, "not a multiple of the 3 ranks"),
        (["--ranks=2", "--survey"], {}, "for one rank"),
        (["--tables=alone", "--suspend"], {}, "does not go with"),
        (["--layer=1"], {}, "which is not given"),
    ],
)
def test_options_that_do_not_go_together(monkeypatch, capsys, options, environment, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert main([*ON_CPU, *options]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("option", ["--ranks=0", "--tables=pears", "--skew=-1", "--skew=nan"])
def test_wrong_values(capsys, option):
    with pytest.raises(SystemExit):
        main([*ON_CPU, option])
    assert repr(option.split("=")[1]) in capsys.readouterr().err


def test_skew_follows_its_law():
    ids = Workload(40_000, 1, 8, 1, torch.bfloat16, 1, skew=1.5).ids(0, CPU)
    shares, law = ids.flatten().bincount() / len(ids), torch.arange(1, 9) ** -1.5
    assert torch.allclose(shares.sort(descending=True).values, law / law.sum(), atol=0.01)


SAVE = {
    "ids.npz": lambda path, ids: numpy.savez(path, ids=ids.numpy().astype("int8"), other=[0]),
    "ids.npy": lambda path, ids: numpy.save(path, ids.numpy()),
    "ids.pt": lambda path, ids: torch.save(ids, path),
}


@pytest.mark.parametrize("name", SAVE)
def test_recorded_routing(capsys, tmp_path, name):
    ids = torch.rand(2, 2, 7, 12).topk(3).indices
    ids[1, 0, 0], ids[1, 0, 1, 1:] = torch.tensor([11, 0, 5]), -1
    SAVE[name](path := tmp_path / name, ids)
    workload = Workload(9, 4, 12, 3, torch.bfloat16, 1, recording=Recording.load(path, 1))
    assert torch.equal(workload.ids(1, CPU), ids[1, 1, [0, 1, 2, 3, 4, 5, 6, 0, 1]])
    routing = workload.inputs(0, CPU).routing
    assert routing[0].nonzero().flatten().tolist() == [0, 5, 11] and routing[1].sum() == 1
    for more in ([], ["--share-of=4"], ["--survey"]):
        assert main([*ON_CPU, f"--routing={path}", "--layer=1", *more]) == 0
        assert f"12 experts, top-3, routed as in {name}, layer 1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "content", "option", "message"),
    [
        ("missing.pt", None, "", "No such file"),
        ("ids.txt", b"1 2 3", "", "must end in"),
        ("ids.pt", b"not torch's", "", "torch.save"),
        ("ids.npz", b"PK\x03\x04 cut short", "", "zip"),
        ("ids.npy", b"", "", "No data"),
        ("ids.pt", {"a": torch.ones(1), "b": torch.ones(1)}, "", "name the right one 'ids'"),
        ("ids.pt", torch.rand(4, 3), "", "holds torch.float32 [4, 3], not integer"),
        ("ids.pt", torch.tensor([0, 1, 2]), "", "holds torch.int64 [3]"),
        ("ids.pt", torch.tensor([[0, 1, -2]]), "", "-2 to 1"),
        ("ids.pt", torch.tensor([[0, 1, 1]]), "", "twice"),
        ("ids.pt", torch.tensor([[0, 1]]), "", "has top-2"),
        ("ids.pt", torch.tensor([[0, 1, 9]]), "--experts=8", "has expert 9"),
        ("ids.pt", torch.tensor([[0, 1, 2]]), "--layer=1", "layers 0 to 0"),
    ],
)
def test_wrong_routing_files(capsys, tmp_path, name, content, option, message):
    path = tmp_path / name
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif content is not None:
        torch.save(content, path)
    assert main([*ON_CPU, f"--routing={path}", *option.split()]) == 1
    errors = capsys.readouterr().err
    assert message in errors and name in errors


def test_the_mps_daemon_is_private_and_is_quit(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with mps.daemon() as variables:
        assert variables is None
    control, log = tmp_path / mps.CONTROL, tmp_path / "log"
    script = f'[ "$1" ] || read -r line; echo "$1$line in $CUDA_MPS_PIPE_DIRECTORY" >> {log}'
    control.write_text(f"#!/bin/sh\n{script}\n")
    control.chmod(0o755)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(KeyboardInterrupt), mps.daemon() as variables:
        assert variables.pop("CUDA_VISIBLE_DEVICES") == "0,1"
        assert all(map(os.path.isdir, variables.values()))
        raise KeyboardInterrupt
    pipes = variables["CUDA_MPS_PIPE_DIRECTORY"]
    started, ended = log.read_text().splitlines()
    assert started == f"-d in {pipes}" and ended.startswith("quit") and ended.endswith(pipes)
    assert not os.path.exists(pipes)
