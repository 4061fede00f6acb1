"""The `hybrid-ep` command."""

from __future__ import annotations

import argparse
import importlib.util
import sys
from collections.abc import Sequence

from ._bench import command as bench
from ._errors import HybridEPError
from ._version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    built = importlib.util.find_spec("hybrid_ep._C") is not None
    backends = "CUDA and CPU back ends" if built else "CPU back end only: built without nvcc"
    parser = argparse.ArgumentParser(prog="hybrid-ep")
    parser.add_argument(
        "--version", action="version", version=f"%(prog)s {__version__} ({backends})"
    )
    commands = parser.add_subparsers(dest="command", required=True)
    bench.add_arguments(commands.add_parser("bench", help=bench.HELP, description=bench.HELP))
    arguments = parser.parse_args(argv)
    try:
        bench.run(arguments)
    except (ValueError, TypeError, OSError, HybridEPError) as error:
        print(f"hybrid-ep {arguments.command}: {error}", file=sys.stderr)
        return 1
    return 0
