#!/usr/bin/env bash
# Runs the tests. Arguments go to pytest: `bash scripts/test.sh -m reference`.
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
EXTRAS="[dev]"
source "$ROOT/scripts/venv.sh"
cd "$ROOT"
exec "$PYTHON" -m pytest -q -rs -n "${QUINTET_TEST_WORKERS:-2}" --dist loadfile --no-loadscope-reorder "$@"
