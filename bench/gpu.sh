#!/usr/bin/env bash
# Everything that needs a real card, the most valuable first: bench/gpu.sh [STAGE ...]
#
# Each stage has its own time limit, runs whatever the others did, and writes $OUT/STAGE.log as it goes.
# The limits add up to 29 minutes; SCALE=3 triples them. With no card, REHEARSE=1 runs what can run.
# The `published` stage runs if WEIGHTS names the published Cube model: see bench/published.py.
#
# It needs no network, and wmrt need not be installed. A backend whose library is absent is skipped by name.
# Packages: torch triton cuda-bindings nvidia-cuda-nvrtc numpy pillow pydantic safetensors onnx onnxruntime
# Packages: platformdirs typer h5py hdf5plugin filelock pyyaml tomli-w tensorboard matplotlib threadpoolctl
# Packages: pytest pytest-xdist hypothesis transformers einops gymnasium loguru
# It also needs the files of stable-worldmodel, without that package's own dependencies.
# The `demos` and `published` stages need all of wmrt's dependencies, its simulators and EGL.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
out=${OUT:-gpu-results}
export PYTHONUNBUFFERED=1

tests=(env OMP_NUM_THREADS=2 "$python" -m pytest -v -m gpu --numprocesses auto --maxprocesses 8)
parity=(160 "${tests[@]}" -k 'not sanitizer' tests/kernels/test_cuda.py tests/runtime/test_gpu.py)
plan=(160 "$python" -m bench.plan --json "$out/plan.json")
sanitizer=(60 "${tests[@]}" -k sanitizer tests/kernels/test_cuda.py)
training=(120 "$python" -m bench.train_step --profile)
training_parity=(40 "${tests[@]}" tests/train/test_step.py)
demos=(600 bench/demos.sh "$out/demos")
published=(600 "$python" -m bench.published "${WEIGHTS:-}" success --out "$out/published")
known=(parity plan sanitizer training training_parity demos ${WEIGHTS:+published})

(($#)) || set -- "${known[@]}"
for name; do
  [[ " ${known[*]} " == *" $name "* ]] || { echo "Unknown stage $name. Choose from: ${known[*]}" >&2 && exit 2; }
done
mkdir -p "$out"
"$python" -c 'from wmrt.kernels.card import card; print(card())' 2>&1 | tail -n 1 | tee "$out/summary.txt" ||
  [[ ${REHEARSE:-} ]] || exit 1 # with no card, every test would skip

failed=0
for name; do
  declare -n stage=$name
  began=$SECONDS
  timeout --kill-after 10 $((stage[0] * ${SCALE:-1})) "${stage[@]:1}" >"$out/$name.log" 2>&1
  case $? in
    0) verdict=finished ;;
    124 | 137) verdict="ran out of time" failed=1 ;;
    *) verdict=FAILED failed=1 ;;
  esac
  echo "$name: $verdict after $((SECONDS - began)) s. $(tail -n 1 "$out/$name.log")" | tee -a "$out/summary.txt"
done
exit $failed
