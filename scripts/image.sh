#!/usr/bin/env bash
# Build the job's image, publish it, or make it as a .sif file. Settings: docs/image.md.
#   scripts/image.sh build|push|sif
set -euo pipefail
cd "$(dirname "$0")/.."
# In a user's project, the kit's own files lie aside, and image.sub and requirements-extra.txt are the project's.
kit=.
if [[ $PWD == */htctune/kit ]]; then
  kit=htctune/kit
  cd ../..
fi
scripts=$kit/scripts
scripts=${scripts#./}
inputs=("$kit/Dockerfile" "$kit/requirements.txt" requirements-extra.txt)

die() { echo "$*" >&2; exit 2; }

# Each pool has rules for its access points. Prints chtc or ospool on one of those.
access_point() {
  [[ -z ${_CONDOR_SCRATCH_DIR:-} ]] || return 0 # inside a job
  case $host in
    *.chtc.wisc.edu) echo chtc ;;
    *.osg-htc.org) echo ospool ;;
    *) ! command -v condor_submit >/dev/null || echo "${HTCTUNE_POOL:-}" ;;
  esac
}

host=$(hostname -f 2>/dev/null || uname -n)
pool=$(access_point)
if [[ $pool == ospool ]]; then
  # OSPool's guide asks for these, to keep builds out of the /tmp that everyone shares.
  mkdir -p "$HOME/tmp"
  export TMPDIR=$HOME/tmp APPTAINER_TMPDIR=$HOME/tmp APPTAINER_CACHEDIR=$HOME/tmp
fi

scratch=$(mktemp -d)
partial=
trap 'rm -rf "$scratch" ${partial:+"$partial"}' EXIT
trap 'echo "Stopped. Run it again to go on." >&2; exit 130' INT TERM

# Docker's client is often installed where no engine runs.
if [[ -z ${ENGINE:-} ]]; then
  if docker info >/dev/null 2>&1; then ENGINE=docker; else ENGINE=podman; fi
fi
BUILD_FLAGS=${BUILD_FLAGS:-}
PUSH_FLAGS=${PUSH_FLAGS:-}

# The Dockerfile holds the defaults. TORCH_INDEX counts even when it is empty.
build_args=(--platform linux/amd64)
[[ -z ${BASE:-} ]] || build_args+=(--build-arg "BASE=$BASE")
[[ -z ${TORCH_VERSION:-} ]] || build_args+=(--build-arg "TORCH_VERSION=$TORCH_VERSION")
[[ -z ${TORCH_INDEX+set} ]] || build_args+=(--build-arg "TORCH_INDEX=$TORCH_INDEX")
[[ ${TORCH_INDEX:-} != *@* ]] || die "TORCH_INDEX holds a login, which the image's history would publish. Use an open index."

# OWNER/REPO of the origin on GitHub, or nothing.
github_repo() {
  { git remote get-url origin 2>/dev/null || true; } |
    sed -En 's#/$##; s#\.git$##; s#^(.*[@/])?github\.com[:/]([^/]+/[^/]+)$#\2#p'
}

repository() {
  local repository=${IMAGE:-} github
  if [[ -z $repository ]]; then
    github=$(github_repo)
    [[ -n $github ]] || die "No GitHub remote named origin to name the image after. Add IMAGE=ghcr.io/YOUR_GITHUB_NAME/htctune."
    repository=ghcr.io/${github%/*}/htctune
  fi
  repository=$(tr '[:upper:]' '[:lower:]' <<<"${repository#docker://}")
  [[ $repository =~ ^([a-z0-9-]+([.:][a-z0-9-]+)+|localhost)(/[a-z0-9._-]+)+$ ]] ||
    die "IMAGE must be a registry and a repository with no tag, such as ghcr.io/YOUR_GITHUB_NAME/htctune."
  echo "$repository"
}

# Machines cache images by tag, so the tag is a digest of the inputs and never names anything else.
tag() {
  { echo "${build_args[*]}"; git hash-object "${inputs[@]}"; } |
    git hash-object --stdin | cut -c 1-12
}

recorded_image() { sed -n 's#^built_image = docker://##p' image.sub 2>/dev/null || true; }

need_engine() {
  "$ENGINE" info >/dev/null 2>&1 ||
    die "Found no running Docker or podman. Start one, or let GitHub build the image: see docs/image.md."
}

have_image() { "$ENGINE" image inspect "$image" >/dev/null 2>&1; }

# shellcheck disable=SC2086  # the flags are several words
pull_image() { "$ENGINE" pull --platform linux/amd64 $PUSH_FLAGS "$image"; }

read_torch_build() {
  local container
  container=$("$ENGINE" create --platform linux/amd64 "$image" true)
  "$ENGINE" cp "$container:/etc/torch-build" "$scratch/torch-build" || true
  "$ENGINE" rm "$container" >/dev/null
}

# Tell train.sub the image's name, and the GPUs that the torch inside it can run on.
write_image_sub() {
  local cuda architectures capabilities
  [[ -s $scratch/torch-build ]] || die "$1 has no /etc/torch-build. Restore the Dockerfile's line that writes it."
  read -r cuda architectures <"$scratch/torch-build" # such as: 12.6 sm_50 sm_86 sm_90
  {
    echo "built_image = $1"
    if [[ $cuda != cpu ]]; then
      capabilities=$(tr ' ' '\n' <<<"$architectures" | sed -En 's/^sm_([0-9]+)([0-9])[a-z]?$/\1.\2/p' | sort -n)
      echo "image_min_capability = $(head -n 1 <<<"$capabilities")"
      echo "image_max_capability = $(tail -n 1 <<<"$capabilities")"
      echo "image_min_cuda = ${cuda%%.*}.0" # any driver of the same major version will do
    fi
  } >"$scratch/image.sub"
  cat "$scratch/image.sub" >image.sub
  echo "Wrote image.sub:"
  sed 's/^/  /' image.sub
}

build() {
  [[ $pool != chtc && $pool != ospool ]] ||
    die "An access point may not run Docker builds. Use your own computer, or let GitHub build the image: see docs/image.md."
  image=$(repository)
  image=$image:$(tag)
  need_engine
  if have_image; then
    echo "Nothing to build: $image is up to date."
  elif echo "Looking for $image in its registry." && pull_image; then
    echo "Nothing to build: $image was published from the same inputs."
  else
    echo "Could not pull it, so building it."
    local github
    github=$(github_repo) # the label links the package to its repository on GitHub
    mkdir "$scratch/context" # so that the build sees no data and no secrets
    cp "${inputs[@]}" "$scratch/context"
    printf '*\n!requirements*.txt\n' >"$scratch/context/.dockerignore"
    # shellcheck disable=SC2086
    (cd "$scratch/context" && "$ENGINE" build "${build_args[@]}" $BUILD_FLAGS --tag "$image" \
      ${github:+--label "org.opencontainers.image.source=https://github.com/$github"} .)
  fi
  read_torch_build
  write_image_sub "docker://$image"
  echo "Next: 'make push-container' to publish it, or 'make sif' to use it as a file."
}

explain_failed_push() {
  die "The push failed.
If it was refused, run '${ENGINE##*/} login ${image%%/*}' (GHCR wants a classic token with write:packages).
If it broke off, run 'make push-container' again: layers that arrived are not sent twice.
GHCR ends an upload after 10 minutes. On a slow line, let GitHub build the image: see docs/image.md."
}

push() {
  image=$(recorded_image)
  [[ -n $image ]] || die "No image is recorded in image.sub. Run 'make build-container' first."
  [[ -z ${IMAGE:-} || ${image%:*} == "$(repository)" ]] ||
    die "The last build was $image. Run 'make build-container' with this IMAGE first."
  need_engine
  # A pull, unlike an anonymous look, also finds a private image.
  if pull_image >/dev/null 2>&1; then
    echo "Nothing to push: the registry has $image."
  else
    # shellcheck disable=SC2086
    "$ENGINE" push $PUSH_FLAGS "$image" || explain_failed_push
  fi
  python3 -I htctune/cli/pool/registry.py "docker://$image"
}

# Turns the Dockerfile into Apptainer's definition, so that both build the same image.
definition() {
  local base=${BASE:-$(sed -n 's/^ARG BASE=//p' "$kit/Dockerfile")} name
  printf 'Bootstrap: docker\nFrom: %s\n%%files\n' "$base"
  printf '  %s /etc/\n' "${inputs[@]:1}"
  printf '%%post\nexport TMPDIR=/part.d && mkdir -p /part.d\n' # /tmp is the machine's own
  for name in TORCH_VERSION TORCH_INDEX; do
    [[ -z ${!name+set} ]] || echo "$name='${!name}'"
  done
  # shellcheck disable=SC2016  # the expansion is for the build's shell
  sed -E -e ':joined' -e '/\\$/{N;b joined' -e '}' -e '/^(FROM|COPY|ARG BASE)/d' \
    -e 's/^ARG (TORCH_[A-Z]+=.*)/: "${\1}"/; s/^ARG /export /; s/^RUN (.*)/\1 || exit 1/' "$kit/Dockerfile"
  echo "rm -rf /part.d"
}

find_apptainer() {
  apptainer=$(command -v "${APPTAINER:-apptainer}") ||
    die "Found no apptainer. Set APPTAINER, or run this on a Linux machine that has it."
  PATH=$PATH:${apptainer%/*} # conda's apptainer keeps mksquashfs beside it
}

make_sif() {
  local source=docker://$image flags=
  find_apptainer
  if [[ -z $image ]]; then
    source=$scratch/image.def flags=$BUILD_FLAGS
    definition >"$source"
  elif have_image; then
    "$ENGINE" save --output "$scratch/image.tar" "$image"
    source=docker-archive:$scratch/image.tar
  fi
  partial=partial-$file
  # shellcheck disable=SC2086  # the flags are several words
  APPTAINER_TMPDIR=${APPTAINER_TMPDIR:-$scratch} "$apptainer" build --force --disable-cache $flags "$partial" "$source"
  chmod a+r "$partial"
  mv "$partial" "$file"
}

ask_for_build_job() {
  die "CHTC allows no builds on its access points. Make $file in a build job:
  condor_submit -i ${scripts}/build-sif.sub
After some minutes, that opens a shell on a build machine. Type there:
  bash ${scripts}/image.sh sif
  exit"
}

# OSDF would go on serving half a file from its caches, so the real name comes last.
move_to_large_files() {
  partial=$large_files/partial-$file
  cp "$file" "$partial"
  chmod a+r "$partial"
  mv "$partial" "$large_files/$file"
  rm "$file"
}

say_where_it_belongs() {
  echo "The file is $PWD/$file."
  echo "Files over 1 GB may not travel from a home folder. Copy it to one of these, and submit on that pool:"
  echo "  CHTC:   /staging/N/NETID (ask CHTC for it if you have none)"
  echo "    condor_submit train.sub image=osdf:///chtc/staging/N/NETID/$file"
  echo "  OSPool: /ospool/apXX/data/USER"
  echo "    condor_submit train.sub pool=ospool image=osdf:///ospool/apXX/data/USER/$file"
  [[ -n $pool || -n ${_CONDOR_SCRATCH_DIR:-} ]] || echo "A pool of your own can use it where it is: image=$PWD/$file"
}

sif() {
  local file large_files macros location
  image=$(recorded_image) # if Docker has built one, that is converted
  location=${image:-$(tag)}
  file=htctune-${location##*:}.sif # OSDF caches by name, so new content needs a new name

  # The user's folder for large files, which OSDF delivers to jobs.
  if [[ $pool == ospool ]]; then
    large_files=/ospool/${host%%.*}/data/$(id -un)
    macros="pool=ospool image=osdf://$large_files/$file"
  elif [[ $pool == chtc || -n ${_CONDOR_SCRATCH_DIR:-} ]]; then
    large_files=${STAGING:-}
    macros="image=osdf:///chtc$large_files/$file"
  else
    large_files=
  fi

  if [[ -f $file || (-d $large_files && -f $large_files/$file) ]]; then
    echo "Nothing to convert or build: $file is up to date."
  elif [[ $pool == chtc ]]; then
    ask_for_build_job
  else
    make_sif
  fi

  if [[ -d $large_files ]]; then
    [[ -f $large_files/$file ]] || move_to_large_files
    echo "The file is $large_files/$file. Submit with it, on the access point:"
    echo "  condor_submit train.sub $macros"
    location=${macros#*image=} file=$large_files/$file
  else
    say_where_it_belongs
    location=$PWD/$file
    [[ -z ${_CONDOR_SCRATCH_DIR:-} ]] || return 0 # the file is yet to come home
  fi
  if [[ -z $image ]]; then
    find_apptainer # not every machine lets its users mount the file, and unpacking it takes longer
    "$apptainer" exec --contain "$file" cat /etc/torch-build >"$scratch/torch-build" 2>/dev/null ||
      "$apptainer" exec --contain --unsquash "$file" cat /etc/torch-build >"$scratch/torch-build"
    write_image_sub "$location"
  fi
}

# For build-sif.sub.
files() {
  local files=("$scripts/image.sh" "${inputs[@]#./}")
  [[ -z $(recorded_image) ]] || files+=(image.sub)
  (IFS=, && echo "transfer_input_files = ${files[*]}")
}

case ${1:-} in
  build | push | sif | files) "$1" ;;
  *) die "Usage: scripts/image.sh build|push|sif" ;;
esac
