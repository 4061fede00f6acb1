#!/usr/bin/env bash
# Runs the tests, JOBS at a time. Arguments go to pytest.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
pytest=("${PYTHON:-python3}" -m pytest)

# A test is up to eight processes, which mostly wait.
cores=$(nproc)
jobs=${JOBS:-$((cores < 12 ? cores / 2 : 6))}
((jobs > 1)) || exec "${pytest[@]}" "$@"

# On a card, a job's workers hold up to 12 GB, and a test may start more processes beside them.
job_mib=19000
card_mib=$(nvidia-smi --id=0 --query-gpu=memory.total --format=csv,noheader,nounits 2>/dev/null)
gpu_jobs=$jobs
if [[ $card_mib =~ ^[0-9]+$ ]] && ((card_mib / job_mib < jobs)); then
  gpu_jobs=$((card_mib < job_mib ? 1 : card_mib / job_mib))
fi

in_parallel() {
  "${pytest[@]}" --maxschedchunk 1 --numprocesses "$@"
}

# The first failure stands. Status 5, nothing selected, is one only if it holds for every part.
status=5
record() {
  ((status != 0 && status != 5 || $1 == 5)) || status=$1
}

# The GPU's tests wait for the card, so the others run meanwhile. Their output comes second.
exec 3< <(in_parallel "$gpu_jobs" --part gpu "$@" 2>&1)
on_the_gpu=$!
in_parallel "$jobs" --part cpu "$@"
record $?
cat <&3
wait "$on_the_gpu"
record $?
((status == 0 || status == 1 || status == 5)) || exit "$status"

"${pytest[@]}" --part alone "$@"
record $?
exit "$status"
