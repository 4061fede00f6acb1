"""What release c603e00 offered still works."""

import json
from pathlib import Path

import pytest

from hybrid_ep._tools.cli import main

from ..programs import run_python, run_ranks

HERE = Path(__file__).parent


def split(parameters):
    star = parameters.index("*")
    return parameters[:star], parameters[star + 1 :]


def test_every_name_keeps_its_parameters_and_their_defaults():
    found = json.loads(run_python(HERE / "surface.py").stdout)
    for name, released in json.loads((HERE / "surface.json").read_text()).items():
        assert name in found
        if released:
            (old_placed, old_named), (placed, named) = split(released), split(found[name])
            assert placed[: len(old_placed)] == old_placed, name
            assert set(old_named) <= {*placed, *named}, name
            added = {*placed, *named} - set(released)
            assert all("=" in each or each.startswith("*") for each in added), name


@pytest.mark.ranks(backends=["cpu", "cuda-tma"])
def test_the_library(backend):
    output = run_ranks(2, HERE / "program.py", backend.split("-")[0]).stdout
    assert output.count("all right") == 2


@pytest.mark.megatron
@pytest.mark.slow
def test_the_megatron_adapter():
    flags = ["--cpu", "--fp8-dispatch", "--report-every", 0, "--timeout", 300]
    command = ["-m", "megatron_integration", *flags, HERE / "megatron_program.py"]
    assert run_ranks(2, *command, CUDA_VISIBLE_DEVICES="").stdout.count("all right") == 2


def test_the_commands(capsys):
    bench = "bench --device cpu --tokens 8 --hidden 16 --experts 4 --top-k 2 --num-sms 4"
    bench += " --dtype fp32 --pad-multiple 2 --repeats 1 --json -"
    for mode in ([], ["--share-of", "2"], ["--suspend"], ["--survey"]):
        assert main([*bench.split(), *mode]) == 0
        assert json.loads(capsys.readouterr().out)["workloads"]
    doctor = "doctor --seconds 0 --seed 1 --device cpu --ranks-per-node 1 --timeout 30"
    assert main(doctor.split()) == 0
