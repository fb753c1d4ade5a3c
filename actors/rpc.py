"""Typed calls to Ray actors.

Ray's handles accept any method with any arguments. Here a call names the method itself, so mypy
checks its name, its arguments and its result:

    engine = spawn(EngineActor, options)
    version = await engine.call(EngineActor.swap, drafter)  # or .result(), on a plain thread
"""

from collections.abc import Awaitable, Callable, Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

import ray
from ray.exceptions import RayError

from conf.errors import UserError, summary

Actor = TypeVar("Actor", covariant=True)
Result = TypeVar("Result", covariant=True)
P = ParamSpec("P")
T = TypeVar("T")

UNLIMITED = -1  # Ray's value for any number of retries or restarts


@dataclass(frozen=True)
class ActorOptions:
    scheduling_strategy: object = None  # one of Ray's; None means any node
    num_cpus: float = 0
    num_gpus: float = 0
    max_concurrency: int = 16  # threads; with one, calls run in order
    restart: bool = False  # Ray replaces a process that ends, under the same handle
    detached: bool = False  # otherwise it ends with the process that spawned it


@dataclass(frozen=True)
class RemoteCall(Generic[Result]):
    """A call that has been started. Awaiting it, or `result`, raises RayError if it failed."""

    object_ref: Any

    def __await__(self) -> Generator[Any, None, Result]:
        return self.object_ref.__await__()

    def result(self, timeout: float | None = None) -> Result:
        return ray.get(self.object_ref, timeout=timeout)

    def done(self) -> bool:
        ready, _ = ray.wait([self.object_ref], timeout=0)
        return bool(ready)


@dataclass(frozen=True)
class ActorHandle(Generic[Actor]):
    """A handle to an actor, which may be sent to other processes."""

    ray_handle: Any
    max_retries: int = 0

    def call(
        self, method: Callable[Concatenate[Actor, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> RemoteCall[T]:
        """Start a method of the actor's class, or of a protocol that the class follows."""
        remote_method = getattr(self.ray_handle, method.__name__)
        if self.max_retries:
            remote_method = remote_method.options(max_task_retries=self.max_retries)
        return RemoteCall(remote_method.remote(*args, **kwargs))

    def call_coroutine(
        self,
        method: Callable[Concatenate[Actor, P], Awaitable[T]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> RemoteCall[T]:
        """Start a method that is a coroutine. Ray awaits it, on the actor's own event loop."""
        return RemoteCall(self.call(method, *args, **kwargs).object_ref)

    def with_retries(self, max_retries: int = UNLIMITED) -> Self:
        """Return a handle whose calls go to the actor's next process if this one ends."""
        return replace(self, max_retries=max_retries)

    def kill(self, *, restart: bool = False) -> None:
        ray.kill(self.ray_handle, no_restart=not restart)


def spawn(
    actor_class: Callable[P, T], options: ActorOptions, /, *args: P.args, **kwargs: P.kwargs
) -> ActorHandle[T]:
    """Start a process that holds an instance of the class, made from the remaining arguments."""
    remote_class = ray.remote(actor_class).options(
        scheduling_strategy=options.scheduling_strategy,
        num_cpus=options.num_cpus,
        num_gpus=options.num_gpus,
        max_concurrency=options.max_concurrency,
        max_restarts=UNLIMITED if options.restart else 0,
        lifetime="detached" if options.detached else None,
        enable_task_events=False,  # Ray would keep a record of each call
    )
    return ActorHandle(remote_class.remote(*args, **kwargs))


def gather(calls: Sequence[RemoteCall[T]], timeout: float | None = None) -> list[T]:
    """Return the results of all the calls, or raise as soon as one fails."""
    return ray.get([call.object_ref for call in calls], timeout=timeout)


def first_result(calls: Sequence[RemoteCall[T]]) -> T:
    """Return the result of the call that ends first, or raise its error."""
    (first,), _ = ray.wait([call.object_ref for call in calls])
    return ray.get(first)


def wait(calls: Sequence[RemoteCall[object]], timeout: float) -> None:
    """Wait until every call has ended or the time is up. Never raises a call's error."""
    if calls:
        ray.wait([call.object_ref for call in calls], num_returns=len(calls), timeout=timeout)


def describe_error(error: BaseException) -> str:
    """Return one line for the user on why a call failed, without Ray's traceback."""
    if not isinstance(error, RayError):
        return summary(error)
    cause = getattr(error, "cause", None)
    if isinstance(cause, UserError):
        return str(cause)
    return summary(cause) if cause else "its process ended; is there enough memory?"
