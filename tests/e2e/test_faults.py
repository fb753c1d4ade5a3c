"""One server, whose parts are killed, frozen and starved of disk in turn while requests run."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from tests.support.cluster import PASSWORD, MlflowServer
from tests.support.servers import (
    QUICK_TINY,
    TIMEOUT,
    UNTUNED,
    Server,
    chat_requests,
    free_port,
    steady_traffic,
    wait_for,
)

pytestmark = pytest.mark.long

TRAIN_SET = chat_requests(32)
ENDLESS = {"prompt": "a", "n": 128, "max_tokens": 1000, "ignore_eos": True, "learn": False}
DISK_MB = 100


def on_small_disk(folder):
    """Return a prefix for a command, which mounts a small disk that only the command can see."""
    as_root = ["--map-root-user"] if os.getuid() else []
    script = f'mkdir "$0" && mount -t tmpfs -o size={DISK_MB}m none "$0" && exec "$@"'
    return ["unshare", "--mount", *as_root, "sh", "-c", script, folder]


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    mlflow = MlflowServer(tmp_path_factory.mktemp("mlflow"), free_port())
    try:
        mlflow.wait_until_ready()
        yield mlflow
    finally:
        mlflow.process.kill()


@pytest.fixture(scope="module")
def server(tiny_bigram, mlflow, tmp_path_factory):
    """A server that has learned a drafter. Its `plain` has the train set's texts."""
    home = tmp_path_factory.mktemp("faults") / "home"
    options = [*QUICK_TINY, UNTUNED, "engine.stuck_seconds=8", "api.drain_seconds=4"]
    options.append("train.stuck_seconds=25")  # more than a slow machine takes to import DeepSpeed
    options.append(f"mlflow.uri={mlflow.url.replace('//', f'//me:{PASSWORD}@')}")
    env = {"MLFLOW_HTTP_REQUEST_TIMEOUT": "3"}
    with Server(tiny_bigram, home, *options, prefix=on_small_disk(home), env=env) as server:
        server.plain = server.chat_at_once(TRAIN_SET, speculation=False)
        server.wait_for_promotion()
        yield server
    assert PASSWORD not in server.log
    assert "Traceback" not in server.log


def background_traffic(server):
    return steady_traffic(server.chat, TRAIN_SET, server.plain, pause=0.3)


def wait_for_error(server, part, health=200):
    """Wait until the status and the metrics show a part as failing, and return its error."""
    error = wait_for(lambda: server.status()["parts"][part], 60, f"an error of the {part}")
    assert PASSWORD not in error
    assert f'part="{part}"}} 0.0' in server.http.get("/metrics").text
    assert server.http.get("/health").status_code == health
    return error


def wait_until_learning_resumes(server):
    def status_if_well():
        status = server.status()
        is_well = status["traces"]["stored"] and not any(status["parts"].values())
        return status if is_well else None

    before = wait_for(status_if_well, TIMEOUT, "every part to be well")

    def has_learned():
        now = status_if_well()
        return (
            now
            and now["traces"]["stored"] > before["traces"]["stored"]
            and now["trainer"]["steps"] > before["trainer"]["steps"]
        )

    wait_for(has_learned, TIMEOUT, "more traces and more training")


def test_serving_goes_on_while_mlflow_redis_and_the_trainer_hang(server, mlflow):
    redis = server.actor("redis-server")
    restarts = server.status()["trainer"]["restarts"]
    with background_traffic(server):
        mlflow.process.suspend()
        redis.suspend()
        assert "timeout" in wait_for_error(server, "registry").lower()
        wait_for_error(server, "traces")
        server.actor("TrainerActor").suspend()
        mlflow.process.resume()
        redis.resume()
        assert "does not answer" in wait_for_error(server, "trainer")
        wait_until_learning_resumes(server)
    assert server.status()["trainer"]["restarts"] > restarts


def test_serving_goes_on_while_the_disk_is_full(server):
    filler = Path(f"/proc/{server.process.pid}/root{server.home}/filler")
    dropped = server.status()["traces"]["dropped"]
    with background_traffic(server):
        with pytest.raises(OSError, match="No space"):
            filler.write_bytes(bytes((DISK_MB + 1) << 20))
        assert "No space" in wait_for_error(server, "traces")
        assert "No space" in wait_for_error(server, "home")
        filler.unlink()
        wait_until_learning_resumes(server)
    assert server.status()["traces"]["dropped"] > dropped


@contextmanager
def engine_fails_mid_stream(server):
    """Yield the engine's process during a stream, for the block to break.

    Then check that only that stream fails, and that a new engine has all that the old one had.
    """
    before = server.status()
    with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as reply:
        lines = reply.iter_lines()
        next(lines)
        yield server.actor("EngineActor")
        with background_traffic(server):
            assert "engine" in wait_for_error(server, "engine", health=503)
            *_, last, done = filter(None, lines)
    assert "being restarted" in json.loads(last.removeprefix("data: "))["error"]["message"]
    assert done == "data: [DONE]"
    after = server.status()
    assert after["engine"]["restarts"] == before["engine"]["restarts"] + 1
    assert after["drafter"]["version"] >= before["drafter"]["version"]
    assert after["index"]["tokens"]
    assert server.is_healthy()
    wait_for(lambda: not server.status()["parts"]["registry"], 30, "the drafter to be up to date")


def test_a_dead_engine_is_replaced_and_only_its_own_requests_fail(server):
    with engine_fails_mid_stream(server) as engine:
        engine.kill()


def test_a_frozen_engine_holds_up_no_status_and_is_replaced(server):
    """The server reports a frozen engine after half of `engine.stuck_seconds`.

    So a status that had waited for the engine would hold that report, and not just its figures.
    """
    with engine_fails_mid_stream(server) as engine:
        engine.suspend()
        status = server.status()
        assert status["parts"]["engine"] is None
        assert status["engine"]["generated_tokens"]
        assert 'part="engine"} 1.0' in server.http.get("/metrics").text


def test_mlflow_redis_and_the_trainer_die_and_an_erasure_waits_for_them(server, mlflow):
    old_weights = list(mlflow.folder.rglob("*.safetensors"))
    assert old_weights
    with background_traffic(server), ThreadPoolExecutor() as pool:
        mlflow.process.kill()
        assert "refused" in wait_for_error(server, "registry")
        server.actor("redis-server").kill()
        server.actor("TrainerActor").kill()
        wait_for_error(server, "trainer")
        assert server.drafter_version(), "it serves on with the drafter that it had"

        erasure = pool.submit(server.http.delete, "/admin/tenants/default")
        wait_for(lambda: "registry" in wait_for_error(server, "erasure"), 60, "the traces to go")
        assert server.drafter_version() is None
        mlflow.start()
        wait_until_learning_resumes(server)
        assert erasure.result().is_success
    assert not any(file.exists() for file in old_weights)
    assert "The private Redis is being restarted" in server.log


def test_sigterm_lets_replies_finish_and_tells_those_that_cannot(server):
    engine = server.actor("EngineActor")
    with ThreadPoolExecutor() as pool, httpx.Client(trust_env=False) as new_client:
        engine.suspend()  # so that no reply can end before the signal
        short = pool.submit(server.chat, TRAIN_SET[0])
        time.sleep(0.5)  # a frozen engine cannot say that a request has arrived
        body = ENDLESS | {"top_p": 0.9}
        endless = [pool.submit(server.http.post, "/v1/completions", json=body) for _ in range(2)]
        time.sleep(0.5)
        exit_code = pool.submit(server.stop)
        with pytest.raises(httpx.TransportError):
            wait_for(lambda: not new_client.get(f"{server.url}/health"), 2, "the port to close")
        engine.resume()
        assert short.result() == server.plain[0]
        assert exit_code.result() == 0
    assert "shutting down" in endless[-1].result().json()["error"]["message"]
