# shellcheck shell=bash
# Sourced first by each check. When the check ends, its servers are stopped and $SCRATCH is removed.
set -euo pipefail

INTEROP=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
ROOT=$(cd "$INTEROP/../.." && pwd)
TARGET=${CARGO_TARGET_DIR:-$ROOT/target}
CACHE=${INTEROP_CACHE:-$TARGET/interop}
SCRATCH=$(mktemp -d)
SERVER_PIDS=()
cd "$ROOT"
mkdir -p "$CACHE"

stop_servers() {
  for pid in "${SERVER_PIDS[@]}"; do
    kill -KILL "$pid" 2>/dev/null || true
    wait "$pid" 2>/dev/null || true
  done
  SERVER_PIDS=()
}
trap 'stop_servers; rm -rf "$SCRATCH"' EXIT
trap 'exit 130' INT TERM

fail() {
  echo "error: $*" >&2
  exit 1
}

need() {
  command -v "$1" >/dev/null || fail "this check needs $1 on the PATH"
}

build() {
  "${CARGO:-cargo}" build --quiet "$@"
}

# cached NAME RECIPE COMMAND...: runs COMMAND to fill $CACHE/NAME, unless it has succeeded before with this RECIPE.
cached() {
  local folder=$CACHE/$1 recipe=$2
  shift 2
  [[ $(cat "$folder.done" 2>/dev/null) != "$recipe" ]] || return 0
  echo "installing into $folder" >&2
  rm -rf "$folder" "$folder.done"
  "$@"
  echo "$recipe" >"$folder.done"
}

# python_env NAME REQUIREMENT...: a virtual environment in $CACHE/NAME.
python_env() {
  cached "$1" "$*" install_python_env "$CACHE/$1" "${@:2}"
}

install_python_env() {
  need python3
  python3 -m venv "$1"
  "$1/bin/pip" install --quiet --disable-pip-version-check "${@:2}"
}

# npm_env NAME PACKAGE...: installs into $CACHE/NAME/node_modules.
npm_env() {
  need npm
  cached "$1" "$*" npm install --prefix "$CACHE/$1" --loglevel=error --no-audit --no-fund --ignore-scripts "${@:2}"
}

# Installs this folder's package.json, for the checks that are written in TypeScript, and puts its tools on the PATH.
npm_packages() {
  need npm
  local stamp=$INTEROP/node_modules/.lock-installed.json
  if ! cmp -s "$INTEROP/package-lock.json" "$stamp"; then
    (cd "$INTEROP" && npm ci --loglevel=error)
    cp "$INTEROP/package-lock.json" "$stamp"
  fi
  PATH=$INTEROP/node_modules/.bin:$PATH
}

# start_server COMMAND...: starts a server that picks its own port and logs "listening on http://127.0.0.1:PORT".
# Sets SERVER_URL.
start_server() {
  local log=$SCRATCH/server-${#SERVER_PIDS[@]}.log deadline=$((SECONDS + 180))
  : >"$log"
  "$@" >>"$log" 2>&1 &
  SERVER_PIDS+=($!)
  until [[ $(<"$log") =~ listening\ on\ (http://127\.0\.0\.1:[0-9]+) ]]; do
    kill -0 $! 2>/dev/null && ((SECONDS < deadline)) || fail "$1 did not start: $(tail -n 20 "$log")"
    sleep 0.1
  done
  # shellcheck disable=SC2034
  SERVER_URL=${BASH_REMATCH[1]}
}

# check_adapters BASE_URL MODEL [OPTION...]: each adapter streams a tool call, and then text, from that server.
check_adapters() {
  local provider
  for provider in openai anthropic openai-responses; do
    python3 "$INTEROP/check_adapter.py" "$TARGET/debug/examples/tool_call" "$provider" "$@"
  done
}
