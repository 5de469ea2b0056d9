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

is_name() { printf '%s\n' "$1" | grep -Eqx '[A-Za-z0-9][A-Za-z0-9._-]{0,99}'; }

if ! is_name "$1" || [ ! -f "submit/$1.sub" ]; then
  refuse "pool= must be chtc, ospool, local, other, or the NAME of your own file submit/NAME.sub."
fi
case $2 in
  [Tt]rue | [Ff]alse) ;;
  *) refuse "secrets= and wandb= must be true or false." ;;
esac
if [ $# -ne 3 ] || ! is_name "$3"; then
  refuse "The run name is not a safe folder name. Give run= up to 100 letters, digits, '.', '_' and '-'."
fi

case $2 in [Tt]rue)
  [ -f .env ] || refuse "secrets=true and wandb=true send .env, but there is no such file. Start from .env.example."
  if grep -Eq 'ghp_|github_pat_|^[^#=]*(CR_PAT|(GH|GHCR|GITHUB|DOCKER|REGISTRY)[A-Z_]*_(TOKEN|PAT|PASSWORD))' .env; then
    refuse "Remove the registry token from .env, which travels to other people's machines. Use docker login instead."
  fi
esac

# HTCondor puts each name=value of the command line at the top of the file, where a later line would overwrite it.
# A line that is given with -append comes last, and the command makes this check by itself.
if [ -z "${HTCTUNE_COMMAND:-}" ]; then
  lines=$(cat train.sub submit/policy/*.sub "submit/$1.sub" | grep -v '^ *#')
  typed=$(tr '\0' '\n' 2>/dev/null <"/proc/$PPID/cmdline" | sed -E '/^--?a(ppend|ppen|ppe|pp|p)?$/,+1d' |
    sed -En 's/^[Mm][Yy]\./+/; s/^([+A-Za-z0-9_]+) *=.*/\1/p')
  for name in $typed; do
    printf '%s\n' "$lines" | grep -iq "^ *$name *=" || continue
    case $name in
      [Rr]equest_*) refuse "train.sub would overwrite $name=. Give gpus=, cpus=, memory= and disk= in its place." ;;
      [Ee]nvironment) refuse "train.sub would overwrite $name=. Give variables= in its place." ;;
    esac
    printf '%s\n' "$lines" | grep -Fiq -e "\$($name)" -e "\$($name:" ||
      refuse "train.sub would overwrite $name=. Change the line that sets it, in train.sub or under submit/."
  done
fi

# HTCondor holds a job if a folder that it should send, or write a log to, is missing.
if [ -z "${HTCTUNE_LOOK_ONLY:-}" ]; then
  mkdir -p logs data "results/$3" || refuse "Cannot create logs/ and results/ here."
fi

# CHTC may set STAGING for an account that has no such folder.
if [ "$1" = chtc ] && [ -n "${STAGING:-}" ] && [ ! -d "$STAGING" ]; then
  echo "is_staging_missing = true"
fi

echo "commit = $(git rev-parse --verify -q HEAD 2>/dev/null)"
