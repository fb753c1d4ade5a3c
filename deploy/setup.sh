#!/usr/bin/env bash
# Installs draftloop into .venv, then runs the demo. With --no-demo, only installs.
set -euo pipefail
cd "$(dirname "$0")/.."
[[ $# = 0 || $* = --no-demo ]] || { echo "usage: deploy/setup.sh [--no-demo]" >&2; exit 2; }
python=${PYTHON:-python3}
torch=torch==2.13.0

"$python" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' ||
    { echo "draftloop needs Python 3.11 to 3.13; name one with PYTHON=..." >&2; exit 1; }

# system_install APT_NAME DNF_NAME PACMAN_NAME
system_install() {
    local root=()
    [ "$(id -u)" = 0 ] || root=(sudo)
    if command -v apt-get >/dev/null; then
        "${root[@]}" apt-get update -qq
        "${root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$1"
    elif command -v dnf >/dev/null; then
        "${root[@]}" dnf install -y "$2"
    elif command -v pacman >/dev/null; then
        "${root[@]}" pacman -S --noconfirm "$3"
    else
        return 1
    fi
}

command -v redis-server >/dev/null || command -v valkey-server >/dev/null ||
    system_install redis-server valkey valkey ||
    echo "Redis could not be installed, so traces will go to the embedded store." >&2
command -v cc >/dev/null || system_install build-essential gcc gcc ||
    echo "There is no C compiler, so the much slower torch back end will serve." >&2
"$python" -c 'import os, sysconfig as s; os.stat(s.get_path("include") + "/Python.h")' 2>/dev/null ||
    system_install python3-dev python3-devel python || true
"$python" -c 'import ensurepip' 2>/dev/null || system_install python3-venv python3-pip python-pip

"$python" -m venv .venv
pip=(.venv/bin/python -m pip install --quiet --no-compile)
if ! command -v nvidia-smi >/dev/null || ! nvidia-smi -L >/dev/null 2>&1; then
    echo "Installing torch for the CPU (PyPI's default build brings gigabytes of CUDA)"
    # First from wheels that pip has been pointed to on disk, as on a machine without internet.
    "${pip[@]}" --no-index --no-deps "$torch" 2>/dev/null ||
        "${pip[@]}" --index-url https://download.pytorch.org/whl/cpu "$torch" ||
        "${pip[@]}" "$torch"
fi
echo "Installing draftloop and building its kernels"
"${pip[@]}" --editable '.[dev]'
# Python compiles the few files that it imports, in far less time than pip takes for all of them.
if [ -n "${PYTHONDONTWRITEBYTECODE:-}" ]; then
    .venv/bin/python -m compileall -qq -j 0 .venv/lib >/dev/null 2>&1 || true # some are templates
fi

[ $# = 1 ] || exec .venv/bin/draftloop demo
