#!/usr/bin/env bash
# Starts a job under Slurm, with one torchrun on each node:
#   sbatch --nodes=4 scripts/launch/slurm.sbatch
# That runs the benchmark. Further arguments go to torchrun in its place:
#   ... -m megatron_integration pretrain_gpt.py ... --moe-token-dispatcher-type hybrid_ep
# It is tested with stand-ins for srun and scontrol, and has not run under a real Slurm.
#
# Change the GPUs and the time, and add your --partition and --account.
#SBATCH --job-name=hybrid-ep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=00:30:00
set -euo pipefail

# Change these here, or set them in the environment.
python=${PYTHON:-python3}    # one that has hybrid-ep
ranks=${RANKS_PER_HOST:-gpu} # one for each GPU, or a number
port=${MASTER_PORT:-29500}   # free on the first node
export NCCL_GRAPH_REGISTER=${NCCL_GRAPH_REGISTER:-0} # for CUDA graphs: see docs/static.md
# With several networks, name the fast one in NCCL_SOCKET_IFNAME and NCCL_IB_HCA.

if [[ -z ${SLURM_JOB_NODELIST:-} ]]; then
  echo "$0: this is not a Slurm job. Submit it: sbatch $0 [arguments for torchrun]" >&2
  exit 2
fi
(($#)) || set -- -m hybrid_ep bench
first_host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# Keep the single quotes: SLURM_NODEID differs on each node.
exec srun --ntasks-per-node=1 --kill-on-bad-exit=1 \
  bash -c 'exec "$0" -m torch.distributed.run --node-rank="$SLURM_NODEID" "$@"' "$python" \
  --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$ranks" \
  --master-addr="$first_host" --master-port="$port" "$@"
