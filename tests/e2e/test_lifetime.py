import json
import subprocess
import sys
from pathlib import Path

import pytest

from datastore.traces.redis_server import private_redis
from datastore.traces.redis_stream import connect
from tests.support.servers import Server, alive, draftloop, environment, wait_for

HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}


@pytest.mark.long
def test_without_redis_beside_a_users_own_modules_until_ctrl_c(tiny_chat, tmp_path):
    for name in (
        "pipeline.py",
        "conf.py",
        "actors.py",
        "training/__init__.py",
        "serving/__init__.py",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("raise SystemExit('the wrong module was imported')")
    home = tmp_path / "home"
    with Server(tiny_chat, home, env={"PATH": str(Path(sys.executable).parent)}) as server:
        assert server.chat(HI)
        wait_for(lambda: server.status()["traces"]["stored"] == 1, 10, "the trace")
        wait_for(lambda: server.status()["trainer"]["state"] == "waiting", 60, "the trainer")
        second = draftloop("serve", f"model={tiny_chat}", f"home={home}", "port=0")
        assert (second.returncode, second.stderr.count("\n")) == (1, 1)
        assert "in use" in second.stderr
        assert server.stop(ctrl_c=True) == 0
    assert "embedded SQLite store" in server.log
    assert "Traceback" not in server.log

    with Server(tiny_chat, home) as server:  # Redis is on the path again
        assert server.status()["traces"]["stored"] == 1
        family = server.children()
        agents = [server.actor(name) for name in ("DashboardAgent", "RuntimeEnvAgent")]
        server.process.kill()
        wait_for(lambda: set(alive(family)) <= set(agents), 30, "the orphans to end")
        for agent in alive(agents):  # Ray's agents take a minute to notice
            agent.kill()
    assert json.loads((home / "home.json").read_text())["store"] == "sqlite"


def test_a_signal_during_start_up_leaves_nothing(tiny_chat, tmp_path):
    server = Server(tiny_chat, tmp_path / "home")
    wait_for(lambda: len(server.children()) > 2, 120, "Ray to begin starting")
    server.stop()
    assert "Traceback" not in server.log


CLUSTER = """
import os, sys
from actors.cluster.ray_cluster import ray_cluster
with ray_cluster(None):
    import ray
    print(ray.get_runtime_context().gcs_address, os.environ["RAY_AUTH_TOKEN"], flush=True)
    sys.stdin.read()
"""


@pytest.mark.long
def test_existing_ray_redis_and_mlflow_are_used_and_left_running(tiny_chat, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([sys.executable, "-c", CLUSTER], env=environment(), **pipes) as cluster,
        private_redis(tmp_path / "redis") as url,
    ):
        address, token = cluster.stdout.readline().split()
        env = {"RAY_AUTH_TOKEN": token, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        uri = "sqlite:///outside.db"
        services = [f"ray.address={address}", f"redis.url={url}", f"mlflow.uri={uri}"]
        with Server(tiny_chat, tmp_path / "home", *services, env=env) as server:
            assert server.chat(HI)
            wait_for(lambda: server.status()["trainer"]["state"] == "waiting", 60, "the trainer")
            assert not server.children()
        assert cluster.poll() is None
        assert len(list(connect(url).scan_iter(_type="stream"))) == 2
    assert (tmp_path / "outside.db").exists()
    assert not (tmp_path / "home" / "mlflow" / "mlflow.db").exists()
