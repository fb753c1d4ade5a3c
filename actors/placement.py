"""Where actors run."""

from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


def spawn(actor: type, *arguments: Any, threads: int = 16, restarted: bool = False) -> Any:
    """On this node, where the model's folder and home are. With one thread, calls keep order."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    options = {"num_cpus": 0, "max_concurrency": threads, "scheduling_strategy": here}
    options["enable_task_events"] = False  # Ray would keep a record of each call
    return ray.remote(max_restarts=-1 if restarted else 0, **options)(actor).remote(*arguments)
