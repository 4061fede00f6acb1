"""Runs an unmodified Megatron script with `--moe-token-dispatcher-type hybrid_ep` available.

With --deep-ep, runs any script written for DeepEP.
"""

import argparse
import math
import runpy
import sys
from pathlib import Path

from ._install import install
from ._restarts import abort_with_nccl


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="torchrun ... -m megatron_integration", description=__doc__, allow_abbrev=False
    )
    parser.add_argument(
        "--cpu", action="store_true", help="stand in for torch.cuda, to debug without a GPU"
    )
    parser.add_argument(
        "--deep-ep", action="store_true", help="provide deep_ep instead, and leave Megatron alone"
    )
    parser.add_argument("--fp8-dispatch", action="store_true", help="send tokens to experts as FP8")
    parser.add_argument(
        "--report-every", type=int, metavar="STEPS", help="log who keeps the others waiting"
    )
    parser.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="how long to wait for a peer (default 600)"
    )
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="script ...", help="a script and its arguments"
    )
    options = parser.parse_args()
    if not options.command:
        parser.error("name the script to run, such as pretrain_gpt.py")
    if (options.report_every or 0) < 0:
        parser.error(f"--report-every must be 0 or more, not {options.report_every}")
    if options.timeout is not None and not 0 < options.timeout < math.inf:
        parser.error(f"--timeout must be positive and finite, not {options.timeout}")
    chosen = (options.fp8_dispatch or None, options.report_every, options.timeout)
    if options.deep_ep and chosen != (None, None, None):
        parser.error(
            "--fp8-dispatch, --report-every and --timeout are options of the hybrid_ep dispatcher, "
            "which --deep-ep does not install"
        )
    script = Path(options.command[0])
    if not script.is_file():
        parser.error(f"there is no script {script}")

    # As `python script` would, and before Megatron is imported: a script in a Megatron-LM tree
    # must get that tree's Megatron.
    sys.path.insert(0, str(script.resolve().parent))
    sys.argv = options.command
    if options.deep_ep:
        from hybrid_ep import compat

        # Before the stand-ins import Megatron, which looks for deep_ep only once.
        compat.install()
        abort_with_nccl()
    if options.cpu:
        from . import _cpu_stand_ins

        _cpu_stand_ins.apply()
    if not options.deep_ep:
        install(
            fp8_dispatch=options.fp8_dispatch,
            report_every=options.report_every,
            timeout=options.timeout,
        )
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    main()
