"""A front end: it serves HTTP, and keeps nothing but its open requests."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from actors import private_tcp
from actors.front_ends.client import ControllerClient
from actors.front_ends.controller import Session
from actors.front_ends.link import Link
from actors.private_tcp import Address
from actors.replicas import output_relay
from conf.errors import UserError
from conf.keys import Keyring
from conf.schema import ApiConfig
from serving.api.served_model import ServedModel
from serving.api.server import serve_http


@dataclass(frozen=True)
class FrontEndSetup:
    model: ServedModel
    api: ApiConfig
    keys: Keyring | None  # a snapshot
    host: str
    port: int
    controller: Address


@asynccontextmanager
async def serve_front_end(setup: FrontEndSetup, node: str) -> AsyncIterator[ControllerClient]:
    """Serve HTTP for the length of the block. `node` is the address that replicas can reach."""
    setup.model.grammars.warm_up()
    link = Link[Session](*await private_tcp.connect(setup.controller))
    answers = asyncio.create_task(link.run())
    client = ControllerClient(link, setup.keys)
    try:
        with _share_port(setup.host, setup.port, node) as listener:
            async with (
                output_relay.listen(node, client.dispatcher.on_output) as client.relay,
                serve_http(client, setup.model, listener, setup.api, setup.keys, shared=client),
            ):
                yield client
    finally:
        answers.cancel()


def _share_port(host: str, port: int, node: str) -> socket.socket:
    """Bind a port that the node's other front ends bind too. The kernel deals out connections."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise UserError(f"cannot listen on port {port} of {node}: {error.strerror}") from None
    return listener
