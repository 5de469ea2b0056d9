#!/bin/bash
# The job's first process: makes the slot a sane place, then becomes Python.
#
#   ./run.sh RUN [flags]      (./run.sh --help lists the flags)
set -eu
# Nothing below can fail on a sound machine, and exit code 75 has the job try another.
trap 'exit 75' ERR

# Some pools pass no PATH at all.
export PATH=${PATH:+$PATH:}/usr/local/bin:/usr/bin:/bin

# Files that are newer than this are the job's own work, which has to come home.
export HTCTUNE_BEGAN=${EPOCHREALTIME:-}

code=${HTCTUNE_CODE:-$(dirname "$0")}
script=${HTCTUNE_SCRIPT:-$code/train.py}
cache=${_CONDOR_SCRATCH_DIR:-$PWD}/.cache
# What inputs= names arrives in the current folder, and may be a module.
export PYTHONPATH=$code${PYTHONPATH:+:$PYTHONPATH}:$PWD

# HTCondor holds a job whose output folder is missing, however early it ends. Python explains a bad name.
if [[ ${1:-} =~ ^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$ ]]; then
  mkdir -p "results/$1" 2>/dev/null || true
fi
if [[ -n ${_CONDOR_SCRATCH_DIR:-} ]]; then
  mkdir -p results/.replaced 2>/dev/null || true
fi

# A container runs under a uid that it does not know, and torch crashes if it finds no user name.
export USER=${USER:-htctune}

can_write() { mkdir -p "$1" 2>/dev/null && [[ -w $1 ]]; }

# A slot's HOME may be missing, read-only, or on a shared file system where the caches' locks hang.
if [[ -n ${_CONDOR_SCRATCH_DIR:-} || ! -d ${HOME:-} || ! -w ${HOME:-} ]]; then
  export HOME=$cache/home
  mkdir -p "$HOME"
fi
for name in XDG_CACHE_HOME HF_HOME HF_HUB_CACHE HF_DATASETS_CACHE TORCH_HOME TMPDIR; do
  if [[ -n ${!name:-} ]] && ! can_write "${!name}"; then
    export "$name=$cache/$name"
    mkdir -p "${!name}"
  fi
done

# torch would compile some GPU operators with Triton, which the oldest GPUs of the pools cannot run.
export TORCH_DISABLE_NATIVE_JIT=${TORCH_DISABLE_NATIVE_JIT:-1}

# A job runs only what it brought along. On a GPU, transformers would fetch kernels from the Hub and run them.
export USE_HUB_KERNELS=NO
# Download by plain HTTP, where a busy Hub can say how long to wait, and send no statistics.
export HF_HUB_DISABLE_XET=1 HF_HUB_DISABLE_TELEMETRY=1 HF_UPDATE_DOWNLOAD_COUNTS=0

# A crash in compiled code, such as a segmentation fault, leaves a traceback too.
export PYTHONFAULTHANDLER=1

# Some images have only python3.
python=${HTCTUNE_PYTHON:-$(command -v python || echo python3)}
if ! command -v "$python" >/dev/null; then
  echo "Error: This machine has no program $python. If no machine has, check python= or the image." >&2
  exit 75
fi
# `htctune submit` sends the packages of requirements-extra.txt along, so the slot needs no internet for them.
if [[ -d $code/.wheels ]]; then
  packages=$cache/packages-${1:-}
  "$python" -m htctune.job.wheels "$code/.wheels" "$packages" || exit $(($? == 2 ? 2 : 75))
  export PYTHONPATH=$PYTHONPATH:$packages
fi
# HTCondor signals only this process, so Python must take its place.
exec "$python" "$script" "$@"
