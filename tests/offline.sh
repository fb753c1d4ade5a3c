#!/usr/bin/env bash
# Runs a command in a new network namespace, whose only interface is loopback:
#
#     tests/offline.sh .venv/bin/pytest
#
# The tests start Ray, which can reach for cloud metadata addresses and listen on every interface.
# In here, nothing leaves the machine. Nothing can be downloaded either, so fetch the models first:
#
#     .venv/bin/python -m tests.support.models
#
# Needs `unshare` (util-linux) and `ip` (iproute2).
set -euo pipefail

if (($# == 0)); then
    echo "usage: tests/offline.sh COMMAND [ARGUMENT ...]" >&2
    exit 2
fi

namespaces=(--net)
if ((EUID != 0)); then
    # Only root may make a network, and anyone may be root in a user namespace of their own.
    namespaces+=(--user --map-root-user)
fi

# The hub's client would retry each download, and a proxy is out of reach.
export HF_HUB_OFFLINE=1
unset {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY

# The namespace starts with loopback down. Some systems keep `ip` off an ordinary user's path.
exec unshare "${namespaces[@]}" -- \
    sh -ec 'PATH=$PATH:/usr/sbin:/sbin ip link set lo up; exec "$@"' offline "$@"
