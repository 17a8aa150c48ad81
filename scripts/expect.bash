# shellcheck shell=bash
# The one check that the scripts which test launchers are made of.

# expect NAME STATUS PATTERN COMMAND...
# Runs COMMAND, and exits unless its status and a line of its output match the two expressions.
expect() {
  local name=$1 wanted=$2 pattern=$3 output status=0
  shift 3
  output=$(timeout --kill-after 5 120 "$@" 2>&1 </dev/null) || status=$?
  if [[ $status =~ ^($wanted)$ && $status != 124 ]] && grep -qE -- "$pattern" <<<"$output"; then
    echo "ok      $name"
  else
    printf 'FAILED  %s\n  %s\n  status %s, wanted %s and /%s/\n%s\n' \
      "$name" "$*" "$status" "$wanted" "$pattern" "$output"
    exit 1
  fi
}
