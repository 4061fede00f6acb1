"""Checks the model of the multi-node protocol, tests/nodes/model/protocol.pml, with spin."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.skipif(not shutil.which("spin"), reason="needs spin"),
    pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc, which spin preprocesses with"),
]

MODEL = Path(__file__).parent / "model"
PROTOCOL = re.sub(r"/\*.*?\*/", "", (MODEL / "protocol.pml").read_text(), flags=re.DOTALL)
WAITS = re.findall(r"\b(?:wait\w*|ready|finish\w*|acknowledge)\((?!name\b)(\w+)", PROTOCOL)


def search(directory, *defines, protocol=PROTOCOL, optimize=False):
    """The report of an exhaustive search, which stops at the first violation."""

    def run(*command):
        result = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    shutil.copytree(MODEL, directory, dirs_exist_ok=True)
    (directory / "protocol.pml").write_text(protocol)
    run("spin", *(f"-D{define}" for define in defines), "-a", "protocol.pml")
    flags = ["-O1" if optimize else "-O0", "-DSAFETY", "-DMEMLIM=3000"]
    if "REDUCED" in defines:
        flags.append("-DNOREDUCE")  # spin's own reduction does not hold under priorities
    run("gcc", *flags, "-w", "-o", "pan", "pan.c")
    return run("./pan", "-m1000000", "-w22", "-n")


def violation(report):
    if "pan:1: invalid end state" in report:
        return "deadlock"
    found = re.search(r"pan:1: assertion violated \W*(overwrite|stale_read|leak)\b", report)
    return found and found[1]


@pytest.mark.parametrize(
    ("nodes", "node_size", "rounds", "interleaved"),
    [
        pytest.param(2, 2, 3, "all", marks=pytest.mark.slow),
        (3, 1, 5, "all"),
        (2, 2, 5, "node0"),
        pytest.param(3, 2, 5, "node0", marks=pytest.mark.slow),
    ],
)
def test_the_protocol_holds(tmp_path, nodes, node_size, rounds, interleaved):
    defines = [f"NODES={nodes}", f"NODE_SIZE={node_size}", f"MAX_ROUNDS={rounds}"]
    if interleaved == "node0":
        defines.append("REDUCED")
    report = search(tmp_path, *defines, optimize=True)
    print(report)
    assert "errors: 0" in report
    assert "Full statespace search" in report
    assert re.search(r"assertion violations\s+\+", report)
    assert re.search(r"invalid end states\s+\+", report)
    assert not re.search(r"not completed|too small|MEMLIM|out of memory", report)


def test_every_wait_has_a_name_of_its_own():
    declared = re.search(r"mtype:waits = \{(.*?)\}", PROTOCOL, flags=re.DOTALL)[1]
    assert sorted(WAITS) == sorted(set(re.findall(r"\w+", declared)))


@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.slow
def test_every_wait_is_needed(tmp_path, wait):
    report = search(tmp_path, "REDUCED", "MAX_ROUNDS=3", f"WITHOUT={wait}")
    print(report)
    assert violation(report) in ("overwrite", "stale_read")


@pytest.mark.parametrize(("step", "expected"), [("sum_nodes(c)", "leak"), ("done()", "deadlock")])
def test_a_lost_step_is_noticed(tmp_path, step, expected):
    """Taking out a wait causes neither of these, so their checks need faults of their own."""
    assert step in PROTOCOL
    protocol = PROTOCOL.replace(step, "skip", 1)
    report = search(tmp_path, "REDUCED", "MAX_ROUNDS=3", protocol=protocol)
    assert violation(report) == expected, report
