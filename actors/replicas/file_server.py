"""Gives other nodes access to the files on the command's node, since they share no disk."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import methodcaller
from typing import Any, TypeVar, cast

from ray.exceptions import RayTaskError

from actors.rpc import ActorHandle, RemoteCall
from datastore.traces.features import Features, FeatureStore
from serving.models.draft.drafter import DrafterSpec
from serving.models.loader.checkpoint import Checkpoint, Part
from serving.ops.quant.matrix import Matrix
from training.state_store import TrainerStateStore

Store = TypeVar("Store", FeatureStore, TrainerStateStore)
T = TypeVar("T")


class FileServer:
    """The part of an actor that reads and writes its node's files for other nodes."""

    def __init__(self, features: Features, state_store: TrainerStateStore) -> None:
        self._stores = {FeatureStore: features, TrainerStateStore: state_store}

    def call_store(self, store_class: type, call: Callable[[Any], object]) -> object:
        return call(self._stores[store_class])

    def read_tensor(self, checkpoint: Checkpoint, name: str, part: Part) -> Matrix:
        return checkpoint.read(name, part)


def remote_store(server: ActorHandle[FileServer], store_class: type[Store]) -> Store:
    """Return a proxy that runs each method on the server's store of this class.

    The proxy has the store's type, so its users' calls are checked like local ones.
    """
    return cast(Store, _StoreProxy(server, store_class))


def with_remote_weights(drafter_spec: DrafterSpec, server: ActorHandle[FileServer]) -> DrafterSpec:
    """Return a spec whose checkpoints read their tensors through the server.

    A node that has the same weights at the same path still reads its own.
    """
    reader = partial(_read_tensor, server)
    target = replace(drafter_spec.target, remote_reader=reader)
    small = replace(drafter_spec.small, remote_reader=reader) if drafter_spec.small else None
    sibling = replace(drafter_spec.sibling, remote_reader=reader) if drafter_spec.sibling else None
    return replace(drafter_spec, target=target, small=small, sibling=sibling)


class _StoreProxy:
    def __init__(self, server: ActorHandle[FileServer], store_class: type) -> None:
        self._server = server
        self._store_class = store_class

    def __getattr__(self, name: str) -> Callable[..., object]:
        if name.startswith("_"):  # pickle looks for its hooks before there are any attributes
            raise AttributeError(name)

        def method(*args: object, **kwargs: object) -> object:
            call = methodcaller(name, *args, **kwargs)
            return _local_result(self._server.call(FileServer.call_store, self._store_class, call))

        return method


def _read_tensor(
    server: ActorHandle[FileServer], checkpoint: Checkpoint, name: str, part: Part
) -> Matrix:
    return _local_result(server.call(FileServer.read_tensor, checkpoint, name, part))


def _local_result(call: RemoteCall[T]) -> T:
    """Return the call's result, or raise the error that a local call would have."""
    try:
        return call.result()
    except RayTaskError as error:
        raise error.cause from None
