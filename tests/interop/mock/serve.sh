# shellcheck shell=bash
# aimock, an independent mock of the providers' APIs. Source it after lib.sh.

# start_mock FIXTURES: serves them on a free port, and sets MOCK_URL to the base of the three APIs.
start_mock() {
  npm_env aimock @copilotkit/aimock@1.44.0
  start_server "$CACHE/aimock/node_modules/.bin/llmock" --host 127.0.0.1 --port 0 --chunk-size 5 --fixtures "$1"
  # shellcheck disable=SC2034
  MOCK_URL=$SERVER_URL/v1
}
