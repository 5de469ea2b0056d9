#!/usr/bin/env bash
# `make gpu`: the GPU tests and benchmarks in under ten minutes, with no network and no files but the kit's.
#
#   [PYTHON=python3] gpu.sh
set -uo pipefail
kit=$(cd "$(dirname "$0")/.." && pwd)
pythons=(python3 "$kit/.venv/bin/python")
[[ -z ${PYTHON:-} ]] || pythons=("$PYTHON")

deadline=580 # seconds; the rest of the ten minutes is for stopping and cleaning up
python=
gpus=0
failed=()
skipped=()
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

# Takes the first Python that has the libraries and sees a GPU, or else the first that has the libraries.
choose_python() {
  local name path report
  for name in "${pythons[@]}"; do
    path=$(command -v "$name") || continue
    [[ $path == /* ]] || path=$PWD/$path
    # As a script, so that no bytecode is left in the kit, while the libraries may still write theirs.
    report=$(timeout --verbose 120 "$path" "$kit/benchmarks/machine.py") || continue
    if [[ -z $python ]] || grep -qx '[1-9][0-9]*' <<<"$report"; then
      python=$path
      gpus=$(grep -x '[0-9][0-9]*' <<<"$report")
      mapfile -t skipped < <(grep '^SKIPPED' <<<"$report")
    fi
    ((gpus == 0)) || return 0
  done
  [[ -n $python ]]
}

work=$(mktemp -d) || exit
trap clean_up EXIT
export TMPDIR=$work HF_HOME=$work/hf HF_HUB_OFFLINE=1 STAGING_DIR=''
export PYTHONPATH=$kit${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 TQDM_DISABLE=1

if ! choose_python; then
  echo "Found no Python with the libraries among: ${pythons[*]}. Run \`make install\`, or set PYTHON." >&2
  exit 1
fi
export HTCTUNE_PYTHON=$python PYTHONDONTWRITEBYTECODE=1
cd "$work" || exit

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

# With a line for each test as it ends, since a step that runs out of time prints no summary.
tests=("$python" -m pytest "$kit/tests/trainer/test_gpu.py" -p no:cacheprovider -v -rs)
if ((gpus)) && "$python" -c 'import xdist' 2>/dev/null; then
  tests+=(-n auto --maxprocesses 4)
fi
limit=270
if ((gpus)) && ! timeout 60 "$python" -m tests.preload; then
  say "A forked process cannot use CUDA here, so each job of the tests imports the libraries itself. That is slow."
  export HTCTUNE_NO_PRELOAD=1
  limit=360
fi
step "GPU tests" "$limit" "${tests[@]}"

step "Self-test" 150 env HTCTUNE_SCRIPT="$kit/htctune/selftest/main.py" "$kit/run.sh" selftest

speed=("$python" -m benchmarks.speed --generated --short)
step "Profile" 90 "${speed[@]}" --profile
# The margin is for this step's own imports, and for a run that is slower than those before it.
step "Speed" "$deadline" "${speed[@]}" --rounds "$rounds" --seconds $((deadline - SECONDS - 20))

say "$verdict It took $SECONDS s."
((gpus != 1)) || skipped+=("SKIPPED with one GPU: the tests of two")
((${#skipped[@]} == 0)) || printf '%s\n' "${skipped[@]}"
if ((${#failed[@]})); then
  printf 'FAILED: %s\n' "${failed[@]}"
  exit 1
fi
echo "Every step that ran has passed."
