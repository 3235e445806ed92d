#!/usr/bin/env bash
# Submits a sweep as a Slurm array, one shard a task.
#
#   launch/slurm.sh --shards=N [OPTION...] -- --config=... --sweep=... --workdir=SHARED_FOLDER
#
#   --python=PATH  a Python that has prh_jax, here and on the nodes (default: python3)
#   --dry_run      print the commands, and run nothing
#   Any other option goes to sbatch, such as --gres=gpu:1 --time=4:00:00.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

shards="" python=python3
# The signal gives a task two minutes to save before its time runs out.
options=(--job-name=prh_jax --requeue --signal=B:TERM@120)
while (($#)) && [[ $1 != -- ]]; do
  case $1 in
    --shards=*) shards=${1#*=} ;;
    --python=*) python=${1#*=} ;;
    --dry_run | --dry-run) dry_run=true ;;
    -h | --help) usage ;;
    *) options+=("$1") ;;
  esac
  shift
done
[[ $shards =~ ^[1-9][0-9]*$ ]] || die "The array has no size; pass --shards=N, with N at least 1."
(($# > 1)) || die "There is nothing to run; put the sweep's flags after --."
shift

sweep=("$python" -m prh_jax.sweep "$@")
# A mistake in the flags should show now, not after a wait in the queue.
run "${sweep[@]}" --dry_run
run sbatch "--array=0-$((shards - 1))" "${options[@]}" \
  "--wrap=exec $(quote "${sweep[@]}") --shard=\$SLURM_ARRAY_TASK_ID/$shards"
