#!/usr/bin/env bash
# Installs jaxmind and its test tools into .venv, and runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
[ -d .venv ] || python3 -m venv .venv
# Compiling only the modules that get imported saves over a minute.
unset PYTHONDONTWRITEBYTECODE
.venv/bin/pip install -q --no-compile -e '.[test]'
exec .venv/bin/pytest -q -n 2 --dist loadfile --no-loadscope-reorder "$@"
