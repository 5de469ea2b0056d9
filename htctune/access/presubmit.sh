#!/bin/sh
# train.sub runs this on the access point, and reads what it prints as further submit lines.
# It is a shell script so that submitting needs nothing installed.
#
#   presubmit.sh POOL SECRETS RUN
export LC_ALL=C

refuse() {
  echo "error : $1"
  exit 0
}

case $2 in
  [Tt]rue | [Ff]alse) ;;
  *) refuse "secrets= and wandb= must be true or false." ;;
esac
if [ $# -ne 3 ] || ! printf '%s\n' "$3" | grep -Eqx '[A-Za-z0-9][A-Za-z0-9._-]{0,99}'; then
  refuse "The run name is not a safe folder name. Give run= up to 100 letters, digits, '.', '_' and '-'."
fi

case $2 in [Tt]rue)
  [ -f .env ] || refuse "secrets=true and wandb=true send .env, but there is no such file. Start from .env.example."
  if grep -Eq 'ghp_|github_pat_|^[^#=]*(CR_PAT|(GH|GHCR|GITHUB|DOCKER|REGISTRY)[A-Z_]*_(TOKEN|PAT|PASSWORD))' .env; then
    refuse "Remove the registry token from .env, which travels to other people's machines. Use docker login instead."
  fi
esac

# HTCondor holds a job if a folder that it should send, or write a log to, is missing.
if [ -z "${HTCTUNE_LOOK_ONLY:-}" ]; then
  mkdir -p logs data "results/$3" || refuse "Cannot create logs/ and results/ here."
fi

# If the project has a run.sh of its own, `htctune init` has put ours aside.
[ ! -f htctune/kit/run.sh ] || echo "run_sh = htctune/kit/run.sh"
echo "commit = $(git rev-parse --verify -q HEAD 2>/dev/null)"
