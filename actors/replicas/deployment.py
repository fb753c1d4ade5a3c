"""Sets up the replicas' Serve application and the actors around it, and removes them again."""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import Any, NamedTuple, ParamSpec

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.config import RequestRouterConfig

from actors.cluster import ray_private
from actors.cluster.placement import engine_bundles, here
from actors.engine.actor import EngineSetup
from actors.replicas import output_relay
from actors.replicas.coordinator import ReplicaCoordinator
from actors.replicas.file_server import remote_store, with_remote_weights
from actors.replicas.reaper import ServeAppReaper
from actors.replicas.replica import Replica
from actors.replicas.router import ServeRouter
from actors.replicas.serve_client import LOGGING_CONFIG, ServeEngineClient
from actors.replicas.trainer_side import RemoteReplicas, ReplicaFeatures
from actors.rpc import spawn
from actors.trainer.actor import TrainerSetup
from conf.schema import PlacementConfig
from datastore.traces.features import FeatureStore
from serving.kv_cache.sizing import default_max_requests
from training.state_store import TrainerStateStore

P = ParamSpec("P")

TARGET_BATCH_FILL = 0.5  # the load that autoscaling aims for, as a share of a replica's batch
COORDINATOR_THREADS = 1024  # each replica holds one for as long as it runs
STOP_SECONDS = 40


class Replicas(NamedTuple):
    client: ServeEngineClient
    trainer_setup: TrainerSetup  # reaches home through the coordinator, so it runs on any node
    for_trainer: RemoteReplicas


@contextlib.asynccontextmanager
async def open_replicas(
    engine_setup: EngineSetup, trainer_setup: TrainerSetup, config: PlacementConfig
) -> AsyncIterator[Replicas]:
    """Start the coordinator, the reaper and the relay. The client's `start` then deploys."""
    assert engine_setup.home is not None
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
    app_name = f"draftloop-{uuid.uuid4().hex[:8]}"
    coordinator = spawn(
        ReplicaCoordinator,
        replace(here(), max_concurrency=COORDINATOR_THREADS, restart=True),
        home=engine_setup.home,
        store_address=engine_setup.store_address,
        state_store=trainer_setup.state_store,
        config=config,
    )
    # This call is retried across the coordinator's restarts, so it ends only as the command does.
    lifetime = coordinator.with_retries().call(ReplicaCoordinator.wait_until_closed)
    reaper = spawn(ServeAppReaper, replace(here(), max_concurrency=1, detached=True))
    app_deleted = reaper.call(ServeAppReaper.delete_after, lifetime, app_name)

    drafter_spec = with_remote_weights(engine_setup.drafter_spec, coordinator)
    replica_setup = replace(engine_setup, drafter_spec=drafter_spec, home=None)
    features = ReplicaFeatures(coordinator, home=remote_store(coordinator, FeatureStore))
    trainer_setup = replace(
        trainer_setup,
        drafter_spec=drafter_spec,
        store_address=replace(engine_setup.store_address, features=features),
        state_store=remote_store(coordinator, TrainerStateStore),
    )

    client = ServeEngineClient(coordinator, app_name)
    node = ray.util.get_node_ip_address()
    async with output_relay.listen(node, client.dispatcher.on_output) as relay:
        client.relay = relay
        options = _deployment_options(engine_setup, config)
        client.application = _application(Replica, options, replica_setup, coordinator, relay)
        try:
            yield Replicas(client, trainer_setup, RemoteReplicas(coordinator, features))
        finally:
            ray_private.silence_worker_errors()  # Ray reports each end as a death
            coordinator.call(ReplicaCoordinator.close)
            with contextlib.suppress(RayError, TimeoutError):
                await asyncio.wait_for(app_deleted, STOP_SECONDS)
            coordinator.kill()


def _application(
    replica_class: Callable[P, object],
    options: dict[str, Any],
    /,
    *args: P.args,
    **kwargs: P.kwargs,
) -> serve.Application:
    """Bind a deployment to the arguments of its replicas' constructor, which mypy checks."""
    return serve.deployment(replica_class, **options).bind(*args, **kwargs)


def _deployment_options(setup: EngineSetup, config: PlacementConfig) -> dict[str, Any]:
    bundles = engine_bundles(setup.resources)
    options = {
        "ray_actor_options": {"num_cpus": 0},
        "placement_group_bundles": bundles.resources,
        "placement_group_strategy": bundles.strategy,
        "max_ongoing_requests": 1 << 20,  # the endpoint bounds the queue, and the engine orders it
        "request_router_config": RequestRouterConfig(request_router_class=ServeRouter),
        "max_constructor_retry_count": 1,
        "health_check_period_s": 10,
        "health_check_timeout_s": setup.config.stuck_seconds / 3,
        "graceful_shutdown_wait_loop_s": 0.2,
        "graceful_shutdown_timeout_s": 600,  # for the replies under way when it is scaled away
        "logging_config": LOGGING_CONFIG,
    }
    if bundles.label_selectors:
        options["placement_group_bundle_label_selector"] = bundles.label_selectors
    if config.max_replicas:
        batch_size = setup.config.max_requests or default_max_requests(setup.resources.on_gpu)
        options["autoscaling_config"] = {
            "min_replicas": config.replicas,
            "max_replicas": config.max_replicas,
            "target_ongoing_requests": TARGET_BATCH_FILL * batch_size,
            "upscale_delay_s": config.scale_seconds,
            "downscale_delay_s": 10 * config.scale_seconds,
            "look_back_period_s": config.scale_seconds,
            "metrics_interval_s": config.scale_seconds / 3,
        }
    else:
        options["num_replicas"] = config.replicas
    return options
