"""`hybrid-ep checkup`: the doctor and the benchmark under each transport, written to one file."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from .. import HybridEPError, PeerTimeout
from .._core.config import TRANSPORTS
from .bench import command as bench
from .bench.cluster import Cluster
from .doctor import command as doctor
from .doctor.network import nccl_log

HELP = "run the doctor and the benchmark under each transport, and write one file to report"

_SETTINGS = ("NCCL_", "HYBRID_EP_", "FI_", "GLOO_", "CUDA_VISIBLE_DEVICES")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="the JSON file that rank 0 writes")
    doctor.add_test_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    doctor.check_arguments(arguments)
    cluster = Cluster(arguments.device, bench.REPEATS, timeout=arguments.timeout)
    cluster.ranks_per_node = arguments.ranks_per_node
    settings = {name: value for name, value in os.environ.items() if name.startswith(_SETTINGS)}
    report: dict[str, Any] = {"healthy": False, "environment": settings, "transports": {}}

    def save() -> None:
        """After each step, since the launcher ends rank 0 if another rank fails."""
        if cluster.rank == 0:
            arguments.file.write_text(json.dumps(report, indent=2) + "\n")

    save()
    try:
        doctor.require_gpu(arguments.device, cluster)
        with nccl_log() as log, cluster:
            for topic, finding in doctor.describe_set_up(cluster):
                _say(cluster, doctor.record(report, topic, finding))
            for transport in TRANSPORTS[cluster.device.type]:
                is_default = not report["transports"]
                found: dict[str, Any] = {}
                report["transports"][transport] = found
                try:
                    buffer = doctor.build(arguments, cluster, transport)
                except HybridEPError as error:
                    if is_default or isinstance(error, PeerTimeout):
                        raise
                    found["unavailable"] = str(error)
                    _say(cluster, f"\nThe transport {transport} is not to be had. {error}")
                    continue
                _say(cluster, f"\nWith the transport {transport}:")
                found["doctor"] = {}
                with buffer:
                    for topic, finding in doctor.examine(arguments, cluster, buffer, log):
                        _say(cluster, doctor.record(found["doctor"], topic, finding))
                        save()
                results = bench.measure_group(cluster, transport)
                found["bench"] = results.to_json()
                _say(cluster, f"\n{results.table()}")
                save()
                if buffer.num_nodes == 1:  # which uses no transport
                    break
        report["healthy"] = True
        _say(cluster, f"\nAll is well. The report is in {arguments.file}.")
    except RuntimeError as error:
        report["error"] = doctor.explain(error)
        print(f"FAILED on rank {cluster.rank}: {report['error']}", flush=True)
    save()
    return 0 if report["healthy"] else 1


def _say(cluster: Cluster, text: str) -> None:
    if cluster.rank == 0:
        print(text, flush=True)
