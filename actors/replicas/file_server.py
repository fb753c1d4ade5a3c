"""Lends the files of the command's node to the other nodes, since they share no disk."""

from dataclasses import replace
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayTaskError

from serving.models.draft.drafter import DrafterSpec
from serving.models.loader.checkpoint import Checkpoint


class FileServer:
    """The part of an actor that runs calls for a `Remote`."""

    def __init__(self, **parts: Any) -> None:
        self._lent = parts | {"checkpoint": Checkpoint}

    def use(self, part: str, method: str, *arguments: Any) -> Any:
        return getattr(self._lent[part], method)(*arguments)


class Remote:
    """Stands in for one of a depot's parts."""

    def __init__(self, depot: Any, part: str) -> None:
        self._depot, self._part = depot, part

    def __getattr__(self, method: str) -> Any:
        if method.startswith("_"):
            raise AttributeError(method)
        return partial(self._call, method)

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return ray.get(self._depot.use.remote(self._part, method, *arguments))
        except RayTaskError as error:
            raise error.cause from None


def lend(drafter_spec: DrafterSpec, depot: Any) -> DrafterSpec:
    """A node that has the same weights at the same path reads its own."""
    remote_reader, small = Remote(depot, "checkpoint").tensor, drafter_spec.small
    return replace(
        drafter_spec,
        target=replace(drafter_spec.target, remote_reader=remote_reader),
        small=small and replace(small, remote_reader=remote_reader),
    )
