#!/usr/bin/env bash
# Starts a job on two hosts. Run it on each, with the same arguments apart from the first:
#   scripts/launch/two_hosts.sh 0 10.0.0.1    # on 10.0.0.1
#   scripts/launch/two_hosts.sh 1 10.0.0.1    # on the other
# That runs the benchmark. Further arguments go to torchrun in its place:
#   ... -m megatron_integration pretrain_gpt.py ... --moe-token-dispatcher-type hybrid_ep
set -euo pipefail

# Change these here, or set them in the environment.
python=${PYTHON:-python3}    # one that has hybrid-ep
ranks=${RANKS_PER_HOST:-gpu} # one for each GPU, or a number
port=${MASTER_PORT:-29500}   # free on the first host
export NCCL_GRAPH_REGISTER=${NCCL_GRAPH_REGISTER:-0} # for CUDA graphs: see docs/static.md
# With several networks, name the fast one in NCCL_SOCKET_IFNAME and NCCL_IB_HCA.
# On the CPU, name it in GLOO_SOCKET_IFNAME.

refuse() {
  echo "$0: $1" >&2
  echo "usage: $0 NODE_RANK FIRST_HOST [arguments for torchrun]" >&2
  exit 2
}

(($# >= 2)) || refuse "give this host's node rank, and the first host's address"
[[ $1 == [01] ]] || refuse "NODE_RANK must be 0 or 1, not '$1'"
[[ $2 == [!-]* ]] || refuse "FIRST_HOST must be the address of node 0, not '$2'"
node_rank=$1 first_host=$2
shift 2
(($#)) || set -- -m hybrid_ep bench

exec "$python" -m torch.distributed.run --nnodes=2 --nproc-per-node="$ranks" \
  --node-rank="$node_rank" --master-addr="$first_host" --master-port="$port" "$@"
