"""Starts a private Ray that stays on loopback, or joins an existing cluster."""

import json
import logging
import os
import secrets
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

from actors.cluster.resources import Resources
from conf.errors import UserError

OBJECT_STORE_BYTES = 1 << 30  # a limit, not an allocation; the largest object is a drafter
JOB = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # set for the command of a Ray job
PRIVATE = {
    # Otherwise Ray finds its address by opening a socket towards a public resolver, and listens
    # there. It reads this on import.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Ray would kill the engine when other programs fill the machine's memory.
    "RAY_memory_monitor_refresh_ms": "0",
    # glibc gives each of an actor's threads a heap, and each would keep room for a whole drafter.
    "MALLOC_ARENA_MAX": "2",
}


def outside_address(configured: str | None) -> str | None:
    """A Ray job runs on the cluster that it was submitted to."""
    return configured or (os.environ.get("RAY_ADDRESS") if JOB in os.environ else None)


def free_resources(address: str | None) -> tuple[dict[str, Resources], str]:
    """Of each node, and which of them this is. A private Ray need not be started to know."""
    if address is None:
        import torch

        from serving.ops.select import usable_cores

        return {"": {"CPU": usable_cores(), "GPU": torch.cuda.device_count()}}, ""
    with ray_cluster(address):
        import ray

        return (
            ray._private.state.available_resources_per_node(),
            ray.get_runtime_context().get_node_id(),
        )


@contextmanager
def ray_cluster(address: str | None) -> Iterator[None]:
    # Not under home, nor TMPDIR, as a socket's path is limited to 107 bytes.
    with tempfile.TemporaryDirectory(prefix="draftloop-", dir="/tmp") as private:
        if address is None:
            if "ray" in sys.modules and not PRIVATE.items() <= os.environ.items():
                raise RuntimeError("ray was imported before it could be kept on loopback")
            os.environ.update(PRIVATE, RAY_AUTH_TOKEN=secrets.token_hex(32))
        import ray

        ray._private.utils.set_sigterm_handler = lambda handler: None  # the command has its own
        try:
            # Workers put this folder first on their path, where a user's pipeline.py would
            # shadow ours.
            with chdir(private):
                _join(address) if address else _start(Path(private))
            yield
        finally:
            ray.shutdown(wait_for_processes=True)


def _join(address: str) -> None:
    import ray

    if JOB in os.environ:  # its working folder is for the command, and could shadow our modules
        job = json.loads(os.environ[JOB])
        job["runtime_env"].pop("working_dir", None)
        os.environ[JOB] = json.dumps(job)
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise UserError(f"cannot join the Ray cluster at {address}: {error}") from None


@contextmanager
def _signals_held() -> Iterator[None]:
    """Until the end of the block. Raised in one of Python's hooks for a fork, one would be lost."""
    held: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM)
    before = [signal.signal(number, lambda number, _: held.append(number)) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
        if held:
            signal.raise_signal(held[0])


@_signals_held()
def _start(private: Path) -> None:
    import ray

    # Even with usage statistics off, Ray asks cloud metadata addresses where it is running,
    # unless it finds this file in its HOME.
    (private / "ray_bootstrap_config.yaml").write_text("{}")
    # With Ray's extras installed, its agents would collect metrics, and serve them on open ports.
    ray._private.utils.get_dashboard_dependency_error = ImportError
    real_home, os.environ["HOME"] = str(Path.home()), str(private)
    try:
        ray.init(
            "local",
            num_cpus=2,  # how many workers start early; our actors set their own threads
            num_gpus=free_resources(None)[0][""]["GPU"],
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.ERROR,
            _temp_dir=str(private / "ray"),
        )
    finally:
        os.environ["HOME"] = real_home
