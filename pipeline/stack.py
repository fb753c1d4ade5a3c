"""Brings up what every workflow runs on: a model, a home, its stores, the actors and HTTP."""

import asyncio
import logging
import os
import re
import signal
import socket
from collections.abc import AsyncIterator, Coroutine, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from actors.cluster.ray_cluster import free_resources, outside_address, ray_cluster
from actors.cluster.resources import ResourcePlan, plan_resources
from conf.documents import read_text
from conf.errors import UserError
from conf.keys import Keyring
from conf.schema import ApiConfig, Config
from datastore.home import MANIFEST, Home, open_home
from datastore.traces.redis_server import find_server, private_redis
from datastore.traces.redis_stream import check_reachable, portable
from datastore.traces.store import StoreAddress
from pipeline.listener import reserve_port, url_of
from pipeline.paths import absolute
from pipeline.traffic.corpus import read_corpus
from serving.api.openai.chat_template import ChatTemplate
from serving.api.served_model import ServedModel
from serving.api.server import serve_http
from serving.distributed.sharding import shard_heads
from serving.models.draft.drafter import DrafterSpec
from serving.models.loader.checkpoint import Checkpoint
from serving.models.loader.loading import open_checkpoint
from serving.sampling.grammar import GrammarCompiler
from serving.spec_decode.context import Corpus
from serving.tokenizer.tokenizer import Tokenizer
from training.export.eagle3_folder import find_head, read_head
from training.state_store import TrainerStateStore

if TYPE_CHECKING:
    from actors.runtime import ServingRuntime

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Model:
    drafter_spec: DrafterSpec
    served: ServedModel
    corpora: Sequence[Corpus]

    @property
    def checkpoint(self) -> Checkpoint:
        return self.drafter_spec.target


@dataclass(frozen=True)
class Site:
    """A locked home, with its trace store running."""

    home: Home
    address: StoreAddress


@dataclass(frozen=True)
class Server:
    url: str
    runtime: "ServingRuntime"
    model: ServedModel


def plan(config: Config, servers: int = 1) -> ResourcePlan:
    """Before the model is fetched, so that a cluster that is too small is refused at once."""
    if config.placement.replicas and not all(map(find_spec, ("grpc", "aiohttp_cors"))):
        raise UserError("replicas need Ray Serve: pip install 'draftloop[cluster]'")
    if config.draft.needs_corpus and not config.draft.corpus:
        raise UserError("draft.corpus=PATH is needed: the files or folders to retrieve from")
    address = outside_address(config.ray.address)
    return plan_resources(config, *free_resources(address), private=not address, servers=servers)


def open_cluster(config: Config) -> AbstractContextManager[None]:
    return ray_cluster(outside_address(config.ray.address))


def open_model(config: Config) -> Model:
    checkpoint = open_checkpoint(config.model, config.revision)
    spec, vocabulary = checkpoint.spec, Tokenizer(checkpoint.folder)
    shard_heads(spec.heads, spec.kv_heads, config.tensor_parallel)
    eos = checkpoint.end_tokens(vocabulary.eos)
    if (config.engine.context or 0) > spec.context:
        raise UserError(f"engine.context is more than the model's own {spec.context} tokens")
    template = config.api.chat_template
    if template and "{" not in template:
        template = read_text(Path(template), "api.chat_template")
    served = ServedModel(
        config.model,
        config.api.names or (config.model,),
        vocabulary,
        ChatTemplate(vocabulary, template, config.api.tool_format),
        GrammarCompiler(vocabulary.serialise(), spec.vocab_size, sorted(eos)),
        spec.vocab_size,
        spec.context,
        eos,
    )
    corpora = [read_corpus(name, vocabulary) for name in config.draft.corpus]
    for corpus in corpora:  # a tokenizer may have more tokens than its model
        corpus[corpus >= spec.vocab_size] = -1
    return Model(drafter_spec_for(config, checkpoint, vocabulary), served, corpora)


def drafter_spec_for(config: Config, target: Checkpoint, vocabulary: Tokenizer) -> DrafterSpec:
    if config.draft.model:
        small = open_checkpoint(config.draft.model, drafter=True)
        return DrafterSpec(
            target, small, (vocabulary.serialise(), Tokenizer(small.folder).serialise())
        )
    if config.train.start:
        drafter_spec = DrafterSpec(target, start=find_head(config.train.start))
        read_head(drafter_spec)
        return drafter_spec
    return DrafterSpec(target, head=config.draft.head)


def home_path(config: Config, model: Model) -> Path:
    if config.home:
        return absolute(config.home)
    data = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share").expanduser()
    name = re.sub(r"[^\w.-]", "-", Path(config.model).resolve().name)
    return data.resolve() / "draftloop" / f"{name}-{model.checkpoint.fingerprint[:8]}"


@contextmanager
def open_site(config: Config, model: Model, path: Path, resuming: bool = False) -> Iterator[Site]:
    """With `resuming`, a Redis out of reach is a mistake only if the home is new."""
    fingerprint, url = model.checkpoint.fingerprint, config.redis.url and portable(config.redis.url)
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
        yield Site(home, StoreAddress(path, url, fingerprint, config.store, not config.redis.url))


@asynccontextmanager
async def start_server(
    config: Config,
    model: Model,
    site: Site,
    layout: ResourcePlan,
    reserved: socket.socket | None = None,
    keys: Keyring | None = None,
) -> AsyncIterator[Server]:
    """Needs `open_cluster`. Without a socket, it is the command's own: on any port of loopback,
    with no bound on its queue or its traces, and with no trial for a new drafter."""
    # These import ray, which the cluster must configure first.
    from actors.engine.actor import EngineSetup
    from actors.runtime import start_runtime
    from actors.trainer.actor import TrainerSetup

    drafter_spec, api, placement, address = (
        model.drafter_spec,
        config.api,
        config.placement,
        site.address,
    )
    if not reserved:
        api, placement = ApiConfig(max_queue=1 << 20), replace(placement, trial_seconds=0)
        address = replace(address, config=replace(address.config, tokens_per_second=None))
    serving = EngineSetup(
        drafter_spec,
        model.served.vocabulary.serialise(),
        tuple(sorted(model.served.eos)),
        config.weights == "int8",
        replace(config.engine, memory_share=config.engine.memory_share / layout.gpu_sharers),
        config.draft,
        model.corpora,
        layout,
        address,
        site.home,
    )
    training, state_store = (
        (config.train, config.gate),
        TrainerStateStore(site.home.path, drafter_spec.fingerprint),
    )
    learning = TrainerSetup(
        drafter_spec, address, config.mlflow.uri, *training, layout, state_store
    )
    with reserved or reserve_port("127.0.0.1", 0) as listener:
        async with start_runtime(serving, learning, placement) as runtime:
            context = (await runtime.engine_status())["engine"]["context"]  # the cache may limit it
            served = replace(model.served, context=context)
            async with serve_http(runtime, served, listener, api, keys):
                yield Server(url_of(listener), runtime, served)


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
