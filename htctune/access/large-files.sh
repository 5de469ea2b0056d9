#!/bin/sh
# train.sub runs this on the access point, to warn of files that are too large to send from there.
#
#   large-files.sh POOL PATH,PATH...      (URLs are passed over)
case $1 in chtc | ospool) ;; *) exit 0 ;; esac
shift
set -f
paths=$(echo "$*" | sed 's/ *, */,/g')
IFS=,
for path in $paths; do
  case $path in '') continue ;; /*) ;; *) path=./$path ;; esac
  if [ -n "$(find -L "$path" -type f -size +1000000000c -print -quit 2>/dev/null)" ]; then
    echo "warning : This job sends a file of over 1 GB, which belongs on staging or OSDF. See docs/pools.md."
    exit 0
  fi
done
