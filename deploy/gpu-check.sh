#!/usr/bin/env bash
# Checks the CUDA back end, times the engine, and writes gpu-check.txt. See --help.
# Needs a Python with torch, triton and transformers, and no network. draftloop need not be installed.
set -euo pipefail
cd "$(dirname "$0")/.."
exec "${PYTHON:-python3}" -m tests.gpu.check "$@"
