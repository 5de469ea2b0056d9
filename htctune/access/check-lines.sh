#!/bin/sh
# train.sub runs this first. It refuses a line of yours that HTCondor would overwrite or misread without a word,
# whether that stands on the command line or in a pool's file of your own. It prints submit lines, as presubmit.sh does.
#
#   check-lines.sh POOL
export LC_ALL=C
file=submit/$1.sub

refuse() {
  printf 'error : %s\n' "$1"
  exit 0
}
has() { printf '%s\n' "$1" | grep -Eiq -- "$2"; }
# The names that are set on standard input, as patterns for grep.
names() { sed -En 's/^[[:space:]]*//; s/^[Mm][Yy]\./+/; s/^(\+?[A-Za-z0-9_]+) *=.*/\1/p' | sed 's/^+/\\+/'; }

# HTCondor keeps the last value that a name is given. So a line has no effect if later ones set it and none reads it.
require_effect() {
  name=$1 later=$2 where=$3
  has "$later" "^ *$name *=" || return 0
  case $name in
    [Rr]equest_*) advice="Give gpus=, cpus=, memory= and disk= in its place." ;;
    [Ee]nvironment) advice="Give variables= in its place." ;;
    container_image) advice="Give image= in its place." ;;
    gpus_minimum_memory) advice="Give gpu_memory= in its place." ;;
    *)
      has "$later" "\\\$\\(${name}[:)]" && return 0
      advice="Change the line that sets it, in train.sub or under submit/."
      ;;
  esac
  refuse "train.sub would overwrite ${name#\\}= $where. $advice"
}

if [ $# -ne 1 ] || ! has "$1" '^[A-Za-z0-9][A-Za-z0-9._-]*$' || [ ! -f "$file" ]; then
  refuse "pool= must be chtc, ospool, local, other, or the NAME of your own file submit/NAME.sub."
fi
pool_lines=$(grep -v '^[[:space:]]*#' "$file")
submit_file=train.sub
[ ! -f htctune/kit/train.sub ] || submit_file=htctune/kit/train.sub
kit_lines=$(cat $submit_file submit/policy/*.sub | grep -v '^ *#')

has "$pool_lines" "^$(printf '\357\273\277')" && refuse "$file begins with a byte order mark. Save it as plain UTF-8."
grep -q "$(printf '\r')." "$file" && refuse "$file ends its lines with CR alone. Save it with LF or CRLF."
has "$pool_lines" '^[^"]*=[^"]*[[:space:]]#' &&
  refuse "$file has a comment after a value, which HTCondor takes for a part of it. Give the comment its own line."
# shellcheck disable=SC2016  # these are HTCondor's macros
has "$pool_lines" '\$\([a-z_]+:[^)]*[-@+~]' &&
  refuse "HTCondor cannot read a default with - @ + or ~ in it, as $file has. Use 'if ! defined', as submit/other.sub does."
for name in $(printf '%s\n' "$pool_lines" | names); do
  require_effect "$name" "$kit_lines" "of $file"
done

# A line after -append comes last, and so has its effect. The htctune command checks its own words.
[ -z "${HTCTUNE_COMMAND:-}" ] || exit 0
for name in $(tr '\0' '\n' 2>/dev/null <"/proc/$PPID/cmdline" | sed -E '/^--?a(p|pp|ppe|ppen|ppend)?$/,+1d' | names); do
  require_effect "$name" "$kit_lines
$pool_lines" "of the command line"
  # Indented lines stand under an `if`.
  if printf '%s\n' "$pool_lines" | grep -Ei "^$name *= *[^[:space:]]" | grep -Eivq "\\\$\\(${name}[:)]"; then
    refuse "$file would overwrite ${name#\\}= of the command line. Use 'if ! defined' there, as submit/other.sub does."
  fi
done
