#!/usr/bin/env bash
# A real HTCondor pool on loopback. Its one machine has a GPU that is only declared.
#
#   pool.sh start DIR        start the daemons, with their files in DIR
#   pool.sh run DIR CMD...   run a command, such as condor_submit, as the pool's user
#   pool.sh share DIR VENV   print the path of the environment's python, as the pool's user can reach it
#   pool.sh stop DIR
#   pool.sh shell DIR VENV   start in a new DIR, open a shell whose jobs go to this pool, and stop when it ends
#
# HTCondor refuses jobs from root, so root's pool belongs to `nobody`.
# For tests, `start` heeds three variables. MACHINES=2 adds a machine with an older GPU and no staging.
# APPTAINER names an apptainer program for container jobs, and DOCKER a docker client whose engine is running.
set -euo pipefail

if (($# < 2)); then
  sed -n '2,12s/^# \?//p' "$0" >&2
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

# Writes the program that HTCondor asks for a machine's GPUs.
declare_gpu() {
  local program=$dir/$1 id=$2 capability=$3 megabytes=$4
  cat >"$program" <<EOF
#!/bin/sh
echo 'DetectedGPUs="GPU-$id"'
echo 'Common=[ DeviceName="Declared only"; Capability=$capability; GlobalMemoryMb=$megabytes; MaxSupportedVersion=13000; ]'
echo 'GPU_$id=[ id="GPU-$id"; ]'
EOF
  chmod +x "$program"
}

write_config() {
  declare_gpu gpus 00000001 8.0 40000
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

add_second_machine() {
  declare_gpu second-gpus 00000002 7.5 11000
  cat >>"$dir/condor_config" <<EOF
SECOND = \$(STARTD)
SECOND_ARGS = -local-name second
SECOND_ENVIRONMENT = "_CONDOR_NETWORK_HOSTNAME=second.test"
DAEMON_LIST = \$(DAEMON_LIST) SECOND
DC_DAEMON_LIST = + SECOND
second.STARTD_LOG = $dir/log/SecondStartLog
second.STARTER_LOG = $dir/log/SecondStarterLog
second.STARTD_ADDRESS_FILE = $dir/log/.second_address
second.EXECUTE = $dir/execute-second
second.MACHINE_RESOURCE_INVENTORY_GPUs = $dir/second-gpus
second.HasCHTCStaging = false
EOF
}

add_docker() {
  # The wrapper leaves out the devices of the GPU, which is only declared.
  cat >"$dir/docker" <<EOF
#!/bin/bash
words=()
while ((\$#)); do
  if [[ \$1 == --device && \$2 == /dev/nvidia* ]]; then shift; else words+=("\$1"); fi
  shift
done
DOCKER_HOST=$DOCKER_HOST exec "$DOCKER" "\${words[@]}"
EOF
  chmod +x "$dir/docker"
  cat >>"$dir/condor_config" <<EOF
DOCKER = $dir/docker
DOCKER_PERFORM_TEST = false
DOCKER_EXTRA_ARGUMENTS = --network=none
DOCKER_VOLUMES = STAGING
DOCKER_VOLUME_DIR_STAGING = $dir/staging
DOCKER_MOUNT_VOLUMES = STAGING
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
  local release machines=${MACHINES:-1} folders=("$dir"/{log,spool,execute,execute-second,lock,run,home,staging})
  release=$("$(dirname "$0")/get-htcondor.sh")
  mkdir -p "$dir" && chmod 755 "$dir"
  mkdir -p "${folders[@]}"
  ln -sfn "$release" "$dir/release"
  write_config
  ((machines == 1)) || add_second_machine
  [[ -z ${APPTAINER:-} ]] || add_apptainer
  [[ -z ${DOCKER:-} ]] || add_docker
  [[ $EUID != 0 ]] || chown -R "$user" "${folders[@]}"
  (cd "$dir" && "${in_pool[@]}" condor_master -pidfile "$dir/run/master.pid")
  for _ in {1..120}; do
    (($("${in_pool[@]}" condor_status -af Name 2>/dev/null | wc -l) < machines)) || return 0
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
