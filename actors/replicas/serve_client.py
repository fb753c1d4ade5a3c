"""The client of several replicas, which Ray Serve places, replaces and scales."""

import asyncio
import contextlib
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Concatenate, ParamSpec, Protocol, TypeVar

import ray
from ray import serve
from ray.exceptions import RayError, RayTaskError
from ray.serve.config import ControllerOptions
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from actors.engine.client import RETRY_SECONDS, RayEngineClient, RequestStream
from actors.replicas.coordinator import ReplicaCoordinator
from actors.replicas.replica import Outcome, Replica
from actors.rpc import ActorHandle, describe_error
from conf.errors import UserError
from serving.core.outputs import RequestOutput
from serving.core.request import Request

P = ParamSpec("P")
T = TypeVar("T", covariant=True)

MAX_ATTEMPTS = 2  # replicas tried for one request; few, in case the request is what kills them
RELAY_LAG_SECONDS = 30  # by which a call's outputs may trail its return
RETURN_SECONDS = 0.1  # for which a call's last output waits for its return
DEPLOY_POLL_SECONDS = 0.2
LOGGING_CONFIG = {"log_level": "ERROR", "enable_access_log": False}
# By default the controller wakes ten times a second, on cores that an engine may need.
CONTROLLER_ENVIRONMENT = {"RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "1", "PYTHONWARNINGS": "ignore"}


class ServeCall(Awaitable[T], Protocol):
    """A call to whichever replica Serve's router chooses."""

    def cancel(self) -> None: ...


class ServeEngineClient(RayEngineClient[ReplicaCoordinator]):
    """Sends requests through Serve, and gets their outputs from the relay.

    If a replica is lost, its requests that have had no output yet go to another.
    """

    report_seconds = 2  # the coordinator first waits for the replicas
    application: serve.Application  # set before `start`, once the relay has its address

    def __init__(self, coordinator: ActorHandle[ReplicaCoordinator], app_name: str) -> None:
        super().__init__(coordinator)
        self._app_name = app_name
        # By the request's id in its current attempt. None ends the attempt.
        self._relay_queues: dict[str, asyncio.Queue[RequestOutput | None]] = {}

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

    def on_output(self, output: RequestOutput) -> None:
        """Take an output from the relay. One from an attempt that has ended is dropped."""
        if queue := self._relay_queues.get(output.id):
            queue.put_nowait(output)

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
        unstarted = {request.id: request for request in stream.requests}
        attempts_left = MAX_ATTEMPTS
        while unstarted and attempts_left:
            unfinished = set(unstarted)
            try:
                outcome = await self._attempt(stream, unstarted, unfinished)
            except RayTaskError as error:
                stream.fail("error", describe_error(error))
                return
            except (RayError, RayServeException):
                outcome = "lost"
            if outcome != "rejected":
                attempts_left -= 1
            lost = unfinished - unstarted.keys() if attempts_left else unfinished
            for request_id in lost:
                message = "a replica ended during this request; it is being restarted"
                stream.outputs.put_nowait(RequestOutput(request_id, finish="lost", error=message))
            if unstarted:
                await asyncio.sleep(RETRY_SECONDS)

    async def _attempt(
        self, stream: RequestStream, unstarted: dict[str, Request], unfinished: set[str]
    ) -> Outcome:
        """Send the unstarted requests to one replica, and pass its outputs to the stream.

        A request leaves `unstarted` with its first output, and `unfinished` with its last.
        """
        # New ids, so that what a lost replica still sends is not taken for the next one's.
        originals = {uuid.uuid4().hex: request for request in unstarted.values()}
        queue: asyncio.Queue[RequestOutput | None] = asyncio.Queue()
        self._relay_queues.update(dict.fromkeys(originals, queue))
        call = self._generate([replace(request, id=id_) for id_, request in originals.items()])
        outcome = asyncio.ensure_future(call)

        def end_queue(_: object) -> None:
            failed = outcome.cancelled() or outcome.exception() or outcome.result() != "answered"
            delay = 0 if failed else RELAY_LAG_SECONDS
            outcome.get_loop().call_later(delay, queue.put_nowait, None)

        outcome.add_done_callback(end_queue)
        try:
            while unfinished:
                output = await queue.get()
                if output is None:
                    return await outcome
                request_id = originals[output.id].id
                unstarted.pop(request_id, None)
                if output.finish:
                    unfinished.discard(request_id)
                if not unfinished:  # the router must know before the client can ask again
                    await asyncio.wait([outcome], timeout=RETURN_SECONDS)
                stream.outputs.put_nowait(replace(output, id=request_id))
            return "answered"
        except asyncio.CancelledError:
            call.cancel()
            raise
        finally:
            for id_ in originals:
                del self._relay_queues[id_]

    async def _abort(self, submission: asyncio.Task[None], request_ids: list[str]) -> None:
        submission.cancel()


def _serve_method(
    handle: DeploymentHandle, method: Callable[Concatenate[Replica, P], Awaitable[T]]
) -> Callable[P, ServeCall[T]]:
    """Return a typed function that calls the method through Serve's handle."""
    return getattr(handle, method.__name__).remote
