"""Runs an unmodified script or module with `--moe-token-dispatcher-type hybrid_ep` available.

With --deep-ep, runs any that is written for DeepEP.
"""

import argparse
import importlib.util
import runpy
import sys
from pathlib import Path

from ._install import install
from ._options import TRANSPORTS, Options
from ._restarts import abort_with_nccl


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torchrun ... -m megatron_integration", description=__doc__, allow_abbrev=False
    )
    add = parser.add_argument
    add("--cpu", action="store_true", help="stand in for torch.cuda, to debug without a GPU")
    add("--deep-ep", action="store_true", help="provide deep_ep instead, and leave Megatron alone")
    add("--fp8", action="store_true", default=None, help="send tokens and gradients as FP8")
    add("--fp8-dispatch", action="store_true", default=None, help="send only tokens as FP8")
    add("--min-replica-rows", type=int, metavar="ROWS", help="the fewest rows worth a replica")
    add("--ranks-per-node", type=int, metavar="RANKS", help="the most ranks that share memory")
    add("--report-every", type=int, metavar="STEPS", help="log who keeps the others waiting")
    add("--spare-experts", type=int, metavar="N", help="a rank's slots for copies of hot experts")
    add("--timeout", type=float, metavar="SECONDS", help="how long to wait for a peer")
    add("--transport", choices=TRANSPORTS, help="between nodes (default: nccl, or gloo on the CPU)")
    add("-m", action="store_true", dest="is_module", help="run a module, as python -m does")
    add("command", nargs=argparse.REMAINDER, metavar="script ...", help="and its arguments")
    return parser


def main() -> None:
    parser = _parser()
    given = {name: value for name, value in vars(parser.parse_args()).items() if value is not None}
    command, is_module, on_cpu, deep_ep = map(given.pop, ("command", "is_module", "cpu", "deep_ep"))
    try:
        Options(**given)
    except ValueError as error:
        name, _, problem = str(error).partition(" ")
        parser.error(f"{_flag(name)} {problem}")
    if deep_ep and (unused := [name for name in given if name not in ("timeout", "transport")]):
        parser.error(
            f"{', '.join(map(_flag, unused))}: for the hybrid_ep dispatcher, which --deep-ep does "
            "not install"
        )
    if not command:
        parser.error("name the script to run, such as pretrain_gpt.py, or -m and a module")
    program = command[0]
    if is_module:
        # Only its top package, since looking further would import that before we are installed.
        if not (package := program.partition(".")[0]) or not importlib.util.find_spec(package):
            parser.error(f"there is no module {program}")
    elif Path(program).is_file():
        # As `python script` would, and before Megatron is imported: a script in a Megatron-LM tree
        # must get that tree's Megatron.
        sys.path.insert(0, str(Path(program).resolve().parent))
    else:
        parser.error(f"there is no script {program}")

    sys.argv = command
    if deep_ep:
        from hybrid_ep import compat

        # Before the stand-ins import Megatron, which looks for deep_ep only once.
        compat.install(**given)
        abort_with_nccl()
    if on_cpu:
        from . import _cpu_stand_ins

        _cpu_stand_ins.apply()
    if not deep_ep:
        install(**given)
    if is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(program, run_name="__main__")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


if __name__ == "__main__":
    main()
