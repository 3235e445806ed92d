# shellcheck shell=bash
# What the launchers share.

dry_run=false

die() {
  printf 'error: %s\n' "$1" >&2
  exit 2
}

# Prints the comment at the top of the calling script.
usage() {
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"
  exit 0
}

# Prints its arguments as one line that any POSIX shell reads back unchanged.
quote() {
  local word line="" apostrophe="'\\''"
  for word in "$@"; do
    if [[ ! $word =~ ^[A-Za-z0-9_./:=,@%+-]+$ ]]; then
      word="'${word//\'/$apostrophe}'"
    fi
    line+=" $word"
  done
  printf '%s\n' "${line# }"
}

run() {
  if $dry_run; then quote "$@"; else "$@"; fi
}
