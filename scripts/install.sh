#!/usr/bin/env bash
# Installs this checkout into .venv, with the extra that is named. uv takes a fraction of pip's time.
set -euo pipefail
cd "$(dirname "$0")/.."
[ -d .venv ] || python3 -m venv .venv
[ -x .venv/bin/uv ] || .venv/bin/pip install -q uv

# uv does not read pip's settings, which may name a mirror or a folder of wheels.
sources=()
while IFS='=' read -r name value; do
    case ${name##*.} in
        index-url) export UV_DEFAULT_INDEX=${value//\'/} ;;
        find-links) for link in ${value//\'/}; do sources+=(--find-links "$link"); done ;;
    esac
done < <(.venv/bin/pip config list | LC_ALL=C sort -r)  # The environment's come last, and win.
UV_SYSTEM_CERTS=1 .venv/bin/uv pip install -q --python .venv ${sources[@]+"${sources[@]}"} -e ".[$1]"
