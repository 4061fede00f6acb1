#!/usr/bin/env bash
# What needs a GPU; one is enough. Runs the stages named, and by default `tests`, the quick tests.
#   scripts/test_gpu.sh [tests] [matrix] [gin] [sanitize] [soak] [demo] [bench]
# Options for pytest go in PYTEST_ADDOPTS.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

on_ranks() {
  GLOO_SOCKET_IFNAME=lo "$python" -m torch.distributed.run --standalone --local-addr=127.0.0.1 \
    --nproc-per-node="$@"
}

tests() {
  # These leave out the layouts that need the most memory.
  JOB_MIB=15000 PARTS="gpu alone" scripts/test.sh -m "gpu and not slow" --require-gpu --maxfail=20
}

matrix() {
  PARTS="gpu alone" scripts/test.sh -m gpu --require-gpu
}

# The tests between nodes again, on a network that reorders puts. It needs HYBRID_EP_NCCL_HOME.
gin() {
  # Under GIN, a job's eight workers hold up to 22 GiB.
  JOB_MIB=24000 PARTS="gpu alone" scripts/test.sh -m "gpu and ${GIN_TESTS:-not slow}" \
    --require-gpu --transport gin
}

sanitize() {
  # Racecheck looks only within a block, and each rank that waits for its turn slows it greatly.
  local -A ranks=([memcheck]=4 [racecheck]=2)
  for tool in memcheck racecheck; do
    for nodes in 1 2; do
      # Without torch's cache each tensor is an allocation of its own, so memcheck sees its ends.
      # NCCL probes for features with calls that fail.
      PYTORCH_NO_CUDA_MEMORY_CACHING=1 on_ranks "${ranks[$tool]}" \
        --no-python compute-sanitizer --tool "$tool" --error-exitcode 1 --report-api-errors no \
        --kernel-name kns=hybrid_ep "$python" -m tests.programs.every_kernel "$nodes"
    done
  done
}

soak() {
  "$python" scripts/soak.py --ranks 8 --operations 2000
}

demo() {
  "$python" scripts/demo.py --fp8
}

bench() {
  "$python" -m hybrid_ep bench
  "$python" -m hybrid_ep bench --ranks 8
  on_ranks 8 -m hybrid_ep bench --suspend
}

(($#)) || set -- tests
for stage; do
  case $stage in
    tests | matrix | gin | sanitize | soak | demo | bench) echo "== $stage" && "$stage" ;;
    *) echo "unknown stage: $stage" >&2 && exit 2 ;;
  esac
done
