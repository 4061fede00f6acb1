"""Runs every operation at random against a reference, and watches for leaks. Seeded and bounded.

python scripts/soak.py --ranks 8 --operations 20000
torchrun ... scripts/soak.py
"""

from __future__ import annotations

import argparse
import ctypes
import gc
import os
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

import hybrid_ep
from hybrid_ep._tools.bench.cluster import Cluster, choose_device
from hybrid_ep._tools.bench.launch import launch
from hybrid_ep._tools.doctor.stress import Stress

ROUNDS = 10
WARM_UP = 3  # rounds, in which torch loads and caches what it needs
SLACK_MB = {"host_mb": 32, "device_mb": 4}  # the live plans differ from round to round


class Held(NamedTuple):
    """By this process, at the end of a round."""

    host_mb: int
    device_mb: int  # torch's tensors, on a GPU
    mappings: int  # of windows, on the CPU
    descriptors: int
    threads: int

    @classmethod
    def now(cls, device: torch.device) -> Held:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return cls(
            pages * os.sysconf("SC_PAGE_SIZE") // 2**20,
            torch.cuda.memory_allocated(device) // 2**20 if device.type == "cuda" else 0,
            Path("/proc/self/maps").read_text().count("memfd:hybrid_ep"),
            len(os.listdir("/proc/self/fd")),
            len(os.listdir("/proc/self/task")),
        )

    def exceeds(self, earlier: Held) -> bool:
        allowed = earlier._replace(
            **{name: getattr(earlier, name) + mb for name, mb in SLACK_MB.items()}
        )
        return any(now > most for now, most in zip(self, allowed, strict=True))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--operations", type=int, default=2000, help="at least so many (2000)")
    parser.add_argument("--ranks", type=int, help="start so many, under MPS if GPUs are too few")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", choices=("cuda", "cpu"), help="default: CUDA if there is one")
    parser.add_argument("--ranks-per-node", type=int)
    options = parser.parse_args()
    if options.operations < 1:
        parser.error(f"--operations must be at least 1, not {options.operations}")
    if options.ranks is not None and options.ranks < 1:
        parser.error(f"--ranks must be at least 1, not {options.ranks}")
    return options


def build(options: argparse.Namespace, cluster: Cluster, number: int) -> hybrid_ep.Buffer:
    on_gpu = cluster.device.type == "cuda"
    return hybrid_ep.Buffer(
        cluster.group,
        hidden_size=2048 if on_gpu else 264,
        num_experts=3 * cluster.ranks,
        spare_experts=(2, 0, 3)[number // 4],
        top_k=3,
        max_tokens=512 if on_gpu else 64,
        dtype=(torch.bfloat16, torch.float16, torch.float32)[number % 3],
        device=cluster.device,
        ranks_per_node=options.ranks_per_node,
        timeout=120,
    )


def work(stress: Stress, operations: float) -> int:
    before = stress.operations
    while stress.operations < before + operations:
        stress.burst()
    return stress.operations - before


def soak(options: argparse.Namespace, cluster: Cluster) -> int:
    """Returns 1 if any rank leaks."""
    share, seed = options.operations / ROUNDS / 2, options.seed * (ROUNDS + 1)
    with build(options, cluster, 0) as lasting:
        operations, history, stress = 0, [], Stress(lasting, seed)
        for number in range(1, ROUNDS + 1):
            # One buffer lasts, to show what piles up. New ones have growing left to do.
            operations += work(stress, share)
            with build(options, cluster, number) as new:
                operations += work(Stress(new, seed + number), share)
            # That leaves its window as one mapping, with no page touched.
            lasting.suspend()
            lasting.resume()
            history.append(held := Held.now(cluster.device))
            if cluster.rank == 0:
                print(f"{operations:8,} operations right. {held}", flush=True)
        # The most so far, since threads and descriptors that are closing come and go.
        settled = Held(*map(max, zip(*history[:WARM_UP], strict=True)))
        if leaks := all(held.exceeds(settled) for held in history[-2:]):
            print(f"LEAK on rank {cluster.rank}: from {settled} to {held}", flush=True)
    status = int(cluster.largest(leaks))
    if cluster.rank == 0 and not status:
        print("No wrong result, and memory, descriptors and threads are flat.", flush=True)
    return status


def main() -> int:
    options = parse_options()
    if options.ranks:
        return launch(partial(soak, options), options.ranks, choose_device(options.device), 1)
    with Cluster(options.device) as cluster:
        return soak(options, cluster)


if __name__ == "__main__":
    sys.exit(main())
