#!/usr/bin/env bash
# Runs a study across this machine's GPUs or, given --sweep flags, one shard of a sweep on each.
#
#   launch/gpus.sh [OPTION...] -- --config=... [--sweep=...]
#
#   --gpus=0,1,2,3  the GPUs to use (default: all that are visible; a sweep needs the list)
#   --python=PATH   a Python that has prh_jax[cuda] (default: python3)
#   --dry_run       print the commands, and run nothing
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

gpus=${CUDA_VISIBLE_DEVICES:-} python=python3
while (($#)) && [[ $1 != -- ]]; do
  case $1 in
    --gpus=*) gpus=${1#*=} ;;
    --python=*) python=${1#*=} ;;
    --dry_run | --dry-run) dry_run=true ;;
    -h | --help) usage ;;
    *) die "Unknown option $1; write --option=value, and put the study's flags after --." ;;
  esac
  shift
done
(($# > 1)) || die "There is nothing to run; put the study's flags after --."
shift

is_sweep=false
for flag in "$@"; do
  if [[ $flag == --sweep || $flag == --sweep=* ]]; then is_sweep=true; fi
done

# Naming the platform turns a broken CUDA install into an error, instead of a slow run on the CPU.
on_gpu=(exec env "JAX_PLATFORMS=cuda,cpu")
if ! $is_sweep; then
  run "${on_gpu[@]}" ${gpus:+"CUDA_VISIBLE_DEVICES=$gpus"} "$python" -m prh_jax.main "$@"
  exit
fi

[[ $gpus ]] || die "A sweep runs one shard on each GPU; list them, as in --gpus=0,1,2,3."
IFS=, read -ra each <<<"$gpus"
shards=()
trap 'kill "${shards[@]}" 2>/dev/null || true; wait; exit 143' INT TERM
for i in "${!each[@]}"; do
  shard=("${on_gpu[@]}" "CUDA_VISIBLE_DEVICES=${each[i]}" "$python" -m prh_jax.sweep "$@")
  shard+=("--shard=$i/${#each[@]}")
  if $dry_run; then
    quote "${shard[@]}"
  else
    "${shard[@]}" &
    shards+=($!)
  fi
done
status=0
for id in ${shards[@]+"${shards[@]}"}; do wait "$id" || status=$?; done
exit "$status"
