"""Two front ends and their controller, with a stub replica. tests/e2e runs them on Ray."""

import asyncio
import pickle
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from actors import private_tcp
from actors.front_ends import client as client_module
from actors.front_ends import controller as controller_module
from actors.front_ends.controller import Controller
from actors.front_ends.server import FrontEndSetup, serve_front_end
from conf.keys import Keyring
from conf.schema import ApiConfig, Config
from pipeline.bench.cluster.stub_replica import TEXT, StubReplica
from pipeline.launch.model import open_model
from tests.support.engines import CheckedLLM
from tests.support.servers import free_port

HOST = "127.0.0.1"
SHORT = {"prompt": "a", "max_tokens": 1}
ENDLESS = {"prompt": "a", "max_tokens": 900, "stream": True}
KEYS = """
admin: root
tenants:
  ann: {keys: a, max_open: 1}
  bob: {keys: b, requests_per_minute: 3}
"""


class Engine:
    unavailable_reason = None

    def __init__(self, status):
        self._status = status

    async def status(self, seconds):
        return {
            **self._status,
            "engine": {"restarts": 0, **self._status["engine"]},
            "traces": {"stored": 0, "dropped": 0, "unsampled": 0, "error": None},
            "trainer": {"state": "off", "error": None, "steps": None, "restarts": 0},
            "parts": {},
        }


@pytest.fixture(scope="module")
def model(tiny_bigram):
    opened = open_model(Config(model=str(tiny_bigram)))
    status = CheckedLLM(opened.checkpoint).core.status()
    return pickle.loads(pickle.dumps(opened.served)), status


@pytest.fixture
def scenario(model, tmp_path, monkeypatch):
    """Run a coroutine function on two front ends, each with a port of its own."""
    for module in (client_module, controller_module):
        monkeypatch.setattr(module, "HEARTBEAT_SECONDS", 0.05)
    served, status = model
    keys_file = tmp_path / "keys"
    keys_file.write_text(KEYS)
    api = ApiConfig(keys_file=str(keys_file), drain_seconds=0)

    @asynccontextmanager
    async def cluster():
        replica, keys = StubReplica(0.02), Keyring(api)
        controller = Controller(Engine(status), replica.route, keys, api.max_queue, 2)
        stepping = asyncio.create_task(replica.run())
        async with AsyncExitStack() as stack:
            address = await stack.enter_async_context(private_tcp.listen(HOST, controller.serve))
            clients, http = [], []
            for port in (free_port(), free_port()):
                snapshot = pickle.loads(pickle.dumps(keys.snapshot()))
                setup = FrontEndSetup(served, api, snapshot, HOST, port, address)
                clients.append(await stack.enter_async_context(serve_front_end(setup, HOST)))
                own = httpx.AsyncClient(base_url=f"http://{HOST}:{port}", trust_env=False)
                http.append(await stack.enter_async_context(own))
            yield SimpleNamespace(**locals())
        stepping.cancel()

    async def run(steps):
        async with asyncio.timeout(60), cluster() as parts:
            parts.keys_file = keys_file
            await steps(parts, *parts.http)

    return lambda steps: asyncio.run(run(steps))


def bearer(key):
    return {"authorization": f"Bearer {key}"}


async def status_of(http, key):
    return (await http.post("/v1/completions", json=SHORT, headers=bearer(key))).status_code


async def until(condition):
    while not await condition():
        await asyncio.sleep(0.02)


async def answers(http, key, code):
    async def condition():
        return await status_of(http, key) == code

    await until(condition)


async def count(http, name, **labels):
    families = text_string_to_metric_families((await http.get("/metrics")).text)
    samples = [sample for family in families for sample in family.samples]
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def test_limits_hold_across_front_ends_and_a_hang_up_frees_them(scenario):
    async def steps(parts, one, two):
        async with one.stream("POST", "/v1/completions", json=ENDLESS, headers=bearer("a")):
            assert await status_of(two, "a") == 429
        await answers(two, "a", 200)
        assert parts.replica.running == 0, "the hang-up reached the replica"
        assert [await status_of(http, "b") for http in (one, two, one)] == [200] * 3
        refusal = await two.post("/v1/completions", json=SHORT, headers=bearer("b"))
        assert refusal.status_code == 429
        assert int(refusal.headers["retry-after"]) > 10

    scenario(steps)


def test_metrics_are_whole_and_outlast_a_front_end_as_its_slots_do_not(scenario):
    async def steps(parts, one, two):
        for http in (one, one, two):
            reply = await http.post("/v1/completions", json=SHORT, headers=bearer("b"))
            assert reply.json()["choices"][0]["text"] == TEXT

        async def all_are_counted():
            return await count(two, "vllm:request_success_total") == 3

        await until(all_are_counted)
        async with one.stream("POST", "/v1/completions", json=ENDLESS, headers=bearer("a")):
            parts.clients[0]._link._writer.close()
            await parts.clients[0].given_up.wait()
            assert (await one.get("/health")).status_code == 503
            assert await status_of(one, "b") == 503
            assert await count(two, "vllm:e2e_request_latency_seconds_count") == 3
            assert await count(two, "draftloop:up", part="front_ends") == 0
            assert await status_of(two, "a") == 200
        status = (await two.get("/admin/status", headers=bearer("root"))).json()
        assert status["parts"]["front_ends"] == "1 of 2 are serving"

    scenario(steps)


def test_keys_and_health_follow_the_controller(scenario):
    async def steps(parts, one, two):
        assert await status_of(one, "new") == 401
        parts.keys_file.write_text("tenants: {ann: {keys: new}}")
        for http in (one, two):
            await answers(http, "new", 200)
            assert await status_of(http, "a") == 401
        assert b"new" not in pickle.dumps(parts.keys.snapshot()).replace(b"__new", b"")

        async def is_unhealthy():
            return "no replica" in (await one.get("/health")).text

        parts.controller.engine.unavailable_reason = "no replica is serving"
        await until(is_unhealthy)

    scenario(steps)
