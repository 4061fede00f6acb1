"""Nodes that are really apart, and are found with no `ranks_per_node`."""

import json
import os
import re
import socket
import sys

import pytest

from ..harness.namespaces import hosts_or_skip, run_on_two_hosts
from ..programs import ROOT, run_command, run_python

SLOW_LINK = "scripts/slow_link.py"


@pytest.mark.megatron
@pytest.mark.slow
def test_megatron_trains_across_namespaces():
    output = run_on_two_hosts(
        (2, 2),
        *["-m", "megatron_integration", "--cpu", ROOT / "tests/programs/train_on_nodes.py"],
        *["--cpu", "--steps=20"],
        TORCHDYNAMO_DISABLE="1",
    )
    found = sorted(re.findall(r"rank (\d) found (.*)", output))
    assert found == [(rank, "2 nodes of 2") for rank in "0123"]
    curves = re.findall(r"^ +\d+ +(\S+) +(\S+)$", output, re.MULTILINE)
    ours, theirs = (list(map(float, curve)) for curve in zip(*curves, strict=True))
    assert len(ours) == 3 and ours[-1] < 0.7 * ours[0]
    assert ours == pytest.approx(theirs, rel=2e-3)
    assert "hybrid_ep follows alltoall" in output


@pytest.mark.slow
def test_a_token_crosses_the_link_once():
    output = run_on_two_hosts((2, 2), "-m", "tests.programs.count_link")
    nodes = list(map(json.loads, re.findall(r"bytes sent over bytes needed: (.*)", output)))
    print(nodes)
    assert len(nodes) == 2
    for ratios in nodes:
        assert 1 <= ratios["dispatch"] <= 1.05 and 1 <= ratios["combine"] <= 1.05
    assert "RuntimeWarning" not in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "numbers", "shared", "nodes"),
    [
        pytest.param((2, 2), "0213", ["0, 2", "1, 3"], "4 nodes of 1", id="in turn"),
        pytest.param((3, 1), "", ["0, 1, 2"], "4 nodes of 1", id="3+1"),
        pytest.param((4, 2), "", ["0, 1, 2, 3", "4, 5"], "3 nodes of 2", id="4+2"),
    ],
)
def test_odd_nodes_work_and_warn_once(ranks, numbers, shared, nodes):
    output = run_on_two_hosts(ranks, "-m", "tests.programs.odd_nodes", *numbers)
    right = sorted(re.findall(r"rank (\d) is right on (.*)", output))
    assert right == [(str(rank), nodes) for rank in range(sum(ranks))]
    (warning,) = re.findall(r"RuntimeWarning: .*", output)
    sets = [f"ranks {ranks} (job ranks {ranks} on {socket.gethostname()})" for ranks in shared]
    assert f"Memory is shared among {'; among '.join(sets)}." in warning
    assert f"work as {nodes}" in warning


def namespaces_of(pid):
    return re.findall(rf"hybrid-ep-{pid}-\S+", run_command("ip", "netns", "list").stdout)


@pytest.fixture
def slow_links():
    with hosts_or_skip() as hosts:
        try:
            hosts.slow_down("1gbit")
        except OSError as error:
            if "qdisc kind is unknown" not in str(error):
                raise
            pytest.skip("this kernel has no tbf")


@pytest.mark.slow
def test_the_benchmark_runs_over_a_slow_link(slow_links):
    result = run_python(SLOW_LINK, "--tokens=32", "--hidden=256", "--repeats=1", "--json")
    report = json.loads(result.stdout)
    (workload,) = report["workloads"]
    assert (report["ranks"], workload["title"]) == (4, "32 x 256, 32 experts, top-8")
    assert set(workload["microseconds"]) == {"hybrid-ep", "all-to-all"}
    sent = re.findall(r"qdisc tbf .* rate 1Gbit .*\n Sent (\d+) bytes", result.stderr)
    # Each of the two contenders runs three steps six times, with two ranks' tokens.
    assert len(sent) == 2 and min(map(int, sent)) > 2 * 3 * 6 * 2 * 32 * 512


def test_a_bad_rate_is_named_and_leaves_nothing_behind(slow_links):
    say_pid = "import os, sys; print(os.getpid(), flush=True); os.execv(sys.argv[1], sys.argv[1:])"
    script = run_python("-c", say_pid, sys.executable, SLOW_LINK, "--rate=fast", check=False)
    pid, error = int(script.stdout), script.stderr
    assert script.returncode == 1 and "rate fast" in error and "Traceback" not in error
    assert f"hybrid-ep-{pid}-" in error and not namespaces_of(pid)


@pytest.mark.slow
def test_a_failed_job_fails_and_leaves_nothing_behind():
    # The other host would wait far longer than any test.
    program = 'if [ "$GROUP_RANK" = 1 ]; then echo gave up; exit 3; fi; exec sleep 3600'
    with pytest.raises(AssertionError, match=r"(?s)^1\n.*gave up"):
        run_on_two_hosts((1, 1), "--no-python", "sh", "-c", program)
    assert not namespaces_of(os.getpid())


def test_the_slow_link_says_what_it_lacks(tmp_path):
    result = run_python(SLOW_LINK, check=False, PATH=str(tmp_path))
    assert result.returncode == 1
    assert ("needs root" if os.geteuid() else "install iproute2") in result.stderr
