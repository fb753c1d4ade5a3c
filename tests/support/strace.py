"""Records every address that a command's processes name. A failed attempt is otherwise silent."""

import ipaddress
import re
from typing import NamedTuple

CALLS = ("connect", "bind", "sendto", "sendmmsg")
LINE = re.compile(rf'({"|".join(CALLS)})\(.*?(?:inet_addr\(|AF_INET6, )"([^"]+)"')


class SocketCall(NamedTuple):
    name: str
    address: str

    @property
    def is_loopback(self):
        address = ipaddress.ip_address(self.address)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class SocketRecorder:
    """Put `wrapper` before a command, and read `calls()` when it has ended."""

    def __init__(self, log):
        self._log = log
        options = ["-f", "--seccomp-bpf", "-qq", "-s", "0", "-e", f"trace={','.join(CALLS)}"]
        self.wrapper = ["strace", *options, "-o", str(log)]

    def calls(self):
        return {SocketCall(*found) for found in LINE.findall(self._log.read_text())}

    def calls_beyond_loopback(self):
        return {call for call in self.calls() if not call.is_loopback}
