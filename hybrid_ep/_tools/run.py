"""`hybrid-ep run`: starts an unmodified program with the adapters installed."""

import argparse
import runpy
import sys
from pathlib import Path

from .. import compat, transformers

HELP = "run a script or a module that is written for DeepEP, or that uses transformers"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--transformers", action="store_true", help='also register ep_implementation="hybrid_ep"'
    )
    parser.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="how long to wait for a peer (default 600)"
    )
    parser.add_argument("--transport", metavar="NAME", help="how tokens travel between nodes")
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, help="a script or a module, and its arguments"
    )


def prepare(arguments: argparse.Namespace) -> None:
    if arguments.program[:1] == ["--"]:
        del arguments.program[0]
    if not arguments.program:
        raise ValueError("name a script to run, or a module after -m")
    script = Path(arguments.program[0])
    if not (arguments.is_module or script.exists()):
        raise ValueError(f"there is no script {script}; put -m before a module's name")
    # As python would, and first: the program may bring its own copy of a framework.
    sys.path.insert(0, str(Path.cwd() if arguments.is_module else script.resolve().parent))
    sys.argv = arguments.program
    settings = {"timeout": arguments.timeout, "transport": arguments.transport}
    compat.install(**settings)
    if arguments.transformers:
        transformers.install(**settings)


def start(arguments: argparse.Namespace) -> None:
    if arguments.is_module:
        runpy.run_module(arguments.program[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(arguments.program[0], run_name="__main__")
