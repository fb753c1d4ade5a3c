"""The HTTP API, through the official client where that can express the request.

The engine runs in this process: on tiny random weights, or on real ones where the text matters.
"""

import json
import logging
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Literal

import openai
import pydantic
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoModelForCausalLM, AutoTokenizer

from conf.schema import ApiConfig, Config, DraftConfig, EngineConfig
from pipeline.launch.model import open_model
from tests.support.in_process import InProcessServer
from tests.support.models import SMALL, save_tiny
from tests.support.servers import Server, wait_for

# The client warns that /v1/completions is a legacy route.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

HELLO = [{"role": "user", "content": "Name three rivers in Europe."}]
COUNT = {"model": SMALL, "prompt": "1, 2, 3, 4,", "temperature": 0}
CHAT = {"model": SMALL, "messages": HELLO, "max_tokens": 20, "temperature": 0}
ENDLESS = COUNT | {"max_tokens": 8000, "ignore_eos": True, "speculation": False}
CONFIG = Config(
    model=SMALL, engine=EngineConfig(stream_ms=0), draft=DraftConfig(tune=False, max_rows=4)
)


@contextmanager
def serving(model, **api):
    """Serve the model, and check afterwards that no traceback was logged."""
    log = BufferingHandler(capacity=1 << 20)
    logging.root.addHandler(log)
    try:
        with InProcessServer(model, replace(CONFIG, api=ApiConfig(**api))) as server:
            yield server
    finally:
        logging.root.removeHandler(log)
    assert "Traceback" not in "".join(map(log.format, log.buffer))


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory, smol):
    """Random weights with the real model's name, tokenizer and context."""
    folder = tmp_path_factory.mktemp("api")
    save_tiny(folder, tokenizer=smol.folder, max_position_embeddings=smol.spec.context)
    model = open_model(Config(model=str(folder)))
    return replace(model, served=replace(model.served, root=SMALL, names=(SMALL,)))


@pytest.fixture(scope="module")
def server(tiny_model):
    with serving(tiny_model) as server:
        yield server


@pytest.fixture(scope="module")
def smol_server():
    with serving(open_model(CONFIG)) as server:
        yield server


@pytest.fixture(scope="module")
def ray_server(tmp_path_factory, tiny_chat):
    """The real command, with its trace store and its trainer's process."""
    home = tmp_path_factory.mktemp("api") / "home"
    settings = [f"api.names={SMALL}", "train.enabled=false", "draft.tune=false"]
    with Server(tiny_chat, home, *settings) as server:
        yield server
    assert "Traceback" not in server.log


def read_metrics(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {sample.name: sample.value for family in families for sample in family.samples}


@pytest.mark.long
def test_chat_says_what_transformers_says(smol_server, smol):
    tokenizer = AutoTokenizer.from_pretrained(smol.folder)
    model = AutoModelForCausalLM.from_pretrained(smol.folder, dtype=torch.float32)
    inputs = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_tensors="pt")
    length = inputs["input_ids"].shape[1]
    tokens = model.generate(**inputs, max_new_tokens=20, do_sample=False)[0, length:]
    reply = smol_server.client.chat.completions.create(**CHAT)
    assert reply.choices[0].message.content == tokenizer.decode(tokens, skip_special_tokens=True)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (length, len(tokens))


def test_a_chat_stream_adds_up_to_the_reply(server):
    whole = server.client.chat.completions.create(**CHAT, logprobs=True, top_logprobs=2)
    options = {"logprobs": True, "top_logprobs": 2, "stream_options": {"include_usage": True}}
    with server.client.chat.completions.stream(**CHAT, **options) as stream:
        streamed = stream.until_done().current_completion_snapshot
    assert streamed.choices[0].message.role == "assistant"
    assert streamed.choices[0].message.content == whole.choices[0].message.content
    assert streamed.choices[0].logprobs.content == whole.choices[0].logprobs.content
    assert streamed.usage.total_tokens == whole.usage.total_tokens


def test_the_stream_on_the_wire(smol_server):
    body = COUNT | {"stream": True, "stop": ["6, 7"], "stream_options": {"include_usage": True}}
    *events, done, end = smol_server.http.post("/v1/completions", json=body).text.split("\n\n")
    assert (done, end) == ("data: [DONE]", "")
    *chunks, usage = (json.loads(event.removeprefix("data: ")) for event in events)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == " 5, "
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"
    assert (usage["choices"], usage["usage"]["completion_tokens"]) == ([], 8)


def test_every_form_of_prompt(smol_server):
    http, complete = smol_server.http, smol_server.client.completions.create
    text = COUNT["prompt"]
    ids = http.post("/tokenize", json={"prompt": text}).json()["tokens"]
    assert http.post("/detokenize", json={"tokens": ids}).json() == {"prompt": text}
    for prompt, choices in ((ids, 1), ([ids, ids], 2), ([text] * 3, 3)):
        reply = complete(**COUNT | {"prompt": prompt}, max_tokens=3, logprobs=1)
        assert [choice.text for choice in reply.choices] == [" 5,"] * choices
        assert reply.choices[0].logprobs.tokens == [" ", "5", ","]
    echoed = complete(**COUNT | {"prompt": [ids, ids]}, max_tokens=3, echo=True)
    assert [choice.text for choice in echoed.choices] == ["1, 2, 3, 4, 5,"] * 2


def test_a_continued_message_is_the_completion_of_its_tokens(server):
    begun = [*HELLO, {"role": "assistant", "content": "They are the Rhine, the"}]
    body = {"messages": begun, "continue_final_message": True}
    tokens = server.http.post("/tokenize", json=body).json()["tokens"]
    rest = server.client.completions.create(**COUNT | {"prompt": tokens}, max_tokens=4)
    assert server.chat(body, max_tokens=4) == rest.choices[0].text != ""


def test_content_may_come_in_parts(server):
    def tokenize_system(content):
        body = {"messages": [{"role": "system", "content": content}]}
        return server.http.post("/tokenize", json=body).json()["tokens"]

    parts = [{"role": "user", "content": [{"type": "text", "text": HELLO[0]["content"]}]}]
    assert server.chat(CHAT, messages=parts) == server.chat(CHAT)
    assert tokenize_system("Hi") == tokenize_system([{"type": "text", "text": "Hi"}])


def test_a_seed_fixes_the_text_among_other_traffic(server):
    def sampled(seed, **options):
        return server.chat(CHAT, temperature=1, seed=seed, **options)

    alone = [sampled(seed, speculation=False) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(sampled, range(4))) == alone
    assert len(set(alone)) == 4
    reply = server.client.chat.completions.create(**CHAT | {"temperature": 1}, seed=0, n=2)
    first, second = reply.choices
    assert alone[0] == first.message.content != second.message.content


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": "hi"}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            "messages",
        ),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": 10**30}, "messages"),
        ({"stop": 3}, "stop"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
        ({"min_tokens": 21}, "min_tokens"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, None),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_field(server, change, param):
    reply = server.http.post("/v1/chat/completions", content=json.dumps(CHAT | change))
    assert reply.status_code == 400
    error = reply.json()["error"]
    assert (error["param"], error["type"]) == (param, "invalid_request_error")


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff\xfe", b"[" * 30000, b'{"prompt": ""}', b'{"prompt": [99999]}'],
    ids=lambda body: repr(body[:20]),
)
def test_a_malformed_body_is_a_400(server, body):
    reply = server.http.post("/v1/completions", content=body)
    assert reply.status_code == 400
    assert set(reply.json()["error"]) == {"message", "type", "param", "code"}


@pytest.mark.parametrize("words", [9000, 1_000_000])
def test_an_over_long_prompt_is_a_400_and_the_server_carries_on(server, words):
    with pytest.raises(openai.BadRequestError) as refusal:
        server.client.completions.create(**COUNT | {"prompt": "word " * words}, stream=True)
    assert refusal.value.code == "context_length_exceeded"
    assert server.chat(CHAT)


def test_models(server):
    assert [(model.id, model.root) for model in server.client.models.list()] == [(SMALL, SMALL)]
    with pytest.raises(openai.NotFoundError, match="gpt-4"):
        server.client.chat.completions.create(**CHAT | {"model": "gpt-4"})


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_cache(server, stream):
    body = json.dumps(ENDLESS | {"stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
    before = server.status()["engine"]["generated_tokens"]
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        connection.sendall((head + body).encode())
        wait_for(lambda: server.status()["engine"]["running"], 20, "the request to start")
    wait_for(lambda: server.status()["engine"]["cache_used"] == 0, 20, "the cache to be freed")
    assert server.status()["engine"]["generated_tokens"] - before < 8000


def test_a_full_queue_is_a_429_and_a_drain_ends_the_open_stream(tiny_model):
    with (
        serving(tiny_model, max_queue=1, drain_seconds=0) as server,
        server.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as stream,
    ):
        refused = server.http.post("/v1/completions", json=COUNT)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        server.stop()
        *_, error, done, _ = stream.read().decode().split("\n\n")
    assert "the server is shutting down" in error
    assert done == "data: [DONE]"


@pytest.mark.parametrize("kind", ["server", pytest.param("ray_server", marks=pytest.mark.long)])
def test_metrics_and_status_count_what_happened(request, kind):
    server = request.getfixturevalue(kind)
    before = read_metrics(server)
    stored = server.status()["traces"]["stored"]
    # The bias makes even random weights repeat themselves, so that drafts are accepted.
    body = COUNT | {"max_tokens": 30, "logit_bias": {"1000": 100}}
    server.client.completions.create(**body, extra_body={"learn": False})
    assert server.status()["traces"]["stored"] == stored
    server.client.completions.create(**body)
    gained = {name: value - before.get(name, 0) for name, value in read_metrics(server).items()}
    assert gained["vllm:generation_tokens_total"] == 60
    assert gained["vllm:e2e_request_latency_seconds_count"] == 2
    assert gained["vllm:request_time_per_output_token_seconds_count"] == 2
    accepted = gained["vllm:spec_decode_num_accepted_tokens_total"]
    assert 0 < accepted <= gained["vllm:spec_decode_num_draft_tokens_total"]
    wait_for(lambda: server.status()["traces"]["stored"] == stored + 1, 10, "the trace")
    assert server.status()["drafter"]["version"] is None
    if kind == "ray_server":
        assert server.status()["trainer"]["steps"] == 0


@pytest.mark.long
def test_the_dashboard_and_the_alerts_name_metrics_that_exist(ray_server):
    wait_for(lambda: ray_server.status()["trainer"]["state"] == "off", 60, "the trainer")
    ray_server.client.completions.create(
        **COUNT, extra_body={"guided_choice": [" five, and then six"]}
    )
    served = set(re.findall(r"^[\w:]+", ray_server.http.get("/metrics").text, re.MULTILINE))
    for name in ("dashboard.json", "alerts.yml"):
        text = (Path(__file__).parents[2] / "deploy" / name).read_text()
        assert set() < set(re.findall(r"(?:vllm|draftloop):\w+", text)) <= served


class City(pydantic.BaseModel):
    name: Literal["Paris", "Rome"]
    is_capital: bool


class Trip(pydantic.BaseModel):
    destination: City
    nights: int | None = pydantic.Field(ge=1, le=9)


def test_the_client_parses_and_streams_a_structured_reply(server):
    request = CHAT | {"max_tokens": 60, "response_format": Trip}
    whole = server.client.chat.completions.parse(**request).choices[0].message
    with server.client.chat.completions.stream(
        **request, extra_body={"speculation": False}
    ) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == whole.parsed
    assert isinstance(whole.parsed, Trip)


def test_the_client_calls_a_tool_and_sends_back_its_result(server):
    request = CHAT | {"max_tokens": 60, "tools": [openai.pydantic_function_tool(City)]}
    forced = {"tool_choice": "required", "parallel_tool_calls": False}
    whole = server.client.chat.completions.parse(**request, **forced).choices[0]
    with server.client.chat.completions.stream(**request, **forced) as stream:
        streamed = stream.get_final_completion().choices[0]
    (call,) = whole.message.tool_calls
    (streamed_call,) = streamed.message.tool_calls
    assert whole.finish_reason == streamed.finish_reason == "tool_calls"
    assert isinstance(call.function.parsed_arguments, City)
    assert call.function == streamed_call.function
    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    for message in (whole.message, streamed.message):
        again = request | {"messages": [*HELLO, message, result], "max_tokens": 3}
        reply = server.client.chat.completions.create(**again, tool_choice="none")
        assert reply.choices[0].message.content
