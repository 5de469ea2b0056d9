#!/bin/sh
# Gets a run's files at home ready for a new job. train.sub runs this last, and `htctune submit` for each run.
# It prints submit lines, as presubmit.sh does.
#
#   before-queue.sh RUN [python=PATH] recipe=FILE staging=FOLDER [args=FLAGS]      (spaces may split all but RUN)
run=$1 words="$*"
recipe=${words#* recipe=} && recipe=${recipe%% staging=*}
staging=${words#* staging=} && staging=${staging%% args=*}
python=${words%% recipe=*} && python=${python#"$run"} && python=${python# python=}
results=results/$run

# train.sub cannot hand over args=, since HTCondor would act on a | in them. They are on condor_submit's command line.
submit_words=$(tr '\0' '\n' 2>/dev/null <"/proc/$PPID/cmdline")
case $words in
  *" args="*) flags=${words#* args=} submit_words= ;;
  *) flags=$(printf '%s\n' "$submit_words" | sed -n 's/^args *=//p') ;;
esac
config=$(printf '%s\n' "$flags" | sed -En "s/.*--config[= ]+('([^']*)'|([^ ]*)).*/\2\3/p")
recipe=${config:-$recipe}

refuse() {
  echo "error : $1"
  exit 0
}

# Not while the command only reads train.sub, nor for condor_submit -dry-run.
[ -z "${HTCTUNE_COMMAND:-}" ] || exit 0
! printf '%s\n' "$submit_words" | grep -Eq '^--?dry' || exit 0

# A job takes it for the machine's fault if it finds no staging folder or no Python, so look for them here first.
if [ -n "$staging" ]; then
  mkdir "$staging" 2>/dev/null
  [ -d "$staging" ] && [ -w "$staging" ] || echo "warning : staging= is no folder that you can write to here. Is it mistyped?"
fi
[ -z "$python" ] || [ -f "$(command -v "$python")" ] || echo "warning : python= is no program here. Is it mistyped?"

# Whether a switch is on. The last word wins, and flags come after the recipe.
is_on() {
  name=$(echo "$1" | sed 's/_/[_-]/')
  {
    [ ! -f "$recipe" ] || sed -n "s/^$name *://p" "$recipe" | sed 's/^/is/'
    printf '%s\n' "$flags" | tr -d "'" | grep -Eo -- "--$name([= ]+[A-Za-z01]+| |$)" | sed "s/^--$name/is/"
  } | tail -n 1 | grep -Eivq '^is[ =]*.?(false|no|off|0)'
}

# A project may have a folder by this name already, whose files the job would overwrite.
if [ ! -f "$results/run.json" ] && [ ! -f "logs/$run.staging" ] && [ -f "$results/metrics.jsonl" ]; then
  refuse "$results holds results that are not of this kit. Move it away, or choose another run name."
fi

# HTCondor never deletes a file at home, so a model of another form needs an empty place.
trap '' INT # Ctrl-C must not leave a move half done
if [ -d "$results/model" ] || [ -d "$results/predictions" ] || [ -f "$results/.written.jsonl" ]; then
  aside=results/.replaced/$run-$(date +%Y%m%d)-$$
  if is_on start_over; then
    { mkdir -p results/.replaced && mv "$results" "$aside" && mkdir "$results"; } || refuse "Cannot move $results aside."
    cp "$aside/run.json" "$results" 2>/dev/null # which tells the job whose checkpoints to discard
    cp "$aside/run.json" "logs/$run.aside" 2>/dev/null # and the command that this record is of the past
    echo "warning : As asked, the run starts over. All that was in $results is now in $aside."
  elif is_on merge_lora && [ -f "$results/model/adapter_config.json" ]; then
    { mkdir -p "$aside" && mv "$results/model" "$aside"; } || refuse "Cannot move $results/model aside."
    echo "warning : The adapter is now in $aside, to make room for the merged model."
  fi
fi
trap - INT

# If the run was on another staging folder before, its newest checkpoint travels with the job.
before=$(cat "logs/$run.staging" 2>/dev/null || echo "${STAGING:-}")
if [ -n "$before" ] && [ "$before" != "$staging" ]; then
  step=$(find "$before/$results" -maxdepth 1 -name 'checkpoint-*.tar' 2>/dev/null | sed 's/.*-//; s/.tar$//' | sort -n | tail -n 1)
  checkpoint=$results/checkpoint-$step.tar
  if [ -n "$step" ] && ! cmp -s "$before/$checkpoint" "$checkpoint"; then
    { cp "$before/$checkpoint" "$checkpoint.part" && mv "$checkpoint.part" "$checkpoint"; } ||
      { rm -f "$checkpoint.part" && refuse "Cannot copy the run's checkpoint from its earlier staging folder to $results."; }
  fi
fi

# Writes a file whole or not at all.
remember() { { cat >"$1.part" && mv "$1.part" "$1"; } || refuse "Cannot write $1. Make room, and submit again."; }
printf '%s\n' "$staging" | remember "logs/$run.staging"
# `htctune submit RUN` goes on with the words of this condor_submit, each of which is put in quotes.
if printf '%s\n' "$submit_words" | head -n 1 | grep -q 'condor_submit$' && ! printf '%s\n' "$submit_words" | grep -q DAGManJobId; then
  { [ -z "${HTCTUNE_POOL:-}" ] || printf 'pool=%s\0' "$HTCTUNE_POOL"; cat "/proc/$PPID/cmdline"; } |
    sed -z "s/'/'\\\\''/g; s/.*/'&'/" | tr '\0' '\n' | remember "logs/$run.submit"
fi

# A new job empties its log files.
for kind in out err; do
  if [ -s "logs/$run.$kind" ]; then
    cat "logs/$run.$kind" >>"logs/$run.earlier" || refuse "Cannot keep the earlier job's log in logs/."
    : >"logs/$run.$kind"
  fi
done
