#!/usr/bin/env bash
# Runs the tests, JOBS at a time. Arguments go to pytest.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
pytest=("${PYTHON:-python3}" -m pytest)

# A test is up to eight processes, which mostly wait. Six jobs' contexts take half of an 80 GB card.
cores=$(nproc)
jobs=${JOBS:-$((cores < 12 ? cores / 2 : 6))}
((jobs > 1)) || exec "${pytest[@]}" "$@"

"${pytest[@]}" --part shared --numprocesses "$jobs" --maxschedchunk 1 "$@"
shared=$?
((shared == 0 || shared == 1 || shared == 5)) || exit "$shared"
"${pytest[@]}" --part alone "$@"
alone=$?
# Status 5 says that nothing was selected, which is a fault only if it holds for both.
exit $((shared == 5 || (shared == 0 && alone != 5) ? alone : shared))
