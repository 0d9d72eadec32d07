# shellcheck shell=bash
# This file times the stages of .ci/run. Stages may run in the background.

STAGE_TABLE=$ROOT/build/stages.txt
STAGE_ROW='%-18s %8s %8s  %s\n'

# Starts an empty table of stages.
begin_stages() {
  mkdir -p "${STAGE_TABLE%/*}"
  # shellcheck disable=SC2059  # The format is a constant.
  printf "$STAGE_ROW" Stage Seconds 'CPU s' Result >"$STAGE_TABLE"
}

# stage NAME PROGRAM [ARGUMENT]...
# Runs the program, prints its times, adds them to the table and returns its exit status.
stage() {
  local name=$1 TIMEFORMAT='%0R %0U %0S' status=0 result=passed times wall user system
  shift
  # The program keeps both streams, so that `times` gets only the report of `time`.
  { times=$({ time "$@" >&3 2>&4 3>&- 4>&-; } 2>&1) || status=$?; } 3>&1 4>&2
  read -r wall user system <<<"${times##*$'\n'}"
  ((status == 0)) || result="FAILED with status $status"
  say "$name: $result after $wall s ($((user + system)) s of CPU time)"
  # shellcheck disable=SC2059  # The format is a constant.
  printf "$STAGE_ROW" "$name" "$wall" $((user + system)) "$result" >>"$STAGE_TABLE"
  return "$status"
}

# Prints the stages that have ended, and the time since the script started.
print_stages() {
  printf '\n%s\n%-18s %8s\n' "$(<"$STAGE_TABLE")" Total "$SECONDS"
}
