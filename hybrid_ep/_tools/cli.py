"""The `hybrid-ep` command."""

import argparse
import sys
from collections.abc import Sequence

from .._core.errors import HybridEPError
from .._version import __version__, describe_build
from . import checkup, run
from .bench import command as bench
from .doctor import command as doctor


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="hybrid-ep")
    parser.add_argument(
        "--version", action="version", version=f"%(prog)s {__version__} ({describe_build()})"
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in (("bench", bench), ("doctor", doctor), ("checkup", checkup)):
        command = commands.add_parser(name, help=module.HELP, description=module.HELP)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    # With abbreviations, one of the program's own options could be ambiguous among ours.
    launcher = commands.add_parser("run", help=run.HELP, description=run.HELP, allow_abbrev=False)
    run.add_arguments(launcher)
    arguments = parser.parse_args(argv)
    try:
        if arguments.command != "run":
            return int(arguments.run(arguments) or 0)
        run.prepare(arguments)
    except (ValueError, TypeError, OSError, HybridEPError) as error:
        print(f"hybrid-ep {arguments.command}: {error}", file=sys.stderr)
        return 1
    run.start(arguments)  # outside the `try`, so that the program's errors keep their tracebacks
    return 0
