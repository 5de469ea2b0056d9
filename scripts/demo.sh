#!/usr/bin/env bash
# `make demo`: trains on a personal HTCondor pool, evicts the job, and shows it carry on.
#
#   demo.sh VENV [flags for train.py]
set -euo pipefail
kit=$(cd "$(dirname "$0")/.." && pwd)
venv=$(cd "$1" && pwd)
shift
work=$(mktemp -d /tmp/htctune-demo.XXXXXX)
job=

say() { printf '\n== %s\n' "$*"; }
pool() { "$kit/scripts/pool.sh" "$1" "$work/pool" "${@:2}"; }

clean_up() {
  trap '' INT TERM
  [[ -z $job ]] || { kill "$job" 2>/dev/null && wait "$job"; } || true
  [[ ! -d $work/pool ]] || { say "Stopping the pool" && pool stop; }
  rm -rf "$work"
}
trap clean_up EXIT
trap 'exit 130' INT TERM

# Waits for a command to succeed, and gives up when the job is held or has died.
wait_until() {
  until "$@"; do
    if grep -qs "Job was held" logs/demo.log || { [[ -n $job ]] && ! kill -0 "$job" 2>/dev/null; }; then
      cat logs/demo.*
      exit 1
    fi
    sleep 0.3
  done
}
has_trained() { grep -qs eval_loss "$work"/pool/execute/*/{.,scratch}/results/demo/metrics.jsonl results/demo/metrics.jsonl; }

on_a_pool() {
  say "Starting a personal HTCondor pool"
  [[ $EUID != 0 ]] || chown -R nobody .
  pool start
  say "condor_submit train.sub pool=local python=.venv/bin/python recipe=recipes/demo.yaml"
  pool run condor_submit train.sub pool=local "python=$(pool share "$venv")" recipe=recipes/demo.yaml "args=$*"
  say "Waiting for the job to fetch the model and train for an epoch"
  wait_until has_trained
  say "Evicting it, as a real pool would: condor_vacate_job"
  pool run condor_vacate_job -all
  say "Waiting for it to resume and finish"
  wait_until grep -qsF "Job terminated." logs/demo.log
  say "The job's log, logs/demo.out"
  cat logs/demo.out
}

as_a_process() {
  say "There is no HTCondor here, so this shows the same eviction on a plain process"
  export HTCTUNE_PYTHON=$venv/bin/python
  ./run.sh demo --config recipes/demo.yaml "$@" &
  job=$!
  wait_until has_trained
  say "Evicting it, as a pool would: SIGTERM"
  kill -TERM "$job"
  wait "$job" || true
  job=
  say "Starting it again"
  ./run.sh demo --config recipes/demo.yaml "$@"
}

chmod 755 "$work"
mkdir "$work/kit"
cp -R "$kit"/{train.sub,submit,run.sh,train.py,predict.py,htctune,recipes,data} "$work/kit"
cd "$work/kit"
if "$kit/scripts/get-htcondor.sh" >/dev/null; then on_a_pool "$@"; else as_a_process "$@"; fi

say "Predictions of the model that it delivered"
TQDM_DISABLE=1 "$venv/bin/python" - <<'EOF'
from transformers import pipeline

classify = pipeline("text-classification", model="results/demo/model")
for text in ["The graphics card keeps crashing.", "My job has waited all day.", "The disk is full.", "I forgot my password."]:
    (best,) = classify(text)
    print(f"{best['label']:>10} {best['score']:4.0%}  {text}")
EOF
