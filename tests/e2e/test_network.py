"""Records every address that the server's processes name: a failed attempt is otherwise silent."""

import ipaddress
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.servers import Server, wait_for

pytestmark = pytest.mark.skipif(
    not shutil.which("strace") and not os.environ.get("CI"), reason="needs strace"
)


def strace(log):
    calls = "trace=connect,bind,sendto,sendmmsg"
    return ["strace", "-f", "--seccomp-bpf", "-qq", "-s", "0", "-e", calls, "-o", str(log)]


def addresses(log):
    pattern = r'(connect|bind|sendto|sendmmsg)\(.*?(?:inet_addr\(|AF_INET6, )"([^"]+)"'
    return set(re.findall(pattern, log.read_text()))


def beyond_loopback(log):
    def local(text):
        address = ipaddress.ip_address(text)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback

    return {(call, address) for call, address in addresses(log) if not local(address)}


def test_the_recorder_catches_a_wildcard_bind_in_a_grandchild(tmp_path):
    bind = "import socket; socket.socket().bind(('0.0.0.0', 0))"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {bind!r}])"
    subprocess.run([*strace(tmp_path / "calls"), sys.executable, "-c", parent], check=True)
    assert beyond_loopback(tmp_path / "calls") == {("bind", "0.0.0.0")}


def test_the_whole_loop_stays_on_loopback(tmp_path, smol):
    """By hub name and not in offline mode, up to a promotion, so that every library has run."""
    log, user = tmp_path / "calls", tmp_path / "user"
    user.mkdir()
    env = {"HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": str(smol.folder.parents[2]), "HOME": str(user)}
    quick = ["train.min_traces=4", "train.epochs=20", "train.batch_tokens=48", "gate.hold_out=0.4"]
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with Server(name, tmp_path / "home", *quick, wrapper=strace(log), env=env) as server:
        for number in range(16):
            server.chat(
                {"messages": [{"role": "user", "content": f"Say hello {number}"}]}, max_tokens=12
            )
        wait_for(lambda: server.status()["drafter"]["version"], 200, "a promotion")
    assert {call for call, _ in addresses(log)} >= {"bind", "connect"}
    assert beyond_loopback(log) == set()
    assert not list(user.glob("*ray*")) + list(user.glob(".ray*"))
