"""`hybrid-ep run`."""

import sys

import pytest

from hybrid_ep._tools.cli import main

from ..compat.test_install import forget_modules
from ..programs import run_ranks

PROGRAM = """
import sys, deep_ep, hybrid_ep, beside_the_program
buffer = deep_ep.ElasticBuffer(None)
timeout = hybrid_ep.buffers()[-1]._exchange.config.timeout
buffer.destroy()
print(sys.modules["__main__"].__dict__ is globals(), timeout, *sys.argv, flush=True)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    forget_modules(monkeypatch)
    monkeypatch.setattr(sys, "argv", sys.argv.copy())
    monkeypatch.delitem(sys.modules, "beside_the_program", raising=False)
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "beside_the_program.py").touch()
    return tmp_path


@pytest.mark.parametrize("is_module", [False, True])
def test_it_runs_a_program_with_its_own_arguments(folder, monkeypatch, capsys, is_module):
    script, theirs = str(folder / "program.py"), ["--timeout", "3", "--t", "-m", "--", "--help"]
    if is_module:
        monkeypatch.chdir(folder)
    assert (
        main(["run", "--timeout", "9", *(["-m", "program"] if is_module else [script]), *theirs])
        == 0
    )
    assert capsys.readouterr().out.split() == ["True", "9.0", script, *theirs]


def test_the_programs_errors_and_exit_status_are_its_own(folder):
    (script := folder / "fails.py").write_text("raise ValueError('its own')")
    with pytest.raises(ValueError, match="its own"):
        main(["run", str(script)])
    script.write_text("raise SystemExit(7)")
    with pytest.raises(SystemExit, match="7"):
        main(["run", "--", str(script)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "name a script to run"),
        ("-m", "or a module after -m"),
        ("torchtitan.train", "there is no script torchtitan.train; put -m before"),
        ("--timeout 0 -m program", "timeout must be positive and finite"),
        ("--transport mpi -m program", "transport must be"),
    ],
)
def test_wrong_arguments(folder, capsys, arguments, message):
    assert main(["run", *arguments.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_under_torchrun(folder):
    command = ["-m", "hybrid_ep", "run", "-m", "program", "--steps", "3"]
    output = run_ranks(2, *command, cwd=folder).stdout
    assert output.count("600.0") == output.count("--steps") == 2
