#!/bin/sh
# submit/chtc.sub runs this, and reads what it prints as submit lines. CHTC may set STAGING without making the folder.
if [ -d "${STAGING:-}" ]; then
  # shellcheck disable=SC2016  # HTCondor fills this in
  echo 'staging = $ENV(STAGING)'
elif [ -n "${STAGING:-}" ]; then
  echo "warning : Your STAGING folder does not exist, so checkpoints go to the spool. Ask CHTC for one."
fi
