"""The tap's routes in this process, between a real client and an upstream, with a real learner."""

import asyncio
import gzip
import json
import socket
import tempfile
import threading
import time
from concurrent.futures import Future
from contextlib import AsyncExitStack, contextmanager
from types import SimpleNamespace

import httpx
import pytest
from aiohttp import web

from conf.keys import Keyring
from pipeline.cli.config import load_config
from pipeline.launch.model import open_model
from pipeline.launch.port import reserve_port, url_of
from serving.api.auth import AccessControl
from serving.api.http.runner import run_app
from serving.api.intake.intake import Intake
from serving.api.server import serve_http
from serving.api.tap import learner as learner_module
from serving.api.tap.app import Tap
from serving.api.tap.learner import LearnerClient
from serving.api.tap.upstream import Upstream, upstream_url
from tests.support.in_process import InProcessEngineClient, InProcessServer
from tests.support.servers import free_port, wait_for

CHAT = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "Name a river."}]
KEYS = """
admin: root
tenants:
  a: {keys: ka, learning: shared}
  b: {keys: kb, learning: "off"}
"""


@contextmanager
def running_tap(upstream, *overrides, model=None, mock=None):
    """Without a `model`, its learner is dead. `mock` handles requests at the URL `upstream`."""
    config = load_config([f"model={model}", "replies=logged", "api.drain_seconds=0", *overrides])
    started, stopping = Future(), threading.Event()

    async def serve(folder):
        async with AsyncExitStack() as stack:
            engine = None
            if mock:
                runner = web.ServerRunner(web.Server(mock, handler_cancellation=True))
                await runner.setup()
                stack.push_async_callback(runner.cleanup)
                await web.TCPSite(runner, "127.0.0.1", upstream_url(upstream).port).start()
            if model:
                opened = open_model(config)
                engine = InProcessEngineClient(opened, config)
                stack.push_async_callback(engine.close)
                private = socket.socket(socket.AF_UNIX)
                private.bind(f"{folder}/s")
                intake = Intake(engine, opened.served, config.replies)
                await stack.enter_async_context(
                    serve_http(engine, opened.served, private, config.api, None, intake)
                )
            keys, client = Keyring(config.api), LearnerClient(f"{folder}/s")
            to = Upstream(upstream_url(upstream), config.api.upstream_key, strip_keys=keys.required)
            await stack.enter_async_context(to.session)
            stack.callback(asyncio.create_task(client.run()).cancel)
            listener = reserve_port("127.0.0.1", 0)
            app = Tap(to, client, AccessControl(config.api, keys), ["m"]).app()
            await stack.enter_async_context(run_app(app, listener, config.api, own_headers=False))
            http = httpx.Client(base_url=url_of(listener), trust_env=False, timeout=60)
            started.set_result(SimpleNamespace(http=http, engine=engine, learner=client))
            await asyncio.to_thread(stopping.wait)

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        thread = threading.Thread(target=lambda: asyncio.run(serve(folder)), daemon=True)
        thread.start()
        try:
            yield started.result(120)
        finally:
            stopping.set()
            thread.join(30)


def unused_url():
    return f"http://127.0.0.1:{free_port()}"


@pytest.fixture(scope="module")
def upstream(parrot):
    config = load_config([f"model={parrot}"])
    with InProcessServer(open_model(config), config) as server:
        yield server


@pytest.fixture(scope="module")
def tap(upstream, parrot, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys").write_text(KEYS)
    with running_tap(upstream.url, f"api.keys_file={keys}", model=parrot) as running:
        running.http.headers["authorization"] = "Bearer ka"
        yield running


def learned_text(tap, route, body):
    """Send a request, and return the text of the trace that the learner makes of it."""
    tap.engine.traces.clear()
    response = tap.http.post(route, json={"temperature": 0} | body)
    assert response.status_code == 200, response.text
    (trace,) = wait_for(lambda: tap.engine.traces, 30, "a trace")
    assert trace.tenant == "a"
    return tap.engine.llm.tokenizer.decode(trace.tokens)


@pytest.mark.parametrize("stream", [False, True])
def test_each_protocols_reply_is_learned_as_the_upstream_wrote_it(tap, upstream, stream):
    text = upstream.chat({"messages": MESSAGES, "max_tokens": 12})
    for route, body in {
        CHAT: {"messages": MESSAGES, "max_tokens": 12},
        "/v1/messages": {"messages": MESSAGES, "max_tokens": 12},
        "/v1/responses": {"input": MESSAGES, "max_output_tokens": 12},
    }.items():
        assert learned_text(tap, route, body | {"stream": stream}).endswith(f"assistant\n{text}")
    body = {"prompt": "One,", "max_tokens": 12, "temperature": 0}
    text = upstream.http.post("/v1/completions", json=body).json()["choices"][0]["text"]
    assert learned_text(tap, "/v1/completions", body | {"stream": stream}) == f"One,{text}"


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_is_learned_in_the_models_own_markup(tap, stream):
    function = {"name": "f", "parameters": {"properties": {"n": {"const": 1}}, "required": ["n"]}}
    function["parameters"] |= {"type": "object", "additionalProperties": False}
    chat = {
        "tools": [{"type": "function", "function": function}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }
    anthropic = {
        "tools": [{"name": "f", "input_schema": function["parameters"]}],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
    }
    for route, body in {CHAT: chat, "/v1/messages": anthropic}.items():
        text = learned_text(
            tap, route, body | {"messages": MESSAGES, "max_tokens": 60, "stream": stream}
        )
        assert text.endswith(
            '<tool_call>\n{"name": "f", "arguments": {"n": 1}}\n</tool_call><|im_end|>'
        )


def test_keys_opting_out_and_erasure_work_as_ever(tap):
    body = {"messages": MESSAGES, "max_tokens": 4}
    learned_text(tap, CHAT, body)
    wait_for(lambda: not tap.learner.queued, 30, "the learner's answer")
    learned = tap.learner.counts["learned"]
    assert tap.http.post(CHAT, json=body, headers={"authorization": "Bearer x"}).status_code == 401
    assert tap.http.post(CHAT, json=body, headers={"authorization": "Bearer kb"}).status_code == 200
    assert tap.http.post(CHAT, json=body | {"learn": False}).status_code == 200
    assert tap.http.delete("/admin/tenants/a").status_code == 403
    admin = {"authorization": "Bearer root"}
    status = tap.http.get("/admin/status", headers=admin).json()
    assert (status["tap"]["learned"], status["tap"]["queued"]) == (learned, 0)
    assert tap.http.delete("/admin/tenants/a", headers=admin).json()["erased"]
    assert (tap.engine.traces, tap.engine.llm.core.history.tokens) == ([], 0)
    assert "draftloop:tap_learner_up 1.0" in tap.http.get("/metrics").text
    for path in ("/intake", "/admin/%2e%2e/intake", "/slots", "/v1/embeddings", "/tokenize"):
        assert tap.http.get(path, headers=admin).status_code == 404


def test_only_our_fields_and_the_key_change_and_the_answer_is_the_upstreams_own():
    seen, answer = [], gzip.compress(b"\xffnot JSON")

    async def mock(request):
        seen.append((request.raw_path, request.headers, await request.read()))
        headers = {"content-encoding": "gzip", "x-theirs": "1", "server": "theirs"}
        return web.Response(status=418, body=answer, headers=headers)

    with running_tap(unused_url() + "/v1", "api.key=ours", "api.upstream_key=up", mock=mock) as tap:
        odd = b'{ "x":1.50, "messages": [{"content": "\\"learn\\""}],"learn_more" : "learn"}'
        headers = {"x-api-key": "ours", "x-trace": "7"}
        with tap.http.stream("POST", f"{CHAT}?v=%2F", content=odd, headers=headers) as response:
            assert (response.status_code, b"".join(response.iter_raw())) == (418, answer)
        assert response.headers.get_list("server") == ["theirs"]
        ours = {"x": 1, "learn": True, "speculation": False}
        tap.http.post(CHAT, json=ours, headers=headers)
        assert tap.http.post("/props", headers=headers).status_code == 404
        assert tap.learner.queued == 0, "an error is not learned from"
    (path, sent, content), (_, _, stripped) = seen
    assert (path, content, json.loads(stripped)) == (f"{CHAT}?v=%2F", odd, {"x": 1})
    assert (sent["authorization"], sent["x-trace"], sent.get("x-api-key")) == (
        "Bearer up",
        "7",
        None,
    )


def test_a_hang_up_cancels_the_upstreams_request_and_a_cut_reaches_the_client():
    cancelled = threading.Event()

    async def mock(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"data: 1\n\n")
        if "cut" in request.query:
            request.transport.close()
        try:
            await asyncio.sleep(60)
        finally:
            cancelled.set()

    with running_tap(unused_url(), mock=mock) as tap:
        with tap.http.stream("POST", CHAT, json={}) as response:
            chunks = response.iter_raw()
            assert next(chunks) == b"data: 1\n\n"
            assert not cancelled.is_set()
        assert cancelled.wait(10)
        with pytest.raises(httpx.TransportError):
            tap.http.post(f"{CHAT}?cut", json={})


def test_traffic_flows_with_learning_dead_and_its_queue_is_bounded(monkeypatch):
    monkeypatch.setattr(learner_module, "MAX_QUEUED_BYTES", 1000)

    async def mock(request):
        return web.Response(body=b"x" * 400)

    with running_tap(unused_url(), mock=mock) as tap:
        for _ in range(30):
            assert tap.http.post(CHAT, json={}).content == b"x" * 400
        assert tap.http.get("/health").status_code == 200
        wait_for(lambda: tap.learner.counts["dropped"] == 28, 10, "the oldest to be dropped")
        assert "draftloop:tap_learner_up 0.0" in tap.http.get("/metrics").text
        assert tap.http.delete("/admin/tenants/default").status_code == 503
        time.sleep(0.1)
        assert tap.learner.queued == 0


def test_an_upstream_that_is_down_gives_a_502_in_each_protocols_form():
    with running_tap(unused_url()) as tap:
        chat, messages = (tap.http.post(route, json={}) for route in (CHAT, "/v1/messages"))
        assert (chat.status_code, messages.status_code) == (502, 502)
        assert "ConnectionRefused" in chat.json()["error"]["message"]
        assert messages.json()["type"] == "error"
        assert tap.http.get("/health").status_code == 503
