#!/usr/bin/env bash
# Runs the tests, JOBS at a time. Arguments go to pytest.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
pytest=("${PYTHON:-python3}" -m pytest)

# A test is up to eight processes, which mostly wait. Six jobs' contexts take half of an 80 GB card.
cores=$(nproc)
jobs=${JOBS:-$((cores < 12 ? cores / 2 : 6))}
((jobs > 1)) || exec "${pytest[@]}" "$@"

in_parallel() {
  "${pytest[@]}" --numprocesses "$jobs" --maxschedchunk 1 "$@"
}

# The first failure stands. Status 5, nothing selected, is one only if it holds for every part.
status=5
record() {
  ((status != 0 && status != 5 || $1 == 5)) || status=$1
}

# The GPU's tests wait for the card, so the others run meanwhile. Their output comes second.
exec 3< <(in_parallel --part gpu "$@" 2>&1)
on_the_gpu=$!
in_parallel --part cpu "$@"
record $?
cat <&3
wait "$on_the_gpu"
record $?
((status == 0 || status == 1 || status == 5)) || exit "$status"

"${pytest[@]}" --part alone "$@"
record $?
exit "$status"
