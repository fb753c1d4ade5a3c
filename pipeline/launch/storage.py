"""Locks the home, and starts or joins its trace store."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from conf.errors import UserError
from conf.schema import Config
from datastore.home import MANIFEST, Home, open_home
from datastore.traces.redis_server import find_server, private_redis
from datastore.traces.redis_stream import check_reachable, inline_certificates
from datastore.traces.store import StoreAddress
from pipeline.launch.model import OpenedModel
from pipeline.paths import absolute

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Storage:
    """A locked home, with its trace store running."""

    home: Home
    address: StoreAddress


def home_path(config: Config, model: OpenedModel) -> Path:
    if config.home:
        return absolute(config.home)
    data = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share").expanduser()
    name = re.sub(r"[^\w.-]", "-", Path(config.model).resolve().name)
    return data.resolve() / "draftloop" / f"{name}-{model.checkpoint.fingerprint[:8]}"


@contextmanager
def open_storage(
    config: Config, model: OpenedModel, path: Path, resuming: bool = False
) -> Iterator[Storage]:
    """With `resuming`, a Redis out of reach is a mistake only if the home is new."""
    fingerprint, url = (
        model.checkpoint.fingerprint,
        config.redis.url and inline_certificates(config.redis.url),
    )
    try:
        if url:
            check_reachable(url)
    except UserError as error:
        if not (resuming and (path / MANIFEST).exists()):
            raise
        log.warning("Serving without traces for now: %s", error)
    with ExitStack() as stack:
        opening = open_home(path, config.model, fingerprint, "redis" if find_server() else "sqlite")
        home = stack.enter_context(opening)
        if not url and home.store == "redis":
            url = stack.enter_context(private_redis(path / "redis"))
        elif not url:
            log.info("Traces go to the embedded SQLite store: this home was made without Redis")
        yield Storage(
            home, StoreAddress(path, url, fingerprint, config.store, not config.redis.url)
        )
