#!/usr/bin/env bash
# Installs jaxmind and its test tools into .venv, and runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
unset PYTHONDONTWRITEBYTECODE  # Or each process would compile the modules that it imports anew.
scripts/install.sh test
exec .venv/bin/pytest -q -n 2 --dist loadfile --no-loadscope-reorder "$@"
