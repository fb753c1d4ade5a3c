"""Brings up what every workflow runs on: a model, a home, its stores, the actors and HTTP."""

import asyncio
import logging
import os
import re
import signal
import socket
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from conf.schema import Config
from datastore.home import Home, open_home
from datastore.redis_server import find_server, private_redis
from datastore.redis_stream import check_reachable
from datastore.traces import StoreAddress
from pipeline.listener import reserve_port, url_of
from pipeline.paths import absolute
from serving.api.server import serve_http
from serving.api.translate import ServedModel
from serving.api.vocabulary import Vocabulary
from serving.models.checkpoint import Checkpoint
from serving.models.drafter import Blueprint
from serving.models.loading import open_checkpoint
from training.head_folder import find_head, read_head

if TYPE_CHECKING:
    from actors.team import Team

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Model:
    blueprint: Blueprint
    served: ServedModel

    @property
    def checkpoint(self) -> Checkpoint:
        return self.blueprint.target


@dataclass(frozen=True)
class Site:
    """A locked home, with its trace store running."""

    home: Home
    address: StoreAddress


@dataclass(frozen=True)
class Server:
    url: str
    team: "Team"
    model: ServedModel


def open_model(config: Config) -> Model:
    checkpoint = open_checkpoint(config.model)
    spec, vocabulary = checkpoint.spec, Vocabulary(checkpoint.folder)
    ends = {*checkpoint.eos, vocabulary.eos}
    eos = frozenset(token for token in ends if token is not None and token < spec.vocabulary)
    served = ServedModel(config.model, vocabulary, spec.vocabulary, spec.context, eos)
    return Model(_blueprint(config, checkpoint, vocabulary), served)


def _blueprint(config: Config, target: Checkpoint, vocabulary: Vocabulary) -> Blueprint:
    if config.draft.model:
        small = open_checkpoint(config.draft.model, drafter=True)
        return Blueprint(
            target, small, (vocabulary.serialise(), Vocabulary(small.folder).serialise())
        )
    if config.train.start:
        blueprint = Blueprint(target, start=find_head(config.train.start))
        read_head(blueprint)
        return blueprint
    return Blueprint(target)


def home_path(config: Config, model: Model) -> Path:
    if config.home:
        return absolute(config.home)
    data = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share").expanduser()
    name = re.sub(r"[^\w.-]", "-", Path(config.model).resolve().name)
    return data.resolve() / "draftloop" / f"{name}-{model.checkpoint.fingerprint[:8]}"


@contextmanager
def open_site(config: Config, model: Model, path: Path) -> Iterator[Site]:
    fingerprint, url = model.checkpoint.fingerprint, config.redis.url
    if url:
        check_reachable(url)
    with ExitStack() as stack:
        opening = open_home(path, config.model, fingerprint, "redis" if find_server() else "sqlite")
        home = stack.enter_context(opening)
        if not url and home.store == "redis":
            url = stack.enter_context(private_redis(path / "redis"))
        elif not url:
            log.info("Traces go to the embedded SQLite store: this home was made without Redis")
        yield Site(home, StoreAddress(path, url, fingerprint, config.store))


@asynccontextmanager
async def start_server(
    config: Config, model: Model, site: Site, reserved: socket.socket | None = None
) -> AsyncIterator[Server]:
    """Needs `ray_cluster`. Without a socket, it takes any free port on loopback."""
    from actors.team import start_team  # imports ray, which the cluster must configure first

    tokenizer = model.served.vocabulary.serialise()
    with reserved or reserve_port("127.0.0.1", 0) as listener:
        async with start_team(model.blueprint, tokenizer, config, site.home, site.address) as team:
            context = (await team.engine_status())["engine"]["context"]  # the cache may limit it
            served = replace(model.served, context=context)
            async with serve_http(team, served, listener):
                yield Server(url_of(listener), team, served)


def run_until_signalled(work: Coroutine[Any, Any, T]) -> T:
    """Ctrl-C or SIGTERM cancels the work, which cleans up, and then raises KeyboardInterrupt."""

    async def guarded() -> T:
        task = asyncio.ensure_future(work)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(
                number, lambda: task.cancelling() or task.cancel()
            )
        return await task

    try:
        return asyncio.run(guarded())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):  # what is left is stopping our processes
            signal.signal(number, signal.SIG_IGN)
