#!/usr/bin/env bash
# `wmrt demo` for each task, and `wmrt fit` on recordings of the arm, side by side: bench/demos.sh DIRECTORY [NAME ...]
#
# A NAME is a task, or `fit`. Each job has one CPU thread, and leaves NAME.log and a directory NAME.
set -uo pipefail
cd "$(dirname "$0")/.."
wmrt=(env OMP_NUM_THREADS=1 "${PYTHON:-python3}" -m wmrt)
directory=$1
shift
(($#)) || set -- tworoom pusht reacher cube arm fit
mkdir -p "$directory"

run_job() {
  if [[ $1 != fit ]]; then
    "${wmrt[@]}" demo --task "$1" --out "$directory/$1" --threads 1
    return
  fi
  "${wmrt[@]}" collect arm --episodes 100 --size 128 --format lerobot -o "$directory/recordings" &&
    "${wmrt[@]}" fit --data "$directory/recordings" --out "$directory/fit" --threads 1
}

declare -A process_ids
for name; do
  run_job "$name" >"$directory/$name.log" 2>&1 &
  process_ids[$name]=$!
done
failed=()
for name; do
  wait "${process_ids[$name]}" || failed+=("$name")
  tail -v -n 30 "$directory/$name.log"
done
echo "$(($# - ${#failed[@]})) of $# jobs finished. ${failed[*]:+Failed: ${failed[*]}}"
((${#failed[@]} == 0))
