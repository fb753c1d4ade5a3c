"""Turns a resource plan into Ray's actor options and placement groups."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import ray
from ray.util import placement_group, remove_placement_group
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from actors.cluster.resources import ResourcePlan, Resources
from actors.rpc import ActorOptions


class Bundles(NamedTuple):
    """The bundles of one engine's placement group: one for each rank."""

    resources: list[Resources]
    label_selectors: list[dict[str, str]] | None  # None allows any node
    strategy: str


def here() -> ActorOptions:
    """Place an actor on the caller's node, and reserve nothing for it."""
    node = ray.get_runtime_context().get_node_id()
    return ActorOptions(NodeAffinitySchedulingStrategy(node, soft=False))


def dealt_to_nodes(number: int) -> ActorOptions:
    """Deal actors out to the living nodes by their numbers, starting with the caller's node."""
    own = ray.get_runtime_context().get_node_id()
    others = sorted({node["NodeID"] for node in ray.nodes() if node["Alive"]} - {own})
    nodes = [own, *others]
    return ActorOptions(NodeAffinitySchedulingStrategy(nodes[number % len(nodes)], soft=False))


def for_trainer(plan: ResourcePlan) -> ActorOptions:
    """Place a training worker. One that reserves nothing stays on the caller's node."""
    options = ActorOptions() if plan.anywhere and plan.trainer else here()
    return _with_resources(options, plan.trainer)


def for_rank(plan: ResourcePlan, group: PlacementGroup, rank: int) -> ActorOptions:
    """Place a rank in its bundle of the engine's placement group."""
    options = ActorOptions(PlacementGroupSchedulingStrategy(group, rank))
    return _with_resources(options, plan.rank)


def engine_bundles(plan: ResourcePlan) -> Bundles:
    this_node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return Bundles(
        [plan.rank] * plan.ranks,
        None if plan.anywhere else [this_node] * plan.ranks,
        "STRICT_PACK" if plan.ranks_fit_one_node else "PACK",  # PACK may split what would fit
    )


@contextmanager
def reserve(plan: ResourcePlan) -> Iterator[PlacementGroup]:
    """Hold a placement group for one engine."""
    bundles = engine_bundles(plan)
    group = placement_group(
        bundles.resources, bundles.strategy, bundle_label_selector=bundles.label_selectors
    )
    try:
        yield group
    finally:
        remove_placement_group(group)


def _with_resources(options: ActorOptions, resources: Resources) -> ActorOptions:
    return replace(options, num_cpus=resources.get("CPU", 0), num_gpus=resources.get("GPU", 0))
