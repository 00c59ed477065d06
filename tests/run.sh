#!/usr/bin/env bash
# Check style, imports and types, and run the tests. Arguments, such as -m benchmark, go to pytest.
set -euo pipefail
source "$(dirname "$0")/../examples/environment.sh" dev
if [[ -n ${WSITOOL_TEST_DATA:-} ]]; then
    WSITOOL_TEST_DATA=$(cd "$WSITOOL_TEST_DATA" && pwd)
fi
cd "$project"

# These use one core, so they run beside the tests.
(ruff check . && ruff format --check . && lint-imports --no-cache && mypy) &
checks=$!
tests=0
OMP_NUM_THREADS=1 pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal "$@" || tests=$?
wait "$checks" || { echo "ruff, import-linter or mypy failed; see above" >&2; exit 1; }
exit "$tests"
