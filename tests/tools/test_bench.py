"""The benchmark's checks and reports. Nothing here judges a speed."""

import json
import re
import sys
from types import SimpleNamespace

import pytest
import torch

import hybrid_ep
from hybrid_ep._tools.bench import contenders
from hybrid_ep._tools.cli import main

from ..programs import run_python, run_ranks

SMALL = ["bench", "--tokens=40", "--hidden=64", "--experts=8", "--top-k=3", "--repeats=2"]
STEPS = ["dispatch", "dispatch, plan reused", "combine"]
LAYERS = ["hybrid_ep.compat", "compat, expert ids"]


def test_table_and_json(capsys, tmp_path):
    assert main([*SMALL, "--device=cpu", f"--json={tmp_path}/out.json"]) == 0
    table = capsys.readouterr().out
    (result,) = json.loads((tmp_path / "out.json").read_text())["workloads"]
    assert list(result["microseconds"]) == ["hybrid-ep", *LAYERS, "all-to-all"]
    totals = {name: us["dispatch"] + us["combine"] for name, us in result["microseconds"].items()}
    for name in LAYERS:
        assert f"{name}: {totals[name] / totals['hybrid-ep'] - 1:+.1%} on hybrid-ep's" in table
    assert f"{result['microseconds']['hybrid-ep']['combine']:,.1f}" in table
    assert "40 x 64, 8 experts, top-3" in table and "say nothing of a GPU" in table
    assert result["skipped"]["DeepEP Hybrid-EP"] in table


def test_a_share_is_labelled_as_one(capsys):
    assert main([*SMALL, "--device=cpu", "--share-of=4", "--json"]) == 0
    (result,) = json.loads(capsys.readouterr().out)["workloads"]
    assert "one rank's share of EP4, peers' windows in local memory" in result["title"]
    assert list(result["microseconds"]["hybrid-ep"]) == [
        "plan",
        "dispatch",
        "combine",
        "pull",
        "push",
    ]


@pytest.mark.ranks(backends=["cpu", "cuda-tma"])
@pytest.mark.slow
def test_under_torchrun(backend):
    device = backend.split("-")[0]
    output = run_ranks(2, "-m", "hybrid_ep", *SMALL, f"--device={device}", "--json").stdout
    results = json.loads(output[output.index("{") :])
    assert results["ranks"] == 2
    assert results["ranks_share_a_card"] == (device == "cuda" and torch.cuda.device_count() < 2)
    for name in ("hybrid-ep", *LAYERS, "all-to-all"):
        assert list(results["workloads"][0]["microseconds"][name]) == STEPS
    assert len(results["workloads"][0]["forms"]) == (14 if device == "cuda" else 9)


@pytest.mark.parametrize(
    ("call", "spoil", "message"),
    [
        ("dispatch", lambda out: (out[0].roll(1, 0), out[1]), "dispatched rows are wrong"),
        ("dispatch", lambda out: (out[0], out[1] + 1e-3), "dispatched probs are wrong"),
        ("combine", lambda y: y * 2 / 3, "combined tokens are wrong"),
    ],
)
def test_wrong_results_are_never_timed(monkeypatch, capsys, call, spoil, message):
    monkeypatch.setattr(contenders, call, lambda *args: spoil(getattr(hybrid_ep, call)(*args)))
    assert main([*SMALL, "--device=cpu"]) == 1
    captured = capsys.readouterr()
    assert message in captured.err and not captured.out


def test_wrong_results_of_the_deep_ep_layer_are_never_timed(monkeypatch, capsys):
    monkeypatch.setattr("hybrid_ep.compat._hybrid.combine", lambda *a: 2 * hybrid_ep.combine(*a))
    assert main([*SMALL, "--device=cpu"]) == 1
    assert "hybrid_ep.compat: its combined tokens are wrong" in capsys.readouterr().err


def test_wrong_fp8_rows_are_never_timed(monkeypatch, capsys):
    def spoiled(*arguments):
        rows, scales, probs = hybrid_ep.dispatch_quantized(*arguments)
        return rows, 2 * scales, probs

    monkeypatch.setattr("hybrid_ep._tools.bench.forms.dispatch_quantized", spoiled)
    assert main([*SMALL, "--device=cpu"]) == 1
    assert "FP8 rows are wrong" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("option", "message"),
    [("--top-k=9", "more than the 8"), ("--share-of=3", "multiple"), ("--json=/no/x", "folder")],
)
def test_wrong_options(capsys, option, message):
    assert main([*SMALL, "--device=cpu", option]) == 1
    assert message in capsys.readouterr().err


class ImitatedHybridEP:
    """The calls that Megatron makes on `deep_ep.HybridEPBuffer`."""

    def __init__(
        self,
        group,
        hidden_dim,
        max_num_of_tokens_per_rank,
        num_local_experts,
        use_fp8,
        enable_custom_allgather,
    ):
        assert enable_custom_allgather
        self.buffer = hybrid_ep.Buffer(
            group,
            hidden_size=hidden_dim,
            num_experts=num_local_experts * group.size(),
            top_k=1,
            max_tokens=max_num_of_tokens_per_rank,
            device="cpu",
        )

    def dispatch_with_permute(
        self, hidden, probs, pad_multiple, routing_map=None, handle=None, **_
    ):
        plan = handle or self.buffer.plan(routing_map, pad_multiple=pad_multiple)
        return *hybrid_ep.dispatch(hidden, plan, probs), None, plan.padded_tokens_per_expert, plan

    def combine_with_unpermute(self, hidden, handle, pad_multiple):
        return hybrid_ep.combine(hidden, handle), None


@pytest.mark.ranks(2, backends=["cpu"])
def test_an_installed_deep_ep_is_timed_too(me):
    from hybrid_ep._tools.bench.cluster import Cluster
    from hybrid_ep._tools.bench.compare import compare
    from hybrid_ep._tools.bench.workload import Workload

    patch = me.cleanup.enter_context(pytest.MonkeyPatch.context())
    patch.setitem(sys.modules, "deep_ep", SimpleNamespace(HybridEPBuffer=ImitatedHybridEP))
    cluster = Cluster("cpu", repeats=1)
    cluster.rank, cluster.ranks, cluster.group = me.rank, me.size, me.group
    section = compare(Workload(20, 16, 4, 2, torch.bfloat16, 8), cluster)
    assert list(section.times["DeepEP Hybrid-EP"]) == STEPS
    # The real one would end the process.
    section = compare(Workload(20, 24, 4, 2, torch.bfloat16, 8), cluster, extras=False)
    assert "hidden size that 16 divides" in section.skipped["DeepEP Hybrid-EP"]


def test_suspension(capsys):
    assert main([*SMALL, "--device=cpu", "--suspend"]) == 0
    assert "resume: " in capsys.readouterr().out


def test_the_survey_times_every_pass(capsys):
    assert main([*SMALL, "--device=cpu", "--survey", "--json"]) == 0
    (result,) = json.loads(capsys.readouterr().out)["workloads"]
    times = result["microseconds"]["hybrid-ep"]
    assert len(times) == 6 and times.keys() == result["of_copy"].keys()
    # The copy moves as many bytes as a combine.
    assert result["of_copy"]["combine"] == pytest.approx(
        result["copy_microseconds"] / times["combine"]
    )


@pytest.mark.parametrize("owner", ["_Dispatch", "_Combine"])
def test_wrong_gradients_are_never_timed(monkeypatch, capsys, owner):
    function = getattr(hybrid_ep._autograd, owner)
    right = function.backward
    monkeypatch.setattr(function, "backward", lambda *a: (2 * right(*a)[0], *right(*a)[1:]))
    assert main([*SMALL, "--device=cpu", "--survey"]) == 1
    assert "gradients are wrong" in capsys.readouterr().err


def test_skewed_routing_gives_one_expert_half_the_tokens():
    from hybrid_ep._tools.bench.workload import Workload

    workload = Workload(4000, 1, 64, 2, torch.bfloat16, 1, skewed=True)
    routing = workload.inputs(0, torch.device("cpu")).routing
    assert 1900 < routing[:, 0].sum() < 2100 and (routing.sum(1) == 2).all()


@pytest.mark.megatron
@pytest.mark.slow
def test_the_whole_layer_is_checked_and_timed():
    output = run_python("scripts/time_layer.py", "--cpu", GLOO_SOCKET_IFNAME="lo").stdout
    assert re.search(r"hybrid_ep [\d.]+ ms, alltoall [\d.]+ ms", output)
