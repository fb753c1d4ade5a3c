"""Runs MLflow's UI on loopback, and opens it on the training curves."""

import os
import subprocess
import sys
import time
import webbrowser
from contextlib import suppress

import psutil

from actors.cluster.processes import kill_all, with_descendants
from conf.errors import UserError, redact
from conf.schema import Config, is_tracking_server
from datastore.registry.model_registry import MLFLOW_ENVIRONMENT, Registry
from pipeline.launch.port import reserve_port

POLL_SECONDS = 0.2


def show_curves(registry: Registry, config: Config) -> None:
    """Open the newest training run. Unless MLflow is a server already, serve it until Ctrl-C."""
    page = registry.curves_page()
    if page is None:
        raise UserError("nothing has been trained yet, so there are no curves")
    if is_tracking_server(registry.uri):
        _open(redact(registry.uri).replace("***", "").rstrip("/") + page)
        return
    wanted_port = 0 if config.port == Config.port else config.port  # that one is the server's
    with reserve_port("127.0.0.1", wanted_port) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--workers=1", f"--port={port}"]
    settings = {
        "MLFLOW_BACKEND_STORE_URI": registry.uri,  # not an argument, as it may hold a password
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    server = psutil.Popen(
        [*command, "--host=127.0.0.1", "--uvicorn-opts=--log-level warning"],
        env=os.environ | MLFLOW_ENVIRONMENT | settings,
        stdout=subprocess.DEVNULL,
        process_group=0,
    )
    try:
        with suppress(KeyboardInterrupt):
            _wait_until_ready(server, f"http://127.0.0.1:{port}")
            _open(f"http://127.0.0.1:{port}{page}")
            server.wait()
    finally:
        kill_all(with_descendants([server]))


def _wait_until_ready(server: psutil.Popen, url: str) -> None:
    import httpx  # `drafters list` need not wait for it

    while server.poll() is None:
        with suppress(httpx.TransportError):
            httpx.get(f"{url}/health", trust_env=False)
            return
        time.sleep(POLL_SECONDS)
    raise UserError("MLflow's server has ended")


def _open(url: str) -> None:
    print(f"The curves are at {url}", flush=True)
    if os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"):
        webbrowser.open(url)
