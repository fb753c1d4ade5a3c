"""How a server starts and ends: signals, missing services, and services that are not its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from datastore.traces.redis_server import private_redis
from datastore.traces.redis_stream import connect
from tests.support.servers import TIMEOUT, Server, alive, draftloop, environment, wait_for

pytestmark = pytest.mark.long

HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}
USERS_MODULES = [
    "pipeline.py",
    "conf.py",
    "actors.py",
    "training/__init__.py",
    "serving/__init__.py",
]
# Runs a Ray on loopback until its input closes, and prints how to join it.
EXISTING_RAY = """
import os, sys
from actors.cluster.ray_cluster import ray_cluster
with ray_cluster(None):
    import ray
    print(ray.get_runtime_context().gcs_address, os.environ["RAY_AUTH_TOKEN"], flush=True)
    sys.stdin.read()
"""


def test_it_serves_without_redis_beside_a_users_modules_and_ends_on_ctrl_c_or_a_kill(
    tiny_bigram, tmp_path
):
    for name in USERS_MODULES:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("raise SystemExit('the wrong module was imported')")
    home = tmp_path / "home"
    without_redis = {"PATH": str(Path(sys.executable).parent)}
    with Server(tiny_bigram, home, env=without_redis) as server:
        assert server.chat(HI)
        wait_for(lambda: server.status()["traces"]["stored"] == 1, 30, "the trace")
        server.wait_for_idle_trainer()
        assert server.actor("EngineActor").nice() == os.nice(0)
        second = draftloop("serve", f"model={tiny_bigram}", f"home={home}", "port=0")
        assert second.returncode == 1
        (message,) = second.stderr.splitlines()
        assert "in use" in message
        assert server.stop(ctrl_c=True) == 0
    assert "embedded SQLite store" in server.log
    assert "Traceback" not in server.log

    with Server(tiny_bigram, home) as server:  # Redis is on the path again
        assert server.status()["traces"]["stored"] == 1
        server.wait_for_idle_trainer(1)
        children = server.children()
        agents = [server.actor(name) for name in ("DashboardAgent", "RuntimeEnvAgent")]
        server.process.kill()
        wait_for(lambda: set(alive(children)) <= set(agents), 30, "the orphans to end")
        for agent in alive(agents):  # Ray's agents take a minute to notice
            agent.kill()
    assert json.loads((home / "home.json").read_text())["store"] == "sqlite"


def test_a_signal_during_start_up_leaves_no_process(tiny_bigram, tmp_path):
    server = Server(tiny_bigram, tmp_path / "home")
    wait_for(lambda: len(server.children()) > 2, TIMEOUT, "Ray to begin starting")
    server.stop()
    assert "Traceback" not in server.log


def test_existing_ray_redis_and_mlflow_are_used_and_left_running(tiny_bigram, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([sys.executable, "-c", EXISTING_RAY], env=environment(), **pipes) as ray,
        private_redis(tmp_path / "redis") as url,
    ):
        address, token = ray.stdout.readline().split()
        env = {"RAY_AUTH_TOKEN": token, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        services = [f"ray.address={address}", f"redis.url={url}", "mlflow.uri=sqlite:///outside.db"]
        with Server(tiny_bigram, tmp_path / "home", *services, env=env) as server:
            assert server.chat(HI)
            server.wait_for_idle_trainer()
            assert not server.children()
        assert ray.poll() is None
        assert len(list(connect(url).scan_iter(_type="stream"))) == 2
    assert (tmp_path / "outside.db").exists()
    assert not (tmp_path / "home" / "mlflow" / "mlflow.db").exists()
