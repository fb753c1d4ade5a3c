"""Locks the home, and starts or joins its trace store."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from conf.errors import UserError
from conf.schema import Config
from datastore.damaged import check_database
from datastore.home import MANIFEST, Home, HomeInUseError, StoreKind, check_home, open_home
from datastore.traces.redis_server import find_server, private_redis, running_url
from datastore.traces.redis_stream import (
    UnsupportedRedisError,
    check_reachable,
    inline_certificates,
)
from datastore.traces.store import SQLITE_FILE, StoreAddress
from pipeline.launch.model import OpenedModel
from pipeline.paths import absolute, default_home

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Storage:
    """A locked home, and the address of its running trace store."""

    home: Home
    address: StoreAddress


def home_path(config: Config, model: OpenedModel) -> Path:
    """Return the configured home, or else this model's own folder in the user's data folder."""
    if config.home:
        return absolute(config.home)
    return default_home(config.model, model.checkpoint.fingerprint)


@contextmanager
def open_storage(
    config: Config, model: OpenedModel, path: Path, *, resuming: bool = False
) -> Iterator[Storage]:
    """Hold the home at `path`, and keep its private Redis running if it has one.

    With `resuming`, a home that has been used before may start while it cannot learn: while
    `redis.url` is unreachable, or its record of erasures is damaged.
    """
    redis_url = None
    if config.redis.url:
        redis_url = inline_certificates(config.redis.url)
        _check_redis(redis_url, required=not (resuming and (path / MANIFEST).exists()))
    fingerprint = model.checkpoint.fingerprint
    with ExitStack() as stack:
        home = stack.enter_context(open_home(path, config.model, fingerprint, _default_store()))
        if not resuming:
            home.read_erasures()
        if not redis_url and home.store == "redis":
            redis_url = stack.enter_context(private_redis(path / "redis"))
        elif not redis_url:
            log.info("Traces go to the embedded SQLite store: this home was made without Redis")
            check_database(path, path / SQLITE_FILE)
        private = not config.redis.url
        kind = model.checkpoint.spec.features_suffix
        address = StoreAddress(
            path, redis_url, fingerprint, config.store, private, features_kind=kind
        )
        yield Storage(home, address)


@contextmanager
def reading_traces(config: Config, model: OpenedModel, path: Path) -> Iterator[StoreAddress]:
    """Reach a home's trace store, whether or not a server is using it."""
    with ExitStack() as stack:
        try:
            address = stack.enter_context(open_storage(config, model, path)).address
        except HomeInUseError:
            check_home(path, config.model, model.checkpoint.fingerprint)
            url = None
            if config.redis.url:
                url = inline_certificates(config.redis.url)
            elif (path / "redis").is_dir():
                url = running_url(path / "redis")
            fingerprint, kind = model.checkpoint.fingerprint, model.checkpoint.spec.features_suffix
            address = StoreAddress(path, url, fingerprint, config.store, features_kind=kind)
        yield address


def prepare_home(config: Config, model: OpenedModel, path: Path) -> None:
    """Make the model's home if there is none, or else check it. A server may be using it."""
    fingerprint = model.checkpoint.fingerprint
    if (path / MANIFEST).exists():
        check_home(path, config.model, fingerprint)
    else:
        with open_home(path, config.model, fingerprint, _default_store()):
            pass


def _default_store() -> StoreKind:
    return "redis" if find_server() else "sqlite"


def _check_redis(url: str, *, required: bool) -> None:
    try:
        check_reachable(url)
    except UserError as error:
        if required or isinstance(error, UnsupportedRedisError):
            raise
        log.warning("Serving without traces for now: %s", error)
