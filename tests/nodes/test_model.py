"""Checks the models in tests/nodes/model with spin: between nodes, and in one node."""

import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from hybrid_ep._core import steps
from hybrid_ep._core.steps import Action

pytestmark = [
    pytest.mark.skipif(not shutil.which("spin"), reason="needs spin"),
    pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc, which spin preprocesses with"),
]

MODEL = Path(__file__).parent / "model"


def source(model):
    return re.sub(r"/\*.*?\*/", "", (MODEL / f"{model}.pml").read_text(), flags=re.DOTALL)


def names(model, kind="names"):
    """By default, of the waits and rules that can be taken out."""
    listed = re.search(rf"mtype:{kind} = \{{(.*?)\}}", source(model), re.DOTALL)[1]
    return re.findall(r"\w+", listed)


def run(directory, *command):
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build(directory, model, *defines, replace=None, optimize=False):
    shutil.copytree(MODEL, directory, dirs_exist_ok=True)
    if replace:
        file, old, new = replace
        assert old in source(file)
        (directory / f"{file}.pml").write_text(source(file).replace(old, new, 1))
    run(directory, "spin", *(f"-D{define}" for define in defines), "-a", f"{model}.pml")
    flags = ["-O1" if optimize else "-O0", "-DSAFETY", "-DMEMLIM=3000"]
    if model == "protocol":
        flags.append("-DNOREDUCE")  # spin's own reduction does not hold under priorities
    run(directory, "gcc", *flags, "-w", "-o", "pan", "pan.c")


def search(directory, model, *defines, **options):
    """The report of an exhaustive search, which stops at the first violation."""
    build(directory, model, *defines, **options)
    report = run(directory, "./pan", "-m1000000", "-w22", "-n")
    print(report)
    return report


def violation(report):
    if "pan:1: invalid end state" in report:
        return "deadlock"
    kinds = "overwrite|stale_read|unconfirmed|leak"
    found = re.search(rf"pan:1: assertion violated \W*({kinds})\b", report)
    return found and found[1]


def assert_holds(report):
    assert "errors: 0" in report
    assert "Full statespace search" in report
    assert re.search(r"assertion violations\s+\+", report)
    assert re.search(r"invalid end states\s+\+", report)
    assert not re.search(r"not completed|too small|MEMLIM|out of memory", report)


# Spin numbers an mtype's names from its last.
ACTIONS, NAMES = (
    {name: number for number, name in enumerate(reversed(names("protocol", kind)), 1)}
    for kind in ("actions", "names")
)
MOST_STEPS = int(re.search(r"#define MOST_STEPS (\d+)", source("protocol"))[1])


@pytest.fixture(scope="module", params=[False, True], ids=["two_sided", "one_sided"])
def is_one_sided(request):
    return request.param


class Operation(NamedTuple):
    kind: str
    steps: tuple
    without: tuple = ()  # pairs of a step's index and a name


def operations(is_one_sided, most_rounds):
    plans = [Operation("PLAN", plan.steps) for plan in (steps.PLAN, steps.BALANCED_PLAN)]
    replicas = [Operation(kind, steps.replicate(2).steps) for kind in ("FETCH", "RETURN")]
    return (
        plans
        + replicas
        + [
            Operation(program.__name__.upper(), program(rounds, is_one_sided).steps)
            for rounds in range(1, most_rounds + 1)
            for program in (steps.dispatch, steps.combine)
        ]
    )


def build_protocol(directory, is_one_sided, *defines, **options):
    build(directory, "protocol", f"ONE_SIDED={is_one_sided:d}", *defines, **options)


def search_protocol(directory, choices, rule=None, size=18):
    """Searches every sequence of these operations. `size` is the log of the states expected."""

    def encode(action, round=0, meets=False, without=rule):
        return bytes([ACTIONS.get(action, 0), round, meets, NAMES[without] if without else 0])

    programs = [[encode(None)]]
    for kind, its_steps, without in choices:
        body = [
            encode(step.action.name, step.round, step.meets, dict(without).get(index, rule))
            for index, step in enumerate(its_steps)
        ]
        programs.append([encode(kind), *body, encode("END")])
    programs.append([encode("STOP")])
    assert max(map(len, programs)) <= MOST_STEPS
    table = (b"".join(program).ljust(4 * MOST_STEPS, b"\0") for program in programs)
    (directory / "programs").write_bytes(b"".join(table))
    return run(directory, "./pan", f"-m{2 ** min(size - 2, 20)}", f"-w{size}", "-n")


def test_the_model_knows_every_action():
    assert {action.name for action in Action} <= set(ACTIONS)


@pytest.mark.parametrize(
    ("one_sided", "defines", "rounds"),
    [
        (False, "NODES=2 NODE_SIZE=2", 3),
        (False, "NODES=3 NODE_SIZE=1", 5),
        (False, "NODES=3 NODE_SIZE=2 REDUCED", 5),
        (False, "NODES=2 NODE_SIZE=3 REDUCED", 5),
        (True, "NODES=2 NODE_SIZE=2", 2),
        (True, "NODES=2 NODE_SIZE=1", 5),
        (True, "NODES=3 NODE_SIZE=1", 1),
        (True, "NODES=3 NODE_SIZE=2 REDUCED", 4),
    ],
)
@pytest.mark.slow
def test_larger_searches_hold(tmp_path, one_sided, defines, rounds):
    build_protocol(tmp_path, one_sided, *defines.split(), optimize=True)
    report = search_protocol(tmp_path, operations(one_sided, rounds), size=22)
    print(report)
    assert_holds(report)


def waits_in(operation):
    """Each way to take one wait out of an operation."""
    checks = (Action.CHECK_HANDSHAKE, Action.CLOSE)
    starts = [index for index, step in enumerate(operation.steps) if step.action is Action.START]
    for index, step in enumerate(operation.steps):
        if step.action is Action.MEET or step.meets:
            yield [(index, "node_wait")]
        if step.action in (Action.PUSH_AND_SUM, Action.REPLICATE):
            yield [(index, "chunk_wait")]
        if step.action in (Action.FINISH, *checks):
            yield [(index, "rail_wait")]
        if step.action is Action.SEND_HANDSHAKE:
            sent = index
        # Where nothing is transferred, a handshake only compares the calls, which the model omits.
        if step.action in checks and starts:
            # Without its wait, a check fails merely by reading. So the whole handshake goes too,
            # and the puts are given their targets.
            yield [(each, "whole_handshake") for each in (sent, index, *starts)]


@pytest.fixture(scope="module")
def two_by_two(tmp_path_factory, is_one_sided):
    directory = tmp_path_factory.mktemp("protocol")
    build_protocol(directory, is_one_sided, "REDUCED")
    return directory


def test_the_protocol_holds(two_by_two, is_one_sided):
    assert_holds(search_protocol(two_by_two, operations(is_one_sided, 5)))


def test_every_wait_is_needed(two_by_two, is_one_sided):
    short = operations(is_one_sided, 1)
    expected = {"overwrite", "stale_read"} | (set() if is_one_sided else {"unconfirmed"})
    found = set()
    for operation in operations(is_one_sided, 4):
        for without in waits_in(operation):
            report = search_protocol(two_by_two, [operation._replace(without=without), *short])
            assert violation(report) in expected, f"{operation} can do without {without}"
            found.add(violation(report))
    assert found == expected


# The first violation that spin finds without each. Sends and receives have only the first rule.
PROTOCOL_NEEDS = {
    "second_arrival_slot": "overwrite",
    "second_out_slot": "overwrite",
    "second_in_slot": "overwrite",
    "second_handshake_signal": "stale_read",
    "second_data_signal": "stale_read",
}


def test_every_second_slot_and_signal_is_needed(two_by_two, is_one_sided):
    for rule, expected in list(PROTOCOL_NEEDS.items())[: None if is_one_sided else 1]:
        report = search_protocol(two_by_two, operations(is_one_sided, 3), rule)
        assert violation(report) == expected, rule


def test_every_name_in_the_protocol_is_tried():
    waits = (wait for operation in operations(True, 1) for wait in waits_in(operation))
    assert {name for wait in waits for _, name in wait} | set(PROTOCOL_NEEDS) == set(NAMES)


def test_a_lost_step_is_noticed(two_by_two, is_one_sided):
    """Taking out a wait causes no leak or deadlock, so their checks need faults of their own."""
    whole = steps.combine(1, is_one_sided).steps
    lacking = tuple(step for step in whole if step.action is not Action.SUM_NODES)
    assert violation(search_protocol(two_by_two, [Operation("COMBINE", lacking)])) == "leak"


@pytest.mark.slow
def test_a_lost_signal_is_noticed(tmp_path):
    lost = ("network", "SIGNAL(RAIL_PEER(peer), BACK(peer), landing)++", "skip")
    build_protocol(tmp_path, True, "REDUCED", replace=lost)
    assert violation(search_protocol(tmp_path, operations(True, 1))) == "deadlock"


@pytest.mark.parametrize(
    "defines",
    [
        "RANKS=2 BLOCKS=2 JOBS=2",
        "BLOCKS=1 WORKERS=2",
        pytest.param("JOBS=1 PEER_BLOCKS=2 PEER_LAG=2", marks=pytest.mark.slow),
        pytest.param("JOBS=1 WORKERS=2", marks=pytest.mark.slow),
        pytest.param("JOBS=1 CHUNKS=3 LAG=2 PEER_LAG=1", marks=pytest.mark.slow),
        pytest.param("CHUNKS=3", marks=pytest.mark.slow),
        pytest.param("JOBS=1 RANKS=3 BLOCKS=1", marks=pytest.mark.slow),
    ],
)
def test_the_mover_holds(tmp_path, defines):
    assert_holds(search(tmp_path, "mover", *defines.split(), optimize=True))


# The first violation that spin finds without each.
MOVER_NEEDS = {
    "plan_meet": "overwrite",
    "plan_counts": "stale_read",
    "plan_records": "stale_read",
    "small_plan_records": "stale_read",
    "dispatch_meet": "overwrite",
    "combine_meet": "overwrite",
    "pulled_flags": "overwrite",
    "workers_passed": "deadlock",
    "peers_chunk": "stale_read",
    "herald_released": "stale_read",
    "workers_finished": "leak",
    "last_writer": "stale_read",
    "extra_count": "deadlock",
    "last_block": "overwrite",
}


def test_every_name_in_the_mover_is_tried():
    assert sorted(names("mover")) == sorted([*MOVER_NEEDS, "by_ticket", "second_arrival_slot"])


@pytest.mark.parametrize(("name", "expected"), MOVER_NEEDS.items())
def test_the_mover_needs_every_wait_and_rule(tmp_path, name, expected):
    blocks = 1 if "plan" in name else 2
    report = search(tmp_path, "mover", f"BLOCKS={blocks}", "JOBS=1", f"WITHOUT={name}")
    assert violation(report) == expected


def test_a_fixed_stride_deadlocks_with_one_resident_block(tmp_path):
    assert violation(search(tmp_path, "mover", "WITHOUT=by_ticket")) == "deadlock"


@pytest.mark.slow
def test_a_fixed_stride_would_do_with_every_block_resident(tmp_path):
    all_resident = ("mover_state", ":: MOVER.room = 1", "")
    assert_holds(search(tmp_path, "mover", "WITHOUT=by_ticket", replace=all_resident))


@pytest.mark.slow
def test_one_arrival_slot_would_do_in_one_node(tmp_path):
    """An operation ends only after every peer's signal, which a peer sends after it has read the
    arrivals. Between nodes, two barriers may have no signal between them, so both slots are used.
    """
    assert_holds(search(tmp_path, "mover", "JOBS=1", "WITHOUT=second_arrival_slot"))
