"""Where actors run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import ray
from ray.util import placement_group, remove_placement_group
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from actors.cluster.resources import ResourcePlan, Resources

Place = dict[str, Any]  # an actor's options


def here() -> Place:
    node = ray.get_runtime_context().get_node_id()
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def for_trainer(layout: ResourcePlan) -> Place:
    return ({} if layout.anywhere and layout.trainer else here()) | _reserving(layout.trainer)


def for_rank(layout: ResourcePlan, group: Any, rank: int) -> Place:
    strategy = PlacementGroupSchedulingStrategy(group, rank)
    return {"scheduling_strategy": strategy, **_reserving(layout.rank)}


def _reserving(resources: Resources) -> Place:
    return {"num_cpus": resources.get("CPU", 0), "num_gpus": resources.get("GPU", 0)}


def bundles(layout: ResourcePlan) -> tuple[list[Resources], list[dict[str, str]] | None]:
    """Of one engine's placement group, with the labels of the nodes that they may be on."""
    label = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return [layout.rank] * layout.ranks, None if layout.anywhere else [label] * layout.ranks


@contextmanager
def reserve(layout: ResourcePlan) -> Iterator[Any]:
    resources, labels = bundles(layout)
    group = placement_group(resources, "PACK", bundle_label_selector=labels)
    try:
        yield group
    finally:
        remove_placement_group(group)


def spawn(
    actor: type, place: Place, *arguments: Any, threads: int = 16, restarted: bool = False
) -> Any:
    """It ends with the process that spawned it. With one thread, calls keep order."""
    options = {"max_concurrency": threads, "max_restarts": -1 if restarted else 0, **place}
    options["enable_task_events"] = False  # Ray would keep a record of each call
    return ray.remote(actor).options(**options).remote(*arguments)


def use_rays_network() -> None:
    """For gloo and NCCL, which would go by the host's name. In a private Ray this is loopback."""
    own = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == own for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
