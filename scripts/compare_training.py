"""Trains with Megatron-LM's unmodified pretrain_gpt.py under alltoall, and under ours twice.

The model is a small DeepSeek-V3 at EP4, with Transformer Engine, blockwise FP8 and the 1F1B
overlap. The three jobs run side by side, and share a GPU if there are too few. It fails unless
ours end within 1% of alltoall's loss, with FP8 on the wire and without.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import matplotlib
import torch
from matplotlib.figure import Figure

from hybrid_ep._tools.bench import mps

RANKS = 4
LAST_STEPS = 30
TOLERANCE = 0.01
# The launcher's flags, and the dispatcher.
RUNS = {
    "alltoall": ([], "alltoall"),
    "hybrid_ep": ([], "hybrid_ep"),
    "hybrid_ep with FP8": (["--fp8"], "hybrid_ep"),
}
# At a higher learning rate, so small a model turns any change of rounding into a gap of about 1%.
RECIPE = f"""
    --num-layers 3 --moe-layer-freq [0,1,1] --num-attention-heads 4
    --normalization RMSNorm --position-embedding-type rope --swiglu --disable-bias-linear
    --untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0
    --num-experts 16 --moe-router-topk 4 --moe-router-num-groups 4 --moe-router-group-topk 2
    --moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-router-dtype fp32
    --moe-router-topk-scaling-factor 2.5 --moe-router-load-balancing-type seq_aux_loss
    --moe-aux-loss-coeff 1e-4 --moe-ffn-hidden-size 128 --moe-shared-expert-intermediate-size 128
    --expert-model-parallel-size {RANKS} --overlap-moe-expert-parallel-comm --bf16
    --lr 3e-4 --min-lr 1e-5 --lr-decay-style cosine --lr-warmup-fraction 0.1
    --tokenizer-type NullTokenizer --vocab-size 257 --split 100,0,0 --num-workers 0
    --eval-iters 0 --eval-interval 100000 --log-interval 1 --no-gradient-accumulation-fusion
"""
ON_GPUS = """
    --hidden-size 256 --ffn-hidden-size 768 --seq-length 256 --max-position-embeddings 256
    --micro-batch-size 4 --global-batch-size 32
    --mtp-num-layers 1 --moe-grouped-gemm --fp8-format e4m3 --fp8-recipe blockwise
"""
ON_THE_CPU = """
    --hidden-size 128 --ffn-hidden-size 128 --seq-length 64 --max-position-embeddings 64
    --micro-batch-size 2 --global-batch-size 16 --distributed-backend gloo --transformer-impl local
    --no-masked-softmax-fusion --no-bias-swiglu-fusion --no-bias-dropout-fusion --no-rope-fusion
    --no-persist-layer-norm
"""
# Megatron takes the GPU of its local rank, and NCCL lets ranks share one if their hosts differ.
SHARING = ["--no-python", "sh", "-c", 'LOCAL_RANK=0 NCCL_HOSTID=rank-$RANK exec "$0" "$@"']


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="of Megatron-LM")
    parser.add_argument("output", type=Path, help="to which .json, .svg and .log are appended")
    parser.add_argument(
        "--data", type=Path, nargs="+", metavar="FILE", help="text (default: the checkout's *.md)"
    )
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument(
        "--cpu", action="store_true", help="a smaller model in bf16, without Transformer Engine"
    )
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps must be at least 1, not {options.steps}")
    options.checkout = options.checkout.resolve()
    for path in (options.checkout / "pretrain_gpt.py", *(options.data or ())):
        if not path.is_file():
            parser.error(f"there is no file {path}")
    if not options.output.parent.is_dir():
        parser.error(f"there is no folder {options.output.parent}")
    if not (options.cpu or torch.cuda.device_count()):
        parser.error("torch finds no GPU; --cpu tries the script without one")
    options.data = options.data or sorted(filter(Path.is_file, options.checkout.rglob("*.md")))
    return options


def write_dataset(checkout: Path, texts: list[Path], prefix: Path) -> None:
    """Bytes are the tokens, and each file is a document."""
    # Before the jobs, each of which would otherwise compile Megatron's helpers into the same file.
    with subprocess.Popen(["make", "--silent", "-C", checkout / "megatron/core/datasets"]):
        sys.path.insert(0, str(checkout))
        from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

        builder = IndexedDatasetBuilder(f"{prefix}.bin")
        for text in filter(None, map(Path.read_bytes, texts)):
            builder.add_document(torch.tensor(list(text)), [len(text)])
        builder.finalize(f"{prefix}.idx")


def train(options: argparse.Namespace, dataset: Path, name: str) -> str:
    """Returns the job's log."""
    flags, dispatcher = RUNS[name]
    shares = not options.cpu and torch.cuda.device_count() < RANKS
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
    command += ["--standalone", "--local-addr=127.0.0.1", *[*SHARING, sys.executable] * shares]
    command += ["-m", "megatron_integration", *flags, *["--cpu"] * options.cpu]
    command += [str(options.checkout / "pretrain_gpt.py"), *RECIPE.split()]
    command += (ON_THE_CPU if options.cpu else ON_GPUS).split()
    command += [f"--train-iters={options.steps}", f"--moe-token-dispatcher-type={dispatcher}"]
    command += [f"--data-path={dataset}", f"--data-cache-path={dataset} of {name}"]
    # Compiling Megatron's small fusions would take longer than the training.
    defaults = {"TORCHDYNAMO_DISABLE": "1", "OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore"}
    defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    defaults |= {"CUDA_DEVICE_MAX_CONNECTIONS": "8", "PYTHONUNBUFFERED": "1"}
    log = Path(f"{options.output}.{name.replace(' ', '-')}.log")
    # Without MPS, ranks on one GPU take turns, and each barrier costs milliseconds.
    with mps.daemon() if shares else contextlib.nullcontext() as client, log.open("w") as file:
        environment = defaults | os.environ | (client or {})
        failed = subprocess.call(command, stdout=file, stderr=file, env=environment)
    text = log.read_text(errors="replace")
    if failed or (" moves the tokens: " in text) != (dispatcher == "hybrid_ep"):
        raise SystemExit(f"{text[-3000:]}\nThe job under {name} failed. Its log is {log}.")
    return text


def draw(losses: dict[str, list[float]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    curves, gaps = figure.subplots(1, 2)
    right = losses["alltoall"]
    steps = range(1, len(right) + 1)
    for (name, own), colour in zip(losses.items(), ("#666666", "#0b62a4", "#d9730d"), strict=True):
        curves.plot(steps, own, label=name, color=colour, linewidth=0.8)
        gap = [100 * (a / b - 1) for a, b in zip(own, right, strict=True)]
        gaps.plot(steps, gap, color=colour, linewidth=0.8)
    curves.set(xlabel="Step", ylabel="Loss (nats a byte)")
    gaps.set(xlabel="Step", ylabel="Over alltoall's (%)")
    curves.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "0"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> int:
    options = parse_options()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        write_dataset(options.checkout, options.data, dataset := Path(folder, "text"))
        logs = dict(zip(RUNS, pool.map(partial(train, options, dataset), RUNS), strict=True))
    losses = {
        name: [float(loss) for loss in re.findall(r"\| lm loss: (\S+)", log)]
        for name, log in logs.items()
    }
    if any(len(own) != options.steps for own in losses.values()):
        raise SystemExit(f"The logs beside {options.output} lack a loss for some steps.")
    results = {
        "device": "CPU" if options.cpu else torch.cuda.get_device_name(),
        "versions": dict(re.findall(r"(?m)^> (.+) version \.+ (\S+)", logs["alltoall"])),
        "bytes_of_text": sum(path.stat().st_size for path in options.data),
        "losses": losses,
    }
    Path(f"{options.output}.json").write_text(json.dumps(results) + "\n")
    draw(losses, Path(f"{options.output}.svg"))

    ends = {name: statistics.mean(own[-LAST_STEPS:]) for name, own in losses.items()}
    right = ends.pop("alltoall")
    print(f"Mean loss of the last {min(LAST_STEPS, options.steps)} steps: alltoall {right:.4f}.")
    follows = {name: abs(end / right - 1) <= TOLERANCE for name, end in ends.items()}
    for name, end in ends.items():
        verdict = "within" if follows[name] else "NOT within"
        print(f"{name} {end:.4f}: {end / right - 1:+.2%}, {verdict} {TOLERANCE:.0%}.")
    return 0 if all(follows.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
