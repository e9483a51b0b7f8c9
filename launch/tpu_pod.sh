#!/usr/bin/env bash
# Runs one training command on every host of an existing Cloud TPU slice. See docs/pods.md.
set -euo pipefail

usage() {
  cat <<'TEXT'
usage: launch/tpu_pod.sh [--dry-run] [--setup] --tpu=NAME --zone=ZONE [--project=ID] -- TRAIN_FLAGS

  --dry-run  print the commands, and run nothing
  --setup    first copy this checkout to every host, and install it there with uv

TRAIN_FLAGS are those of `protodiff train`. --workdir must be gs://, or on a disk that all hosts share.
TEXT
}

source "$(dirname "$0")/common.sh"

setup='' tpu='' zone='' project=''
while (($#)) && [[ $1 != -- ]]; do
  case $1 in
    --dry-run) dry_run=1 ;;
    --setup) setup=1 ;;
    --tpu=*) tpu=${1#*=} ;;
    --zone=*) zone=${1#*=} ;;
    --project=*) project=${1#*=} ;;
    --tpu | --zone | --project) printf -v "${1#--}" %s "${2-}" && shift ;;
    -h | --help) usage; exit ;;
    *) refuse "Unknown flag $1. The train command's flags go after --." ;;
  esac
  shift || true
done
(($# > 1)) || refuse "Give the train command's flags after --."
shift
[[ $tpu && $zone ]] || refuse "Give --tpu and --zone."
[[ " $* " == *" --workdir"[=\ ]* ]] || refuse "Give a --workdir that all hosts share, such as gs://BUCKET/RUN."
require gcloud

where=("--zone=$zone" ${project:+"--project=$project"} --worker=all)
on_all_hosts() { run gcloud compute tpus tpu-vm ssh "$tpu" "${where[@]}" "--command=$1"; }

if [[ $setup ]]; then
  archive=$(mktemp "${TMPDIR:-/tmp}/protodiff.XXXXXX")
  trap 'rm -f "$archive"' EXIT
  run tar -czf "$archive" -C "$checkout" pyproject.toml README.md configs launch protodiff_jax
  run gcloud compute tpus tpu-vm scp "$archive" "$tpu:protodiff-jax.tar.gz" "${where[@]}"
  # A TPU image's own Python may be older than 3.11.
  on_all_hosts "mkdir -p protodiff-jax && tar -xzf protodiff-jax.tar.gz -C protodiff-jax \
&& cd protodiff-jax && python3 -m pip install --quiet --upgrade --target .tools uv \
&& .tools/bin/uv venv --allow-existing --python 3.12 .venv \
&& .tools/bin/uv pip install --python .venv --editable '.[tpu]'"
fi
on_all_hosts "cd protodiff-jax && $(quote .venv/bin/python launch/main.py train --distributed "$@")"
