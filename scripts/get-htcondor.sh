#!/usr/bin/env bash
# Prints the folder that holds HTCondor's bin/ and sbin/, or fails if HTCondor cannot be had here.
#
# An installed HTCondor is used as it is. Otherwise, on Debian and its relatives, this unpacks Debian 13's
# package into a cache folder. That needs no root, and installs nothing.
set -euo pipefail

if master=$(PATH=$PATH:/usr/sbin command -v condor_master); then
  dirname "$(dirname "$master")"
  exit
fi
if ! command -v apt-get >/dev/null || [[ $(uname -m) != x86_64 ]]; then
  echo "HTCondor's daemons are not installed, and can be fetched only on x86-64 Debian or Ubuntu." >&2
  exit 1
fi

cache=${XDG_CACHE_HOME:-$HOME/.cache}/htctune
# Root's pool runs as `nobody`, who cannot enter root's home.
[[ $EUID != 0 ]] || cache=/var/cache/htctune
release=$cache/htcondor

# The unpacking tools come from this system's own packages, through a private package list.
fetch_tools() {
  local options=(-qq -o "Dir::State::Lists=$1/lists" -o "Dir::Cache=$1/cache" -o "APT::Sandbox::User=$(id -un)")
  mkdir -p "$1"/{lists/partial,cache}
  apt-get "${options[@]}" update 2>/dev/null || true # one broken source must not stop us
  (cd "$1" && apt-get "${options[@]}" download mmdebstrap patchelf debian-archive-keyring)
  for package in "$1"/*.deb; do dpkg -x "$package" "$1"; done
}

unpack() {
  local tools=$cache/tools libraries=$release/usr/lib/x86_64-linux-gnu program
  echo "Fetching HTCondor into $release ..."
  rm -rf "$release" "$tools"
  fetch_tools "$tools"
  "$tools/usr/bin/mmdebstrap" --quiet --mode=chrootless --variant=extract --include=condor \
    --keyring="$tools/usr/share/keyrings/debian-archive-keyring.gpg" trixie "$release"
  # With the unpacked loader and libraries, the programs run on an older system too.
  for program in "$release"/usr/{bin,sbin}/condor_* "$release"/usr/libexec/condor/*; do
    if [[ -f $program && ! -L $program ]] && "$tools/usr/bin/patchelf" --print-interpreter "$program" &>/dev/null; then
      "$tools/usr/bin/patchelf" --set-interpreter "$libraries/ld-linux-x86-64.so.2" \
        --force-rpath --set-rpath "$release/usr/lib:$libraries" "$program"
    fi
  done
  rm -rf "$tools"
  touch "$release/complete"
}

umask 022
mkdir -p "$cache"
exec 9>"$cache/lock"
flock 9
[[ -e $release/complete ]] || unpack >&2
echo "$release/usr"
