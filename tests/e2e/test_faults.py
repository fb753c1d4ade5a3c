"""One server, whose parts are killed, frozen and starved of disk in turn while requests run."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from pipeline.traffic.demo_workload import demo_workload
from tests.support.cluster import Mlflow
from tests.support.servers import QUICK, UNTUNED, Server, free_port, steady_traffic, wait_for

LESSONS = [request.body | {"max_tokens": 16} for request in demo_workload(40, 2)[0]]
LONG = {"prompt": "a", "max_tokens": 250, "ignore_eos": True, "n": 64, "learn": False}
# Its home is a small disk that only it can see.
OWN_DISK = ["unshare", "--mount", *["--map-root-user"] * bool(os.getuid()), "sh", "-c"]
OWN_DISK += ['mkdir "$0" && mount -t tmpfs -o size=100m none "$0" && exec "$@"']


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    mlflow = Mlflow(tmp_path_factory.mktemp("mlflow"), free_port())
    try:
        wait_for(mlflow.answers, 120, "MLflow")
        yield mlflow
    finally:
        mlflow.process.kill()


@pytest.fixture(scope="module")
def server(parrot, mlflow, tmp_path_factory):
    home = tmp_path_factory.mktemp("faults") / "home"
    options = [*QUICK, UNTUNED, "train.share=0.5", "train.epochs=16", "train.learning_rate=0.01"]
    options += ["engine.stuck_seconds=8", "train.stuck_seconds=35", "api.drain_seconds=4"]
    options += [f"mlflow.uri={mlflow.url.replace('//', '//me:hunter2@')}", "train.vocabulary=512"]
    env = {"MLFLOW_HTTP_REQUEST_TIMEOUT": "4"}
    with Server(parrot, home, *options, prefix=[*OWN_DISK, home], env=env) as server:
        server.plain = [server.chat(body, speculation=False) for body in LESSONS]
        wait_for(lambda: server.status()["drafter"]["version"], 200, "a promotion")
        yield server
    assert "hunter2" not in server.log and "Traceback" not in server.log


def traffic(server):
    return steady_traffic(server.chat, LESSONS, server.plain, pause=0.7)


def trouble(server, part, healthy=True):
    said = wait_for(lambda: server.status()["parts"][part], 60, f"trouble with {part}")
    assert f'part="{part}"}} 0.0' in server.http.get("/metrics").text and "hunter2" not in said
    assert server.http.get("/health").status_code == (200 if healthy else 503)
    return said


def learning_resumes(server):
    def well():
        status = server.status()
        return not any(status["parts"].values()) and status["traces"]["stored"] and status

    before = wait_for(well, 150, "every part to be well")

    def gained():
        status = well() or before
        stored = status["traces"]["stored"] > before["traces"]["stored"]
        return stored and status["trainer"]["steps"] > before["trainer"]["steps"]

    wait_for(gained, 150, "more traces and more training")


def test_mlflow_redis_and_the_trainer_hang(server, mlflow):
    redis, restarts = server.actor("redis-server"), server.status()["trainer"]["restarts"]
    with traffic(server):
        mlflow.process.suspend(), redis.suspend()
        assert "timeout" in trouble(server, "registry").lower()
        trouble(server, "traces")
        server.actor("TrainerActor").suspend()
        mlflow.process.resume(), redis.resume()
        assert "does not answer" in trouble(server, "trainer")
        learning_resumes(server)
    assert server.status()["trainer"]["restarts"] > restarts


def test_the_disk_fills(server):
    filler = Path(f"/proc/{server.process.pid}/root{server.home}/filler")
    dropped = server.status()["traces"]["dropped"]
    with traffic(server):
        with pytest.raises(OSError, match="No space"):
            filler.write_bytes(bytes(101 << 20))
        assert "No space" in trouble(server, "traces")
        assert "No space" in trouble(server, "home")
        filler.unlink()
        learning_resumes(server)
    assert server.status()["traces"]["dropped"] > dropped


@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_the_engine_is_replaced_and_only_its_own_requests_fail(server, fault):
    before, engine = server.status(), server.actor("EngineActor")
    with server.http.stream("POST", "/v1/completions", json=LONG | {"stream": True}) as reply:
        next(lines := reply.iter_lines())
        getattr(engine, fault)()
        with traffic(server):
            # A status that is asked for before the fault is noticed waits for the next engine.
            wait_for(lambda: server.http.get("/health").status_code == 503, 60, "/health to fail")
            assert "engine" in trouble(server, "engine", healthy=False)
            *_, last, done = filter(None, lines)
    assert "being restarted" in json.loads(last[5:])["error"]["message"] and done == "data: [DONE]"
    after = server.status()
    assert after["engine"]["restarts"] == before["engine"]["restarts"] + 1
    assert after["drafter"]["version"] >= before["drafter"]["version"] and after["index"]["tokens"]
    assert server.http.get("/health").status_code == 200
    wait_for(lambda: not server.status()["parts"]["registry"], 30, "the drafter to be up to date")


def test_mlflow_redis_and_the_trainer_die_and_an_erasure_waits_for_them(server, mlflow):
    old = list(mlflow.folder.rglob("*.safetensors"))
    with traffic(server), ThreadPoolExecutor() as pool:
        mlflow.process.kill()
        assert "refused" in trouble(server, "registry")
        server.actor("redis-server").kill(), server.actor("TrainerActor").kill()
        trouble(server, "trainer")
        assert server.status()["drafter"]["version"], "it serves on with the drafter that it had"
        erasure = pool.submit(server.http.delete, "/admin/tenants/default")
        wait_for(lambda: "registry" in trouble(server, "erasure"), 60, "the traces to be erased")
        assert server.status()["drafter"]["version"] is None
        mlflow.start()
        learning_resumes(server)
        assert erasure.result().is_success
    assert old and not any(file.exists() for file in old)
    assert "The private Redis is being restarted" in server.log


def test_sigterm_lets_replies_finish_and_tells_those_that_cannot(server):
    long = LONG | {"n": 128, "top_p": 0.9}
    with ThreadPoolExecutor() as pool, httpx.Client(trust_env=False) as other:
        engine = server.actor("EngineActor")
        engine.suspend()  # so that no reply can end before the signal
        short = pool.submit(server.chat, LESSONS[0])
        time.sleep(0.5)
        endless = [pool.submit(server.http.post, "/v1/completions", json=long) for _ in range(2)]
        time.sleep(0.5)
        stopped = pool.submit(server.stop)
        with pytest.raises(httpx.TransportError):
            wait_for(lambda: not other.get(f"{server.url}/health"), 2, "the port to close")
        engine.resume()
        assert (short.result(), stopped.result()) == (server.plain[0], 0)
    assert "shutting down" in endless[-1].result().json()["error"]["message"]
