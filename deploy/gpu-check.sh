#!/usr/bin/env bash
# Runs the CUDA back end's tests, then the engine's benchmark, which takes any arguments.
# Needs a Python with torch, triton, transformers and llguidance. draftloop need not be installed.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

"$python" -m unittest --verbose tests.gpu.test_cuda
"$python" -m pipeline.bench.engine.step "$@"
