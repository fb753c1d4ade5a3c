"""Puts a server together: the engine and the trainer on Ray, and the HTTP server in front."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from actors.cluster.resources import ResourcePlan
from conf.keys import Keyring
from conf.schema import ApiConfig, Config, is_http_url
from pipeline.launch.model import OpenedModel
from pipeline.launch.port import reserve_port, url_of
from pipeline.launch.storage import Storage
from serving.api.intake.intake import Intake
from serving.api.served_model import ServedModel
from serving.api.server import serve_http
from training.state_store import TrainerStateStore

if TYPE_CHECKING:
    from actors.runtime import ServingRuntime

UNBOUNDED_QUEUE = 1 << 20


@dataclass(frozen=True)
class RunningServer:
    url: str
    runtime: "ServingRuntime"
    model: ServedModel
    intake: Intake


@asynccontextmanager
async def start_server(
    config: Config,
    model: OpenedModel,
    storage: Storage,
    resources: ResourcePlan,
    listener: socket.socket | None = None,
    keys: Keyring | None = None,
) -> AsyncIterator[RunningServer]:
    """Run a server for the length of the block, which must be inside `open_cluster`.

    Without a `listener`, the server is for the command's own requests. It takes any port on
    loopback, bounds neither its queue nor its traces, gives a new drafter no trial period, and
    waits for the home's drafter. A Unix socket is a tap's, which checks the keys itself.
    """
    # These import ray, which `open_cluster` must configure first.
    from actors.engine.actor import EngineSetup
    from actors.front_ends.supervisor import run_front_ends
    from actors.runtime import start_runtime
    from actors.trainer.actor import TrainerSetup

    api, placement, address = config.api, config.placement, storage.address
    is_private = listener is None
    if listener is None:
        listener = reserve_port("127.0.0.1", 0)
        api = ApiConfig(max_queue=UNBOUNDED_QUEUE)
        placement = replace(placement, trial_seconds=0)
        address = replace(address, config=replace(address.config, tokens_per_second=None))

    is_for_tap = listener.family == socket.AF_UNIX
    if is_for_tap:
        api = ApiConfig(drain_seconds=0)
    can_answer = not is_http_url(config.features)  # each token would be a whole prefill there
    train = config.train if can_answer else replace(config.train, practice=0)

    memory_share = config.engine.memory_share / resources.gpu_sharers
    engine = EngineSetup(
        drafter_spec=model.drafter_spec,
        tokenizer=model.served.tokenizer.serialise(),
        eos=tuple(sorted(model.served.eos)),
        int8=config.weights == "int8",
        config=replace(config.engine, memory_share=memory_share),
        draft=config.draft,
        corpora=model.corpora,
        resources=resources,
        store_address=address,
        home=storage.home,
        features=config.features,
    )
    trainer = TrainerSetup(
        drafter_spec=model.drafter_spec,
        store_address=address,
        mlflow_uri=config.mlflow.uri,
        draft=config.draft,
        train=train,
        gate=config.gate,
        resources=resources,
        state_store=TrainerStateStore(storage.home.path, model.drafter_spec.fingerprint),
        target_name=config.model,
        for_export=config.format is not None,
    )
    model.served.grammars.warm_up()
    with listener:
        async with start_runtime(engine, trainer, placement) as runtime:
            if is_private:
                await runtime.wait_for_drafter()
            status = await runtime.engine_status()
            # The KV cache may hold fewer tokens than the model allows.
            served = replace(model.served, context=status["engine"]["context"])
            intake = Intake(runtime, served, config.replies, can_answer=can_answer)
            url = "" if is_for_tap else url_of(listener, tls=bool(api.ssl_certfile))
            if placement.front_ends and not is_for_tap:
                http = run_front_ends(
                    runtime,
                    runtime.route,
                    served,
                    listener,
                    api=api,
                    keys=keys,
                    placement=placement,
                )
            else:
                http = serve_http(
                    runtime, served, listener, api, keys, intake if is_for_tap else None
                )
            async with http:
                yield RunningServer(url, runtime, served, intake)
