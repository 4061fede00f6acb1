"""Runs the benchmark on the CPU as two nodes of two ranks, over a slow link. Needs root.

The nodes are network namespaces, which are deleted afterwards. Other arguments go to
`hybrid-ep bench`.
"""

from __future__ import annotations

import argparse
import signal
import sys

from namespaces import Unavailable, two_hosts

# Large enough that the link takes longer than the calls themselves.
WORKLOAD = "--experts 32 --top-k 8 --tokens 1024 --hidden 4096 --repeats 5"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"They override: {WORKLOAD}", allow_abbrev=False
    )
    parser.add_argument("--rate", default="1gbit", help="each way, as tc writes it (1gbit)")
    options, others = parser.parse_known_args()
    bench = ["-m", "hybrid_ep", "bench", "--device", "cpu", *WORKLOAD.split(), *others]
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda number, _: sys.exit(128 + number))  # through the clean-up
    try:
        with two_hosts() as hosts:
            hosts.slow_down(options.rate)
            status = hosts.launch((2, 2), bench)
            print(f"\nThe link's two ends:\n{hosts.describe_queues()}", end="", file=sys.stderr)
    except (Unavailable, OSError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    return status


if __name__ == "__main__":
    sys.exit(main())
