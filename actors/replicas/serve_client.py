"""The client of several replicas, which Ray Serve places, replaces and scales."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar

import ray
from ray import serve
from ray.exceptions import RayError, RayTaskError
from ray.serve.config import ControllerOptions
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from actors.engine.client import RayEngineClient, RequestStream
from actors.private_tcp import Address
from actors.replicas.coordinator import ReplicaCoordinator
from actors.replicas.dispatcher import Dispatcher, Outcome, ReplicaError
from actors.replicas.replica import Replica
from actors.rpc import ActorHandle, describe_error
from conf.errors import UserError
from serving.core.request import Request

P = ParamSpec("P")
T = TypeVar("T", covariant=True)

DEPLOY_POLL_SECONDS = 0.2
LOGGING_CONFIG = {"log_level": "ERROR", "enable_access_log": False}
# By default the controller wakes ten times a second, on cores that an engine may need.
CONTROLLER_ENVIRONMENT = {"RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "1", "PYTHONWARNINGS": "ignore"}


class ServeCall(Awaitable[T], Protocol):
    """A call to whichever replica Serve's router chooses."""

    def cancel(self) -> None: ...


class ServeEngineClient(RayEngineClient[ReplicaCoordinator]):
    """Sends requests through Serve, and gets their outputs from the relay."""

    report_seconds = 2  # the coordinator first waits for the replicas
    # Both are set before `start`:
    relay: Address  # where replicas send the outputs of this process's own requests
    application: serve.Application

    def __init__(self, coordinator: ActorHandle[ReplicaCoordinator], app_name: str) -> None:
        super().__init__(coordinator)
        self._app_name = app_name
        self.dispatcher = Dispatcher(lambda requests: self.route(requests, self.relay))

    async def start(self) -> None:
        handle = await asyncio.to_thread(self._deploy)
        self._generate = _serve_method(handle, Replica.generate)
        while not await asyncio.to_thread(self._is_running):
            await asyncio.sleep(DEPLOY_POLL_SECONDS)
        self._down_reason = None

    async def run(self) -> None:
        self._up_or_closed.set()
        with contextlib.suppress(RayError):
            count = await self.actor.call(ReplicaCoordinator.wait_for_count, None)
            if count:  # a first count of 0 may be a new coordinator that has yet to hear of them
                self._down_reason = None
            while True:
                count = await self.actor.call(ReplicaCoordinator.wait_for_count, count)
                self._down_reason = None if count else "no replica is serving"
        self._up_or_closed.clear()

    async def restart(self) -> None:
        try:
            await self.actor.with_retries().call(ReplicaCoordinator.wait_for_count, 0)
        except RayError as error:
            reason = describe_error(error)
            raise UserError(f"the replicas' coordinator has ended: {reason}") from None

    async def route(self, requests: list[Request], relay: Address) -> Outcome:
        """Have the router's choice of replica serve the requests, and answer to this relay."""
        call = self._generate(requests, relay)
        try:
            return await call
        except RayTaskError as error:
            raise ReplicaError(describe_error(error)) from None
        except (RayError, RayServeException):
            return "lost"
        except asyncio.CancelledError:
            call.cancel()
            raise

    def _deploy(self) -> DeploymentHandle:
        try:
            ray.get_actor("SERVE_CONTROLLER_ACTOR", namespace="serve")
        except ValueError:  # Serve is not running. All requests come by our port: it needs no proxy
            options = ControllerOptions(runtime_env={"env_vars": CONTROLLER_ENVIRONMENT})
            serve.start("Disabled", logging_config=LOGGING_CONFIG, controller_options=options)
        target = serve.RunTarget(self.application, self._app_name, route_prefix=None)
        (handle,) = serve.run_many([target], wait_for_applications_running=False)
        return handle

    def _is_running(self) -> bool:
        """Return whether the replicas are up, or raise UserError if one could not start."""
        app = serve.status().applications[self._app_name]
        if app.status == "DEPLOY_FAILED":
            messages = "\n".join(deployment.message for deployment in app.deployments.values())
            last_line = (messages.strip() or app.message).splitlines()[-1]
            cause = last_line.rpartition("start: ")[2]  # after "the engine could not start: "
            raise UserError(f"a replica could not start: {cause}")
        return app.status == "RUNNING"

    async def _submit(self, stream: RequestStream) -> None:
        await self.dispatcher.submit(stream)

    async def _abort(self, submission: asyncio.Task[None], request_ids: list[str]) -> None:
        submission.cancel()


def _serve_method(
    handle: DeploymentHandle, method: Callable[Concatenate[Replica, P], Awaitable[T]]
) -> Callable[P, ServeCall[T]]:
    """Return a typed function that calls the method through Serve's handle."""
    return getattr(handle, method.__name__).remote
