#!/usr/bin/env bash
# `make gpu`: the GPU tests and benchmarks in under ten minutes, with no network and no files but the kit's.
#
#   [PYTHON=python3] gpu.sh
set -uo pipefail
kit=$(cd "$(dirname "$0")/.." && pwd)
python=$(command -v "${PYTHON:-python3}") || { echo "There is no ${PYTHON:-python3}. Set PYTHON." >&2 && exit 1; }
[[ $python == /* ]] || python=$PWD/$python

deadline=580 # seconds; the rest of the ten minutes is for stopping and cleaning up
failed=()
running=

say() { printf '\n== %s\n' "$*"; }

# Runs a step for at most its limit, and never past the deadline.
step() {
  local name=$1 limit=$2 left=$((deadline - SECONDS)) code=124
  shift 2
  say "$name"
  if ((left > 0)); then
    timeout --kill-after 5 $((limit < left ? limit : left)) "$@" &
    running=$!
    wait "$running" # unlike a command in the foreground, this heeds Ctrl-C
    code=$?
    running=
  fi
  case $code in
    0) ;;
    124) failed+=("$name (out of time)") ;;
    *) failed+=("$name (exit code $code)") ;;
  esac
}

clean_up() {
  [[ -z $running ]] || { kill "$running" && wait "$running"; }
  rm -rf "$work"
}

work=$(mktemp -d) || exit
trap clean_up EXIT
cd "$work" || exit
export TMPDIR=$work HF_HOME=$work/hf HF_HUB_OFFLINE=1 STAGING_DIR=''
export PYTHONPATH=$kit${PYTHONPATH:+:$PYTHONPATH} HTCTUNE_PYTHON=$python PYTHONUNBUFFERED=1
export TQDM_DISABLE=1

# As a script, so that no bytecode is left in the kit, while the libraries may still write theirs.
gpus=$(timeout --verbose 120 "$python" "$kit/benchmarks/machine.py") || exit
export PYTHONDONTWRITEBYTECODE=1

if ((gpus)); then
  unset HTCTUNE_ALLOW_CPU
  rounds=3
  verdict="This ran on a GPU."
else
  export HTCTUNE_ALLOW_CPU=1
  rounds=1
  verdict="NO GPU WAS USED. This only tried the code on the CPU, at sizes whose times mean nothing."
fi
((gpus)) || say "$verdict"

tests=("$python" -m pytest "$kit/tests/worker/test_gpu.py" -p no:cacheprovider -q -rs)
if ((gpus)) && "$python" -c 'import xdist' 2>/dev/null; then
  tests+=(-n auto --maxprocesses 4)
fi
# The tests fork their jobs, which could not use CUDA if a library had asked CUDA itself whether there is a GPU.
step "GPU tests" 180 env PYTORCH_NVML_BASED_CUDA_CHECK=1 "${tests[@]}"

step "Self-test" 150 env HTCTUNE_SCRIPT="$kit/htctune/selftest/main.py" "$kit/run.sh" selftest

speed=("$python" -m benchmarks.speed --generated --short)
step "Profile" 90 "${speed[@]}" --profile
# The margin is for this step's own imports, and for a run that is slower than those before it.
step "Speed" "$deadline" "${speed[@]}" --rounds "$rounds" --seconds $((deadline - SECONDS - 20))

say "$verdict It took $SECONDS s."
if ((${#failed[@]})); then
  printf 'FAILED: %s\n' "${failed[@]}"
  exit 1
fi
echo "Every step passed."
