#!/usr/bin/env bash
# Runs the CPU's quick tests, JOBS at a time. Arguments go to pytest, and -m chooses other tests.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
pytest=("${PYTHON:-python3}" -m pytest -m "not slow and not gpu")

# A test is up to eight processes, which mostly wait.
cores=$(nproc)
jobs=${JOBS:-$((cores < 5 ? cores + 1 : 6))}
((jobs > 1)) || exec "${pytest[@]}" "$@"

gpu_mib=$(nvidia-smi --id=0 --query-gpu=memory.total --format=csv,noheader,nounits 2>/dev/null) ||
  exec "${pytest[@]}" --numprocesses "$jobs" "$@"

# On a GPU, a job's workers hold up to 12 GB, and a test may start more processes beside them.
job_mib=${JOB_MIB:-19000}
gpu_jobs=$jobs
if [[ $gpu_mib =~ ^[0-9]+$ ]] && ((gpu_mib / job_mib < jobs)); then
  gpu_jobs=$((gpu_mib < job_mib ? 1 : gpu_mib / job_mib))
fi

parts=cpu
[[ " $*" != *" -m"* ]] || parts="cpu gpu alone"

# The parts run one after another, so they share pytest's cache and the terminal.
# Status 5, nothing selected, is a failure only if it holds for every part.
status=5
for part in ${PARTS:-$parts}; do
  case $part in
    cpu) processes=$jobs ;;
    gpu) processes=$gpu_jobs ;;
    *) processes=0 ;;
  esac
  "${pytest[@]}" --part "$part" --numprocesses "$processes" "$@"
  case $? in
    0) ((status == 1)) || status=0 ;;
    1) status=1 ;;
    5) ;;
    *) exit ;;
  esac
done
exit "$status"
