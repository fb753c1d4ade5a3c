"""Every use of Ray's private API. tests/unit/actors/test_ray_private.py fails if one has moved.

Ray reads some of its settings on import, so this module imports it only inside functions.
"""

from collections.abc import Callable
from typing import Any

from actors.cluster.resources import Resources


def available_resources_per_node() -> dict[str, Resources]:
    from ray._private import state

    return state.available_resources_per_node()


def daemon_ids() -> dict[str, int]:
    """Return the ids of the processes that `ray.init` has started, by their type."""
    from ray._private import worker

    started = worker._global_node.all_processes.items() if worker._global_node else ()
    return {name: info.process.pid for name, (info, *_) in started}


def is_node_alive(node_id: str, timeout: float) -> bool:
    """Ask the GCS. Unlike `ray.nodes`, this raises a RayError if that does not answer in time."""
    import ray
    from ray._private import worker

    gcs = worker.global_worker.gcs_client
    (is_alive,) = gcs.check_alive([ray.NodeID.from_hex(node_id)], timeout=timeout)
    return is_alive


def keep_sigterm_handler() -> None:
    """Keep `ray.init` from replacing the process's handler."""
    from ray._private import utils

    _replace(utils, "set_sigterm_handler", _do_nothing)


def redirect_actor_output(on_line: Callable[[str], object]) -> None:
    """Pass on each line that an actor writes. Ray would add a prefix, and drop similar lines."""
    from ray._private import worker

    def relay(batch: dict[str, Any], ignore_prefix: bool) -> None:
        for line in filter(str.strip, batch["lines"]):
            on_line(line)

    _replace(worker, "print_to_stdstream", relay)


def silence_worker_errors() -> None:
    from ray._private import worker

    _replace(worker, "_worker_logs_enabled", False)


def start_only_vital_daemons() -> None:
    """Have `ray.init` leave out what a cluster of one node does not need."""
    from ray._private import node, utils

    # With Ray's extras installed, its agents would collect metrics, and serve them on open ports.
    _replace(utils, "get_dashboard_dependency_error", ImportError)
    # One node needs no autoscaler, and without a dashboard Ray's API server only gathers usage
    # statistics. Each would be another process, and `init` would wait for the second.
    _replace(node.Node, "start_monitor", _do_nothing)
    _replace(node.Node, "start_api_server", _do_nothing)


def _replace(owner: object, name: str, value: object) -> None:
    """Set an attribute that has to exist, since Ray would not notice a new one."""
    getattr(owner, name)
    setattr(owner, name, value)


def _do_nothing(*args: object, **kwargs: object) -> None:
    """Stand in for one of Ray's functions."""
