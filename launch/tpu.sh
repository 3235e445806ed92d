#!/usr/bin/env bash
# Runs a study on every worker of a TPU VM or pod that already exists.
#
#   launch/tpu.sh --name=TPU --zone=ZONE [OPTION...] -- --config=... --workdir=gs://...
#
#   --install=SOURCE  install first, from a checkout, a wheel or a git+https:// URL
#   --python=PATH     the workers' Python, 3.11 or newer, for --install (default: python3)
#   --project=NAME    the Google Cloud project (default: gcloud's)
#   --dry_run         print the commands, and run nothing
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

name="" zone="" project="" source="" python=python3
while (($#)) && [[ $1 != -- ]]; do
  case $1 in
    --name=*) name=${1#*=} ;;
    --zone=*) zone=${1#*=} ;;
    --project=*) project=${1#*=} ;;
    --install=*) source=${1#*=} ;;
    --python=*) python=${1#*=} ;;
    --dry_run | --dry-run) dry_run=true ;;
    -h | --help) usage ;;
    *) die "Unknown option $1; write --option=value, and put the study's flags after --." ;;
  esac
  shift
done
[[ $name && $zone ]] || die "The TPU is not named; pass --name=TPU and --zone=ZONE."
(($# > 1)) || die "There is nothing to run; put the study's flags after --."
shift

venv=prh_jax_venv
workers=("--zone=$zone" --worker=all ${project:+"--project=$project"})

on_workers() {
  run gcloud compute tpus tpu-vm ssh "$name" "${workers[@]}" "--command=$1"
}

if [[ -d $source ]]; then
  stage=$(mktemp -d)
  trap 'rm -r "$stage"' EXIT
  run python3 -m pip wheel --no-deps "--wheel-dir=$stage" "$(cd "$source" && pwd)"
  wheels=("$stage"/*.whl)
  source=${wheels[0]}
elif [[ $source && $source != git+* && ! ($source == *.whl && -f $source) ]]; then
  die "--install=$source cannot be installed; give a checkout, a wheel or a git+https:// URL."
fi

if [[ $source ]]; then
  package="prh_jax[tpu] @ $source"
  if [[ $source != git+* ]]; then
    run gcloud compute tpus tpu-vm scp "$source" "$name:" "${workers[@]}"
    package="./$(basename "$source")[tpu]"
  fi
  # pip keeps an installed copy of the same version, however much its code has changed.
  on_workers "$(quote "$python" -m venv $venv) && $venv/bin/pip uninstall --yes prh_jax && $(
    quote $venv/bin/pip install "$package" gcsfs
  )"
fi

on_workers "$(quote env JAX_PLATFORMS=tpu,cpu $venv/bin/python -m prh_jax.main --auto_cluster "$@")"
