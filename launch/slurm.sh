#!/usr/bin/env bash
# Submits one training command to Slurm, with a process for each GPU. See docs/pods.md.
set -euo pipefail

usage() {
  cat <<'TEXT'
usage: launch/slurm.sh [--dry-run] [--nodes=N] [--gpus-per-node=G] [SBATCH_FLAGS] -- TRAIN_FLAGS

  --dry-run     print the command, and submit nothing
  SBATCH_FLAGS  any others go to sbatch, such as --partition=NAME and --time=4:00:00

TRAIN_FLAGS are those of `protodiff train`. The job uses $PYTHON, or else this checkout's .venv.
TEXT
}

source "$(dirname "$0")/common.sh"

nodes=1 gpus=1 others=()
while (($#)) && [[ $1 != -- ]]; do
  case $1 in
    --dry-run) dry_run=1 ;;
    --nodes=*) nodes=${1#*=} ;;
    --gpus-per-node=*) gpus=${1#*=} ;;
    --nodes | -N) nodes=${2-} && shift ;;
    -N*) nodes=${1#-N} ;;
    --gpus-per-node) gpus=${2-} && shift ;;
    -h | --help) usage; exit ;;
    --config*) refuse "The train command's flags go after --." ;;
    *) others+=("$1") ;;
  esac
  shift || true
done
(($# > 1)) || refuse "Give the train command's flags after --."
shift
[[ $nodes,$gpus =~ ^[1-9][0-9]*,[1-9][0-9]*$ ]] || refuse "Make --nodes and --gpus-per-node 1 or more."
require sbatch

python=${PYTHON:-$checkout/.venv/bin/python}
# JAX gives each task the GPU of its local rank, so every task must see all of its node's GPUs.
# SIGTERM, five minutes before the time limit, makes the run save; a requeued job resumes it.
run sbatch --job-name=protodiff "--nodes=$nodes" "--ntasks-per-node=$gpus" "--gpus-per-node=$gpus" \
  --signal=TERM@300 --requeue --open-mode=append ${others[@]+"${others[@]}"} \
  "--wrap=$(quote srun --label --kill-on-bad-exit=0 "$python" "$checkout/launch/main.py" train --distributed "$@")"
