"""Trains a small mixture-of-experts GPT with hybrid_ep, beside its twin on Megatron's alltoall."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

import torch

EXPERTS = 8
SEQUENCE = 64


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, metavar="FILE", help="text to learn (default: Python's own manual)"
    )
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--ranks", type=int, default=4, choices=(1, 2, 4, 8))
    parser.add_argument("--fp8", action="store_true", help="also train a twin with FP8 both ways")
    parser.add_argument("--ranks-per-node", type=int, metavar="RANKS", help="make several nodes")
    parser.add_argument("--transport", choices=("nccl", "gin", "gloo"), help="between those nodes")
    parser.add_argument("--cpu", action="store_true", help="even if there is a GPU")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps must be at least 1, not {options.steps}")
    if options.ranks_per_node is not None and options.ranks_per_node < 1:
        parser.error(f"--ranks-per-node must be at least 1, not {options.ranks_per_node}")
    if options.data:
        # Each rank opens it for itself, which a pipe would not allow.
        if not options.data.is_file() or not os.access(options.data, os.R_OK):
            parser.error(f"--data {options.data} is not a file that can be read")
        if (size := options.data.stat().st_size) <= SEQUENCE:
            parser.error(f"--data {options.data} has {size} bytes; a sample is {SEQUENCE + 1}")
    return options


def main() -> None:
    options = parse_options()
    on_cpu = options.cpu or not torch.cuda.is_available()
    place = "the CPU" if on_cpu else f"{min(options.ranks, torch.cuda.device_count())} GPU(s)"
    print(f"Starting {options.ranks} ranks on {place}.", flush=True)
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={options.ranks}"]
    command += ["--standalone", "--local-addr=127.0.0.1", "-m", "megatron_integration"]
    command += ["--cpu"] * on_cpu + [str(Path(__file__).with_name("demo_training.py"))]
    command += sys.argv[1:] + ["--cpu"] * on_cpu
    # Megatron warns at length, on every rank, about optional packages that the demo does not use.
    defaults = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONWARNINGS": "ignore"}
    # Compiling its small fusions would take longer than the training.
    defaults["TORCHDYNAMO_DISABLE"] = "1"
    os.execve(sys.executable, command, defaults | os.environ)


if __name__ == "__main__":
    main()
