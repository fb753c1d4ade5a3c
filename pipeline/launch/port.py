"""Binds the server's port before anything slow starts."""

import ipaddress
import socket

from conf.errors import UserError


def reserve_port(host: str, port: int) -> socket.socket:
    """Bind a socket without listening on it.

    Until the server is up, clients are then refused rather than kept waiting.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # asyncio turns Nagle's delay off only for sockets that name their protocol.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        try:
            listener.bind((host, port))  # without SO_REUSEADDR, so that no one else can bind it
        except OSError:  # perhaps only the last run's connections, still closing
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise UserError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
