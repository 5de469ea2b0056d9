#!/usr/bin/env bash
# Prints the folder that holds HTCondor's bin/ and sbin/, or fails if HTCondor cannot be had here.
#
# An installed HTCondor is used as it is. Otherwise this unpacks the package of Debian 14, which has the series that
# the pools run, into a cache folder. That needs no root, and installs nothing.
# On a relative of Debian, such as Ubuntu, set DEBIAN_MIRROR to the URL of one of Debian's mirrors.
set -euo pipefail

if master=$(PATH=$PATH:/usr/sbin command -v condor_master); then
  dirname "$(dirname "$master")"
  exit
fi
if ! command -v apt-get >/dev/null || [[ $(uname -m) != x86_64 ]]; then
  echo "HTCondor's daemons are not installed, and can be fetched only on x86-64 Debian or Ubuntu." >&2
  exit 1
fi

suite=forky
cache=${XDG_CACHE_HOME:-$HOME/.cache}/htctune
# Root's pool runs as `nobody`, who cannot enter root's home.
[[ $EUID != 0 ]] || cache=/var/cache/htctune
release=$cache/htcondor-$suite
work=$cache/work

# apt-get with package lists of its own, so that the system's stay as they are.
private_apt() {
  mkdir -p "$work"/{lists,cache/archives}/partial
  apt-get -qq -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache" -o "APT::Sandbox::User=$(id -un)" "$@"
}

fetch_tools() {
  private_apt update 2>/dev/null || true # one broken source must not stop us
  (cd "$work" && private_apt download patchelf debian-archive-keyring)
  for package in "$work"/*.deb; do dpkg -x "$package" "$work"; done
}

fetch_htcondor() {
  local mirror keyring=$work/usr/share/keyrings/debian-archive-keyring.gpg
  # shellcheck disable=SC2016  # apt fills this in
  mirror=${DEBIAN_MIRROR:-$(private_apt indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)}
  [[ -n $mirror ]] || { echo "This system knows no mirror of Debian. Set DEBIAN_MIRROR to the URL of one." && exit 1; }
  echo "deb [signed-by=$keyring] $mirror $suite main" >"$work/sources.list"
  # With an empty list of installed packages, apt fetches every library that HTCondor needs.
  local sources=(-o "Dir::Etc::sourcelist=$work/sources.list" -o Dir::Etc::sourceparts=- -o Dir::State::status=/dev/null)
  private_apt "${sources[@]}" update
  private_apt "${sources[@]}" install -y --download-only --no-install-recommends condor
  for package in "$work"/cache/archives/*.deb; do dpkg -x "$package" "$release"; done
}

# With the unpacked loader and libraries, the programs run on an older system too.
use_own_libraries() {
  local libraries=$release/usr/lib/x86_64-linux-gnu patchelf=$work/usr/bin/patchelf program
  for program in "$release"/usr/{bin,sbin}/condor_* "$release"/usr/libexec/condor/*; do
    if [[ -f $program && ! -L $program ]] && "$patchelf" --print-interpreter "$program" &>/dev/null; then
      "$patchelf" --set-interpreter "$libraries/ld-linux-x86-64.so.2" \
        --force-rpath --set-rpath "$release/usr/lib:$libraries" "$program"
    fi
  done
}

umask 022
mkdir -p "$cache"
exec 9>"$cache/lock"
flock 9
if [[ ! -e $release/complete ]]; then
  echo "Fetching HTCondor into $release ..."
  rm -rf "$release" "$work"
  fetch_tools
  fetch_htcondor
  use_own_libraries
  rm -rf "$work"
  touch "$release/complete"
fi >&2
echo "$release/usr"
