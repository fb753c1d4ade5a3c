"""Binds the server's port before anything slow starts."""

import ipaddress
import socket
import ssl

from conf.errors import UserError
from conf.schema import ApiConfig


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


def check_certificate(api: ApiConfig) -> None:
    """Refuse a certificate or key that TLS could not use, before anything slow starts."""
    if not api.ssl_certfile:
        if api.ssl_keyfile:
            raise UserError("api.ssl_keyfile needs api.ssl_certfile")
        return
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(api.ssl_certfile, api.ssl_keyfile, password="")
    except OSError as error:
        files = " and ".join(filter(None, [api.ssl_certfile, api.ssl_keyfile]))
        raise UserError(
            f"api.ssl_certfile: cannot load a PEM certificate and its unencrypted key from {files}:"
            f" {error.strerror}"
        ) from None


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket, *, tls: bool = False) -> str:
    host, port = listener.getsockname()[:2]
    scheme = "https" if tls else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
