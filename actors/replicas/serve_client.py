"""Replicas on Ray Serve, which places, replaces and scales them."""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError, RayTaskError
from ray.serve.config import ControllerOptions, RequestRouterConfig
from ray.serve.exceptions import RayServeException

from actors.cluster.placement import bundles, here, spawn
from actors.engine.actor import EngineSetup
from actors.engine.client import PAUSE_SECONDS, RayEngineClient, RequestStream
from actors.replicas import output_relay
from actors.replicas.coordinator import ReplicaCoordinator
from actors.replicas.file_server import Remote, lend
from actors.replicas.reaper import ServeAppReaper
from actors.replicas.replica import Outcome, Replica
from actors.replicas.router import Router
from actors.trainer.actor import TrainerSetup
from actors.trainer.supervisor import reason
from conf.errors import UserError
from conf.schema import PlacementConfig
from serving.core.outputs import RequestOutput
from serving.core.request import Request
from serving.kv_cache.sizing import default_max_requests

TRIES = 2  # replicas for one request, which may be what ends them
BUSY = 0.5  # of a replica's batch: the load that autoscaling aims for
STOP_SECONDS = 40
LAG_SECONDS = 30  # by which a call's events may trail its answer
QUIET = {"log_level": "ERROR", "enable_access_log": False}
# By default the controller wakes ten times a second, on cores that an engine may need.
PACE = {"RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "1", "PYTHONWARNINGS": "ignore"}
CONTROLLER = ControllerOptions(runtime_env={"env_vars": PACE})


class ServeEngineClient(RayEngineClient):
    """A request that has had no token yet goes to another replica if its own is lost."""

    application: Any
    report_seconds = 2  # the coordinator first waits for the replicas

    def __init__(self, hub: Any, name: str) -> None:
        super().__init__()
        self.actor, self._name = hub, name
        self._attempts: dict[str, asyncio.Queue[RequestOutput | None]] = {}

    async def start(self) -> None:
        self._generate = (await asyncio.to_thread(self._deploy)).generate
        while (status := await asyncio.to_thread(self._status)).status != "RUNNING":
            if status.status == "DEPLOY_FAILED":
                said = "\n".join(each.message for each in status.deployments.values())
                cause = (said.strip() or status.message).splitlines()[-1]
                raise UserError(f"a replica could not start: {cause.rpartition('start: ')[2]}")
            await asyncio.sleep(PAUSE_SECONDS)
        self._down = None

    async def listen(self) -> None:
        self._settled.set()
        count = -1
        with contextlib.suppress(RayError):
            while True:
                before, count = count, await self.actor.count.remote(count)
                if count or before >= 0:  # a new hub has yet to hear from them
                    self._down = None if count else "no replica is serving"
        self._settled.clear()

    async def restart(self) -> None:
        try:
            await self.actor.count.options(max_task_retries=-1).remote(0)
        except RayError as error:
            raise UserError(f"the replicas' hub has ended: {reason(error)}") from None

    def _status(self) -> Any:
        return serve.status().applications[self._name]

    def _deploy(self) -> Any:
        try:
            ray.get_actor("SERVE_CONTROLLER_ACTOR", namespace="serve")
        except ValueError:  # our endpoint is the only door, so Serve needs no proxy
            serve.start("Disabled", logging_config=QUIET, controller_options=CONTROLLER)
        target = serve.RunTarget(self.application, self._name, route_prefix=None)
        return serve.run_many([target], wait_for_applications_running=False)[0]

    def deliver(self, event: RequestOutput) -> None:
        if inbox := self._attempts.get(event.id):
            inbox.put_nowait(event)

    async def _submit(self, flight: RequestStream) -> None:
        waiting, tries = {request.id: request for request in flight.requests}, TRIES
        while waiting and tries:
            unfinished = set(waiting)
            try:
                tries -= await self._attempt(flight, waiting, unfinished) != "not taken"
            except RayTaskError as error:
                return flight.fail("error", reason(error))
            except (RayError, RayServeException):
                tries -= 1
            for id_ in unfinished - waiting.keys() if tries else unfinished:
                lost = "a replica ended during this request; it is being restarted"
                flight.inbox.put_nowait(RequestOutput(id_, finish="lost", error=lost))
            await asyncio.sleep(PAUSE_SECONDS * bool(waiting))
        return None

    async def _attempt(
        self, flight: RequestStream, waiting: dict[str, Request], unfinished: set[str]
    ) -> Outcome:
        """Takes requests out of `waiting` as they begin, and out of `unfinished` as they end."""
        # New names, so that what a lost replica still sends is not taken for the next one's.
        ids, inbox = (
            {uuid.uuid4().hex: id_ for id_ in waiting},
            asyncio.Queue[RequestOutput | None](),
        )
        self._attempts |= dict.fromkeys(ids, inbox)
        call = self._generate.remote([replace(waiting[id_], id=name) for name, id_ in ids.items()])

        def ended(_: object) -> None:
            well = not (answer.cancelled() or answer.exception()) and answer.result() == "answered"
            answer.get_loop().call_later(LAG_SECONDS * well, inbox.put_nowait, None)

        (answer := asyncio.ensure_future(call)).add_done_callback(ended)
        try:
            while unfinished and (event := await inbox.get()):
                waiting.pop(id_ := ids[event.id], None)
                unfinished -= {id_} if event.finish else set()
                if not unfinished:  # the router must know before the client can ask again
                    await asyncio.wait([answer], timeout=0.1)
                flight.inbox.put_nowait(replace(event, id=id_))
            return await answer if unfinished else "answered"
        except asyncio.CancelledError:
            call.cancel()
            raise
        finally:
            for name in ids:
                del self._attempts[name]

    async def _abort(self, submitted: "asyncio.Task[None]", ids: list[str]) -> None:
        submitted.cancel()


@contextlib.asynccontextmanager
async def start_replicas(
    serving: EngineSetup, learning: TrainerSetup, config: PlacementConfig
) -> AsyncIterator[tuple[ServeEngineClient, TrainerSetup]]:
    """Also gives the trainer's set-up, with the hub's files in place of home's."""
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
    files = serving.home, serving.store_address, learning.state_store
    hub = spawn(ReplicaCoordinator, here(), *files, config, threads=1024, restarted=True)
    name, undertaker = f"draftloop-{uuid.uuid4().hex[:8]}", here() | {"lifetime": "detached"}
    life = hub.live.options(max_task_retries=-1).remote()
    buried = spawn(ServeAppReaper, undertaker, threads=1).watch.remote([life], name)
    features: Any = Remote(hub, "features")
    state_store: Any = Remote(hub, "state_store")
    lent: dict[str, Any] = {
        "drafter_spec": lend(serving.drafter_spec, hub),
        "store_address": replace(serving.store_address, features=features),
    }
    fleet, setup = ServeEngineClient(hub, name), replace(serving, home=None, **lent)
    async with output_relay.listen(ray.util.get_node_ip_address(), fleet.deliver) as address:
        fleet.application = _deployment(serving, config).bind(setup, hub, address)
        try:
            yield fleet, replace(learning, state_store=state_store, **lent)
        finally:
            ray._private.worker._worker_logs_enabled = False  # Ray reports each end as a death
            hub.close.remote()
            with contextlib.suppress(RayError, TimeoutError):
                await asyncio.wait_for(buried, STOP_SECONDS)
            ray.kill(hub)


def _deployment(setup: EngineSetup, config: PlacementConfig) -> Any:
    resources, labels = bundles(setup.resources)
    options: dict[str, Any] = {"placement_group_bundle_label_selector": labels} if labels else {}
    if config.max_replicas:
        batch = setup.config.max_requests or default_max_requests(setup.resources.on_gpu)
        options["autoscaling_config"] = {
            "min_replicas": config.replicas,
            "max_replicas": config.max_replicas,
            "target_ongoing_requests": BUSY * batch,
            "upscale_delay_s": config.scale_seconds,
            "downscale_delay_s": 10 * config.scale_seconds,
            "look_back_period_s": config.scale_seconds,
            "metrics_interval_s": config.scale_seconds / 3,
        }
    else:
        options["num_replicas"] = config.replicas
    return serve.deployment(
        Replica,
        ray_actor_options={"num_cpus": 0},
        placement_group_bundles=resources,
        placement_group_strategy="PACK",
        max_ongoing_requests=1 << 20,  # the endpoint bounds the queue, and the engine orders it
        request_router_config=RequestRouterConfig(request_router_class=Router),
        max_constructor_retry_count=1,
        health_check_period_s=10,
        health_check_timeout_s=setup.config.stuck_seconds / 3,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=600,  # for the replies under way when it is scaled away
        logging_config=QUIET,
        **options,
    )
