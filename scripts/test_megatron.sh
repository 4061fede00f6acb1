#!/usr/bin/env bash
# Megatron's tests on the CPU, on each release named, and by default on every one that we support.
#   scripts/test_megatron.sh [0.16 ... 0.21] [options for pytest]
set -uo pipefail
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python3}

releases=()
while [[ ${1-} == [0-9]* ]]; do releases+=("$1") && shift; done
((${#releases[@]})) || releases=(0.{16..21})

if "$python" -c "import sys; sys.exit(sys.version_info >= (3, 12))"; then
  if ! { [ -x .venv-conda/bin/python ] || micromamba create --yes --quiet \
    --prefix "$PWD/.venv-conda" --channel conda-forge python=3.12 pytorch-cpu pip; }; then
    echo "Megatron 0.17 and later need Python 3.12. Name one in PYTHON, or install micromamba." >&2
    exit 1
  fi
  make extension PYTHON=.venv-conda/bin/python VENV=.venv-other || exit
  python=.venv-other/bin/python
fi

failed=()
for release in "${releases[@]}"; do
  echo "== megatron-core $release"
  # In a folder of its own, which comes before the environment's Megatron on the path.
  folder=$PWD/.venv-megatron/$release
  [ -d "$folder" ] ||
    "$python" -m pip install --quiet --no-deps --target "$folder" "megatron-core==$release.*" || exit
  touch "$folder/megatron/__init__.py"  # or 0.16 would borrow the environment's megatron.training
  PARTS=cpu PYTHON=$python PYTHONPATH=$folder${PYTHONPATH:+:$PYTHONPATH} \
    scripts/test.sh -m "not gpu" tests/megatron "$@" || failed+=("$release")
done
((${#failed[@]} == 0)) || { echo "These releases failed: ${failed[*]}" >&2 && exit 1; }
