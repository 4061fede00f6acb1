#!/usr/bin/env bash
# Every test, and with a GPU all that needs one. Name stages to run only those.
#   scripts/test_all.sh [cpu] [oldest] [newest] [megatron] [matrix] [gin] [sanitize] [soak] [demo]
#                       [bench]
# Options for pytest go in PYTEST_ADDOPTS.
set -uo pipefail
cd "$(dirname "$0")/.." || exit

if (($# == 0)); then
  if "${PYTHON:-python3}" -c "import sys, torch; sys.exit(not torch.cuda.is_available())"; then
    set -- cpu oldest newest megatron matrix ${HYBRID_EP_NCCL_HOME:+gin} sanitize soak demo bench
  else
    echo "Torch finds no GPU, so only the CPU's tests run."
    set -- cpu oldest newest megatron
  fi
fi

# Eager and compiled calls on one end of the range of torch, in an environment of its own.
test_torch() {
  local python=.venv-$1/bin/python
  "${PYTHON:-python3}" scripts/set_up.py --venv ".venv-$1" --torch "$1" &&
    "$python" -c "import torch; print('torch', torch.__version__)" &&
    PARTS=cpu PYTHON=$python scripts/test.sh -m "not gpu and (compile or not slow)" \
      tests/operations tests/balance tests/nodes/test_network.py tests/package/test_torch_private.py
}

failed=()
for stage; do
  case $stage in
    cpu) echo "== cpu" && PARTS=cpu scripts/test.sh -m "not gpu" ;;
    oldest | newest) echo "== $stage" && test_torch "$stage" ;;
    megatron) scripts/test_megatron.sh ;;
    *) scripts/test_gpu.sh "$stage" ;;
  esac || failed+=("$stage")
done
((${#failed[@]} == 0)) || { echo "These stages failed: ${failed[*]}" >&2 && exit 1; }
