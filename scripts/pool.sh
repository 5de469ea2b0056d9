#!/usr/bin/env bash
# A real HTCondor pool of one machine, on loopback, with one GPU that is only declared.
#
#   pool.sh start DIR        start the daemons, with their files in DIR
#   pool.sh run DIR CMD...   run a command, such as condor_submit, as the pool's user
#   pool.sh share DIR VENV   print the path of the environment's python, as the pool's user can reach it
#   pool.sh stop DIR
#   pool.sh shell DIR VENV   start in a new DIR, open a shell whose jobs go to this pool, and stop when it ends
#
# HTCondor refuses jobs from root, so root's pool belongs to `nobody`.
# For container jobs, set APPTAINER to an apptainer program before `start`.
set -euo pipefail

if (($# < 2)); then
  sed -n '2,11s/^# \?//p' "$0" >&2
  exit 2
fi
action=$1 dir=$(realpath -m "$2")
shift 2
user=$(id -un)
become_user=()
if [[ $EUID == 0 ]]; then
  user=nobody
  become_user=(setpriv --reuid nobody --regid "$(id -g nobody)" --clear-groups env "HOME=$dir/home")
fi
# Last on the PATH, since the unpacked folder also holds a tar and the like that need a newer system.
in_pool=("${become_user[@]}" env "CONDOR_CONFIG=$dir/condor_config" "PATH=$PATH:$dir/release/bin:$dir/release/sbin")

write_config() {
  cat >"$dir/gpus" <<'EOF'
#!/bin/sh
echo 'DetectedGPUs="GPU-00000001"'
echo 'Common=[ DeviceName="Declared only"; Capability=8.0; GlobalMemoryMb=40000; MaxSupportedVersion=13000; ]'
echo 'GPU_00000001=[ id="GPU-00000001"; ]'
EOF
  chmod +x "$dir/gpus"
  cat >"$dir/condor_config" <<EOF
RELEASE_DIR = $dir/release
LIBEXEC = $dir/release/libexec/condor
LOCAL_DIR = $dir
$(for name in log spool execute lock run; do echo "$name = $dir/$name"; done)
DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD
REQUIRE_LOCAL_CONFIG_FILE = false

# Reachable from this machine only, on any free port, and usable by this user only
NETWORK_INTERFACE = 127.0.0.1
BIND_ALL_INTERFACES = false
ENABLE_IPV6 = false
USE_SHARED_PORT = false
CONDOR_HOST = 127.0.0.1
COLLECTOR_HOST = 127.0.0.1:0
COLLECTOR_ADDRESS_FILE = $dir/log/.collector_address
CONDOR_DEVELOPERS = NONE
CONDOR_DEVELOPERS_COLLECTOR = NONE
SEC_DEFAULT_AUTHENTICATION = REQUIRED
SEC_DEFAULT_AUTHENTICATION_METHODS = FS
ALLOW_READ = *
$(for level in WRITE DAEMON NEGOTIATOR ADMINISTRATOR; do echo "ALLOW_$level = $user@*"; done)
# Current Python bindings ask for a proof of the server's address that 23.9 cannot give.
SEC_FS_ENFORCE_CHANNEL_BINDING = false

# React in seconds, where a real pool takes minutes
$(for name in NEGOTIATOR_{INTERVAL,CYCLE_DELAY,MIN_INTERVAL} SCHEDD_{INTERVAL,MIN_INTERVAL}; do echo "$name = 1"; done)
UPDATE_INTERVAL = 2
DAGMAN_USER_LOG_SCAN_INTERVAL = 1
PERIODIC_EXPR_INTERVAL = 2
RUNBENCHMARKS = false

MACHINE_RESOURCE_INVENTORY_GPUs = $dir/gpus
ENVIRONMENT_FOR_AssignedGPUs = CUDA_VISIBLE_DEVICES
HasCHTCStaging = true
STARTD_ATTRS = HasCHTCStaging
EOF
}

add_apptainer() {
  # The wrapper restores a PATH, and one cache for all jobs, so that an image is converted only once.
  cat >"$dir/apptainer" <<EOF
#!/bin/sh
unset SINGULARITY_CACHEDIR
PATH="$(dirname "$APPTAINER"):/usr/sbin:/usr/bin:/sbin:/bin" APPTAINER_CACHEDIR="$dir/home/apptainer" \\
  APPTAINER_TMPDIR=/tmp exec "$APPTAINER" "\$@"
EOF
  chmod +x "$dir/apptainer"
  cat >>"$dir/condor_config" <<EOF
SINGULARITY = $dir/apptainer
# Allows a registry on loopback, and needs no FUSE.
SINGULARITY_EXTRA_ARGUMENTS = --no-https --unsquash
# Debian leaves out the file with which HTCondor would test this.
HasSIF = true
STARTD_ATTRS = \$(STARTD_ATTRS) HasSIF
SINGULARITY_TARGET_DIR = /srv
SINGULARITY_BIND_EXPR = "$dir/staging:/staging"
EOF
}

start() {
  local release
  release=$("$(dirname "$0")/get-htcondor.sh")
  mkdir -p "$dir" && chmod 755 "$dir"
  mkdir -p "$dir"/{log,spool,execute,lock,run,home,staging}
  ln -sfn "$release" "$dir/release"
  write_config
  [[ -z ${APPTAINER:-} ]] || add_apptainer
  [[ $EUID != 0 ]] || chown -R "$user" "$dir"/{log,spool,execute,lock,run,home,staging}
  (cd "$dir" && "${in_pool[@]}" condor_master -pidfile "$dir/run/master.pid")
  for _ in {1..120}; do
    [[ -z $("${in_pool[@]}" condor_status -af Name 2>/dev/null) ]] || return 0
    sleep 0.5
  done
  echo "The pool has no slot after a minute. See $dir/log/MasterLog." >&2
  return 1
}

share() {
  local venv=$1
  if ! "${in_pool[@]}" test -r "$venv/pyvenv.cfg"; then
    cp -al "$venv" "$dir/venv" 2>/dev/null || { rm -rf "$dir/venv" && cp -a "$venv" "$dir/venv"; }
    venv=$dir/venv
  fi
  echo "$venv/bin/python"
}

stop() {
  local master
  master=$(cat "$dir/run/master.pid" 2>/dev/null) || return 0
  kill -QUIT "$master" 2>/dev/null || return 0
  for _ in {1..150}; do
    [[ $(ps -o stat= -p "$master") == [^Z]* ]] || return 0
    sleep 0.2
  done
}

shell() {
  local python
  mkdir "$dir" # must be new, since it is deleted at the end
  trap 'stop; rm -rf "$dir"' EXIT
  start
  python=$(share "$(realpath "$1")")
  echo "A personal pool is running, and this shell submits to it. Type exit to stop it."
  # shellcheck disable=SC2016  # the inner shell expands these
  "${in_pool[@]}" HTCTUNE_POOL=local "HTCTUNE_PYTHON=$python" "PS1=(pool) \w \$ " \
    bash -c 'PATH=${HTCTUNE_PYTHON%/*}:$PATH exec bash --norc' || true
}

case $action in
  start | share | stop | shell) "$action" "$@" ;;
  run) exec "${in_pool[@]}" "$@" ;;
  *) exec "$0" ;;
esac
