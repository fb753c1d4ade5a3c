"""Claims the port before anything slow starts."""

import socket

from conf.errors import UserError


def reserve_port(host: str, port: int) -> socket.socket:
    """Bound but not listening, so clients are refused, not kept waiting, until the server is up."""
    reserved = socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP
    )  # asyncio turns Nagle's delay off only for sockets that name their protocol
    try:
        try:
            reserved.bind((host, port))  # without SO_REUSEADDR, so that no one else can bind it
        except OSError:  # perhaps only the last run's connections, still closing
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind((host, port))
    except OSError as error:
        reserved.close()
        raise UserError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    return reserved


def url_of(reserved: socket.socket) -> str:
    host, port = reserved.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
