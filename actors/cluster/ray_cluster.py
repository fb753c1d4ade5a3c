"""Starts a private Ray that stays on loopback, or joins an existing cluster.

Ray reads some of its settings on import, so this module imports it only inside functions.
"""

import json
import logging
import os
import secrets
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from actors.cluster import ray_private
from actors.cluster.processes import kill_all, with_descendants
from actors.cluster.resources import Resources
from conf import logs
from conf.errors import UserError

OBJECT_STORE_BYTES = 1 << 30  # a limit, not an allocation; the largest object is a drafter
JOB_CONFIG_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # set for the command of a Ray job
NICENESS_VARIABLE = "RAY_worker_niceness"
PRIVATE_ENVIRONMENT = {
    # Otherwise Ray finds its address by opening a socket towards a public resolver, and listens
    # there. It reads this on import.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Ray would kill the engine when other programs fill the machine's memory.
    "RAY_memory_monitor_refresh_ms": "0",
    # The raylet's first try at its own object store comes too early, and Ray would wait a second.
    "RAY_raylet_client_connect_timeout_milliseconds": "50",
    "RAY_raylet_client_num_connect_attempts": "200",
    "RAY_preload_python_modules": "actors.cluster.worker_preload",
    # glibc gives each of an actor's threads a heap, and each would keep room for a whole drafter.
    "MALLOC_ARENA_MAX": "2",
}


class FreeResources(NamedTuple):
    nodes: dict[str, Resources]  # by node id
    here: str  # the id of the caller's node


def outside_address(configured: str | None) -> str | None:
    """Return the address of the cluster to join, or None to start a private Ray.

    Unless another is configured, a Ray job joins the cluster that it was submitted to.
    """
    if configured:
        return configured
    return os.environ.get("RAY_ADDRESS") if JOB_CONFIG_VARIABLE in os.environ else None


def free_resources(address: str | None) -> FreeResources:
    """Return what is free on each node. A private Ray is not started for this."""
    if address is None:
        return FreeResources({"local": _local_resources()}, "local")
    with ray_cluster(address):
        import ray

        nodes = ray_private.available_resources_per_node()
        return FreeResources(nodes, ray.get_runtime_context().get_node_id())


@contextmanager
def ray_cluster(address: str | None) -> Iterator[None]:
    """Connect this process to the cluster at the address, or else to a new private Ray."""
    # Not under home, nor TMPDIR, as a socket's path is limited to 107 bytes.
    with tempfile.TemporaryDirectory(prefix="draftloop-", dir="/tmp") as folder:
        if address is None:
            if "ray" in sys.modules and not PRIVATE_ENVIRONMENT.items() <= os.environ.items():
                raise RuntimeError("ray was imported before it could be kept on loopback")
            os.environ.update(PRIVATE_ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex(32))
            # At Ray's own 15, any other busy program would leave the engine 3% of a core.
            os.environ.setdefault(NICENESS_VARIABLE, "0")
        import ray

        ray_private.keep_sigterm_handler()
        ray_private.redirect_actor_output(logs.relay)
        try:
            # Workers put the working folder first on their path, where a user's pipeline.py would
            # shadow ours.
            with chdir(folder):
                if address:
                    _join(address)
                else:
                    _start_private(Path(folder))
            yield
        finally:
            processes = with_descendants(private_daemons().values())
            ray.shutdown(wait_for_processes=True)
            kill_all(processes)  # a raylet that had hung has not ended its children


def private_daemons() -> dict[str, psutil.Process]:
    """Return the processes of a private Ray by their type. Another's cluster has none here."""
    daemons = {}
    for name, pid in ray_private.daemon_ids().items():
        with suppress(psutil.NoSuchProcess):
            daemons[name] = psutil.Process(pid)
    return daemons


def _local_resources() -> Resources:
    import torch

    from serving.ops.select import usable_cores

    return {"CPU": usable_cores(), "GPU": torch.cuda.device_count()}


def _join(address: str) -> None:
    import ray

    if JOB_CONFIG_VARIABLE in os.environ:
        # The job's working folder is for the command. In a worker it could shadow our modules.
        job_config = json.loads(os.environ[JOB_CONFIG_VARIABLE])
        job_config["runtime_env"].pop("working_dir", None)
        os.environ[JOB_CONFIG_VARIABLE] = json.dumps(job_config)
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise UserError(f"cannot join the Ray cluster at {address}: {error}") from None


@contextmanager
def _defer_signals() -> Iterator[None]:
    """Hold back SIGINT and SIGTERM until the end of the block.

    Starting Ray forks, and an exception raised inside one of Python's fork hooks would be lost.
    """
    received: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


@_defer_signals()
def _start_private(folder: Path) -> None:
    import ray

    # Even with usage statistics off, Ray asks cloud metadata addresses where it is running,
    # unless it finds this file in its HOME.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    ray_private.start_only_vital_daemons()
    user_home = str(Path.home())
    os.environ["HOME"] = str(folder)
    try:
        ray.init(
            "local",
            num_cpus=2,  # how many workers start early; our actors set their own threads
            num_gpus=_local_resources()["GPU"],
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.ERROR,
            _temp_dir=str(folder / "ray"),
        )
    finally:
        os.environ["HOME"] = user_home
