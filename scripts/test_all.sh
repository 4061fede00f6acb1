#!/usr/bin/env bash
# Every test, and with a GPU all that needs one. Name stages to run only those.
#   scripts/test_all.sh [cpu] [matrix] [sanitize] [soak] [demo] [bench]
# Options for pytest go in PYTEST_ADDOPTS.
set -uo pipefail
cd "$(dirname "$0")/.." || exit

if (($# == 0)); then
  if "${PYTHON:-python3}" -c "import sys, torch; sys.exit(not torch.cuda.is_available())"; then
    set -- cpu matrix sanitize soak demo bench
  else
    echo "Torch finds no GPU, so only the CPU's tests run."
    set -- cpu
  fi
fi

failed=()
for stage; do
  case $stage in
    cpu) echo "== cpu" && PARTS=cpu scripts/test.sh -m "not gpu" ;;
    *) scripts/test_gpu.sh "$stage" ;;
  esac || failed+=("$stage")
done
((${#failed[@]} == 0)) || { echo "These stages failed: ${failed[*]}" >&2 && exit 1; }
