"""The `hybrid-ep` command."""

import argparse
import sys
from collections.abc import Sequence

from .._core.errors import HybridEPError
from .._version import __version__, describe_build
from .bench import command as bench
from .doctor import command as doctor


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="hybrid-ep")
    parser.add_argument(
        "--version", action="version", version=f"%(prog)s {__version__} ({describe_build()})"
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in (("bench", bench), ("doctor", doctor)):
        command = commands.add_parser(name, help=module.HELP, description=module.HELP)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments) or 0)
    except (ValueError, TypeError, OSError, HybridEPError) as error:
        print(f"hybrid-ep {arguments.command}: {error}", file=sys.stderr)
        return 1
