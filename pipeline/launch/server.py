"""Starts the engine, the trainer and the HTTP server."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from actors.cluster.resources import ResourcePlan
from conf.keys import Keyring
from conf.schema import ApiConfig, Config
from pipeline.launch.model import OpenedModel
from pipeline.launch.port import reserve_port, url_of
from pipeline.launch.storage import Storage
from serving.api.served_model import ServedModel
from serving.api.server import serve_http
from training.state_store import TrainerStateStore

if TYPE_CHECKING:
    from actors.runtime import ServingRuntime


@dataclass(frozen=True)
class RunningServer:
    url: str
    runtime: "ServingRuntime"
    model: ServedModel


@asynccontextmanager
async def start_server(
    config: Config,
    model: OpenedModel,
    site: Storage,
    layout: ResourcePlan,
    reserved: socket.socket | None = None,
    keys: Keyring | None = None,
) -> AsyncIterator[RunningServer]:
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
        model.served.tokenizer.serialise(),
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
                yield RunningServer(url_of(listener), runtime, served)
