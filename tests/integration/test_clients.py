"""Today's client libraries, and the fields that they send, against the real HTTP server."""

import asyncio
import json
import logging
import re
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Literal

import agents
import anthropic
import httpx
import openai
import pydantic
import pytest
import torch
from anthropic.types import message_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params
from transformers import AutoModelForCausalLM

from conf.errors import UserError
from conf.schema import ApiConfig, Config, DraftConfig, EngineConfig
from pipeline.launch.model import open_model
from pipeline.launch.port import check_certificate
from tests.support.in_process import InProcessServer
from tests.support.models import SMALL, save_tiny

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

CONFIG = Config(
    model=SMALL, engine=EngineConfig(stream_ms=0), draft=DraftConfig(tune=False, max_rows=4)
)
ASK = [{"role": "user", "content": "What is the weather in Rome?"}]
GREEDY = {"temperature": 0}
ROUTES = {
    "chat/completions": {"messages": ASK, "max_tokens": 4},
    "completions": {"prompt": "One", "max_tokens": 4},
    "responses": {"input": ASK, "max_output_tokens": 4},
    "messages": {"messages": ASK, "max_tokens": 4},
}


class City(pydantic.BaseModel, extra="forbid"):
    city: Literal["Paris", "Rome"]


def serving(model, **api):
    return InProcessServer(model, replace(CONFIG, api=ApiConfig(**api)))


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory, smol):
    folder = tmp_path_factory.mktemp("clients")
    save_tiny(folder, dtype=torch.float32, tokenizer=smol.folder, max_position_embeddings=1024)
    model = open_model(Config(model=str(folder)))
    return replace(model, served=replace(model.served, names=(SMALL,)))


@pytest.fixture(scope="module")
def server(tiny_model):
    with serving(tiny_model) as server:
        yield server


@pytest.fixture(scope="module")
def smol_server():
    with serving(open_model(CONFIG)) as server:
        yield server


def claude(server, key="none"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)


def post(server, route, **fields):
    return server.http.post(f"/v1/{route}", json=ROUTES[route] | GREEDY | fields)


@pytest.mark.parametrize("speculation", [False, True])
def test_the_three_protocols_give_the_same_text(server, speculation):
    turns = [*ASK, {"role": "assistant", "content": "Sunny."}, *ASK]
    extra = {"speculation": speculation, "seed": 3, "temperature": 0.8}
    system = {"role": "system", "content": "Be brief."}
    expected = server.chat(
        {"messages": [system, *turns], "max_tokens": 20}, **extra | {"speculation": False}
    )

    request = {"model": SMALL, "instructions": "Be brief.", "input": turns, "extra_body": extra}
    response = server.client.responses.create(**request, max_output_tokens=20)
    assert (response.output_text, response.status) == (expected, "incomplete")
    events = server.client.responses.create(**request, max_output_tokens=20, stream=True)
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == expected

    request = {"model": SMALL, "system": "Be brief.", "messages": turns}
    message = claude(server).messages.create(**request, max_tokens=20, extra_body=extra)
    assert (message.content[0].text, message.stop_reason) == (expected, "max_tokens")
    counted = claude(server).messages.count_tokens(**request).input_tokens
    assert message.usage.cache_read_input_tokens > 0
    assert counted == message.usage.input_tokens + message.usage.cache_read_input_tokens
    assert counted == response.usage.input_tokens
    stop = expected[-9:-4]
    with claude(server).messages.stream(
        **request, max_tokens=20, extra_body=extra, stop_sequences=[stop]
    ) as stream:
        streamed = stream.get_final_message()
    assert streamed.content[0].text == expected.partition(stop)[0]
    assert (streamed.stop_reason, streamed.stop_sequence) == ("stop_sequence", stop)


def test_responses_calls_a_tool_and_parses_a_format_over_several_turns(server):
    tool = {"type": "function", "name": "weather", "parameters": City.model_json_schema()}
    request = {"model": SMALL, "tools": [tool | {"strict": True}], **GREEDY}
    history = list(ASK)
    for _ in range(2):
        forced = {"input": history, "tool_choice": {"type": "function", "name": "weather"}}
        (whole,) = server.client.responses.create(**request, **forced).output
        with server.client.responses.stream(**request, **forced) as stream:
            (call,) = stream.get_final_response().output
        assert City.model_validate_json(call.arguments) == City.model_validate_json(whole.arguments)
        history += [
            call,
            {"type": "function_call_output", "call_id": call.call_id, "output": "Hot"},
        ]
    answer = server.client.responses.parse(
        **request, input=history, tool_choice="none", text_format=City
    )
    assert isinstance(answer.output_parsed, City)
    again = server.client.responses.parse(
        model=SMALL, input=history + answer.output, text_format=City
    )
    assert isinstance(again.output_parsed, City)


def test_anthropic_calls_a_tool_and_parses_a_format_over_several_turns(server):
    tool = {"name": "weather", "input_schema": City.model_json_schema()}
    request = {"model": SMALL, "max_tokens": 80, "tools": [tool], "extra_body": GREEDY}
    history = list(ASK)
    for _ in range(2):
        forced = {"messages": history, "tool_choice": {"type": "tool", "name": "weather"}}
        whole = claude(server).messages.create(**request, **forced)
        with claude(server).messages.stream(**request, **forced) as stream:
            streamed = stream.get_final_message()
        (use,) = streamed.content
        assert City(**use.input) == City(**whole.content[0].input)
        assert whole.stop_reason == streamed.stop_reason == "tool_use"
        result = {"type": "tool_result", "tool_use_id": use.id, "content": "Hot"}
        history.append({"role": "assistant", "content": streamed.content})
        history.append(
            {"role": "user", "content": [result | {"cache_control": {"type": "ephemeral"}}]}
        )
    answer = claude(server).messages.parse(
        **request, messages=history, tool_choice={"type": "none"}, output_format=City
    )
    assert isinstance(answer.parsed_output, City)


@pytest.mark.long
def test_an_agent_runs_its_tool_over_several_turns(smol_server):
    asked = []

    # Once for each question, or so small a model would call it for ever.
    @agents.function_tool(is_enabled=lambda questions, _: len(asked) < questions.context)
    def weather(city: Literal["Paris", "Rome"]) -> str:
        """Give a city's weather."""
        asked.append(city)
        return "Sunny"

    async def run():
        client = openai.AsyncOpenAI(base_url=f"{smol_server.url}/v1", api_key="none")
        settings = agents.ModelSettings(**GREEDY, tool_choice="required", parallel_tool_calls=False)
        model = agents.OpenAIResponsesModel(SMALL, client)
        agent = agents.Agent(
            "Forecaster", model=model, tools=[weather], model_settings=settings, output_type=City
        )
        first = await agents.Runner.run(agent, ASK[0]["content"], context=1)
        follow_up = {"role": "user", "content": "What is the weather in Paris?"}
        second = agents.Runner.run_streamed(agent, [*first.to_input_list(), follow_up], context=2)
        async for _ in second.stream_events():
            pass
        await client.close()
        return first.final_output, second.final_output

    agents.set_tracing_disabled(True)
    assert all(isinstance(answer, City) for answer in asyncio.run(run()))
    assert asked == ["Rome", "Paris"]


@pytest.mark.long
def test_a_call_keeps_the_order_that_the_model_writes(smol_server):
    history = []
    for name, limit in (("a", 5), ("b", 9)):
        arguments = json.dumps({"path": f"{name}.txt", "limit": limit})
        call = {"id": name, "function": {"name": "read_file", "arguments": arguments}}
        history.append({"role": "user", "content": f"Read {name}.txt, limit {limit}."})
        history.append({"role": "assistant", "tool_calls": [call]})
        history.append({"role": "tool", "tool_call_id": name, "content": "ok"})
    history.append({"role": "user", "content": "Read c.txt, limit 7."})
    schema = {"properties": {"limit": {"type": "integer"}, "path": {"type": "string"}}}
    tool = {"type": "function", "function": {"name": "read_file", "parameters": schema}}
    fields = {"messages": history, "tools": [tool], "tool_choice": tool, "max_tokens": 48}
    (choice,) = post(smol_server, "chat/completions", **fields).json()["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"path": "c.txt", "limit": 7}


def test_each_protocol_has_its_own_keys_and_errors(tiny_model):
    with serving(tiny_model, key="s3cret") as server:
        request = {"model": SMALL, **ROUTES["messages"]}
        assert claude(server, "s3cret").messages.create(**request).content
        assert [model.id for model in claude(server, "s3cret").models.list()] == [SMALL]
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            claude(server).messages.create(**request)
        assert refusal.value.body["error"]["type"] == "authentication_error"
        with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
            claude(server, "s3cret").messages.create(**request | {"model": "other"})
        with pytest.raises(openai.AuthenticationError, match="the key is wrong"):
            server.client.responses.create(input="Hi")


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        (
            "responses",
            {"previous_response_id": "resp_1"},
            "previous_response_id.*nothing is stored",
        ),
        ("responses", {"tools": [{"type": "web_search"}]}, "web_search.*no built-in tools"),
        ("responses", {"input": [{"type": "item_reference", "id": "1"}]}, "nothing is stored"),
        ("responses", {"input": []}, "^input: "),
        (
            "responses",
            {"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}},
            "^text",
        ),
        ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "no built-in tools"),
        ("messages", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "text only"),
        ("chat/completions", {"functions": [{"name": "f"}]}, "use `tools`"),
        ("chat/completions", {"stop": "x" * 257}, "stop.*256 characters"),
        ("chat/completions", {"guided_json": {"$ref": "#"}}, "refers only to itself"),
        ("completions", {"suffix": "end"}, "no tokens for filling in"),
    ],
)
def test_what_would_change_the_reply_is_refused_with_its_cause(server, route, fields, cause):
    reply = post(server, route, **fields)
    assert reply.status_code == 400
    assert re.search(cause, reply.json()["error"]["message"])


def test_a_missing_route_says_what_there_is(server):
    with pytest.raises(openai.NotFoundError, match="no embeddings"):
        server.client.embeddings.create(model=SMALL, input="Hi")
    with pytest.raises(openai.NotFoundError, match="nothing is stored"):
        server.client.responses.retrieve("resp_1")


def test_labels_empty_values_and_unknown_fields_change_nothing(server, caplog):
    message = ASK[0] | {
        "id": "m1",
        "cache_control": {"type": "ephemeral"},
        "tool_calls": None,
        "refusal": [],
    }
    harmless = {
        "store": True,
        "request_id": "r",
        "stop": "",
        "response_format": {},
        "functions": [],
    }
    harmless |= {"messages": [message], "reasoning_effort": "none", "colour": "red"}
    tool = {"type": "function", "function": {"name": "f"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool]}}
    expected = post(server, "chat/completions").json()["choices"]
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            assert post(server, "chat/completions", **harmless).json()["choices"] == expected
        for choice in (tool, allowed):
            reply = post(
                server, "chat/completions", tools=[tool], tool_choice=choice, max_tokens=60
            )
            assert reply.json()["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "f"
    assert caplog.messages == ["A request has the unknown field 'colour', which is ignored"]


def test_strict_refuses_unknown_fields_and_knows_all_of_the_official_clients(tiny_model):
    official = {
        "chat/completions": chat_create_params.CompletionCreateParamsBase,
        "completions": completion_create_params.CompletionCreateParamsBase,
        "responses": response_create_params.ResponseCreateParamsBase,
        "messages": message_create_params.MessageCreateParamsBase,
    }
    with serving(tiny_model, strict=True) as server:
        for route, fields in official.items():
            assert "colour: this field is unknown" in post(server, route, colour="red").text
            for name in fields.__annotations__:
                assert "unknown" not in post(server, route, **{name: [[{}]]}).text


def test_a_prompts_logprobs_are_transformers_whatever_is_cached_or_beside_it(server, tiny_model):
    prompts = [torch.randint(3, 9000, (length,)).tolist() for length in (300, 1, 40)]
    reference = AutoModelForCausalLM.from_pretrained(tiny_model.checkpoint.folder)
    post(server, "completions", prompt=prompts)  # so that they are in the prefix cache
    fields = {"echo": True, "logprobs": 1, "prompt_logprobs": 2, "max_tokens": 0}
    with ThreadPoolExecutor() as pool:
        pool.submit(post, server, "completions", max_tokens=200, ignore_eos=True)
        reply = post(server, "completions", prompt=prompts, **fields).json()
    assert reply["usage"]["completion_tokens"] == 0
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        with torch.no_grad():
            scores = reference(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
        expected = scores[range(len(prompt) - 1), prompt[1:]]
        first, *rest = choice["logprobs"]["token_logprobs"]
        assert first is None and rest == pytest.approx(expected.tolist(), abs=0.05)
        entries = [
            each[str(token)]
            for each, token in zip(choice["prompt_logprobs"][1:], prompt[1:], strict=True)
        ]
        assert [entry["logprob"] for entry in entries] == rest
        ranks = (scores > expected[:, None]).sum(1) + 1
        assert [entry["rank"] for entry in entries] == pytest.approx(ranks.tolist(), rel=0.2, abs=9)
        (alone,) = post(server, "completions", prompt=prompt, **fields | {"max_tokens": 1}).json()[
            "choices"
        ]
        assert alone["logprobs"]["token_logprobs"][1:-1] == rest


def test_token_ids_truncation_bad_words_and_predictions(server, tiny_model):
    def complete(**fields):
        (choice,) = post(server, "completions", return_token_ids=True, **fields).json()["choices"]
        return choice

    assert complete(prompt="word " * 5000 + "a b", truncate_prompt_tokens=2) == complete(
        prompt=" a b"
    )
    assert len(complete(prompt=[5] * 2000, truncate_prompt_tokens=-1)["prompt_token_ids"]) == 1020
    (cat,) = tiny_model.served.tokenizer.encode(" cat", False)
    biased = {"logit_bias": {cat: 100}, "max_tokens": 30}
    assert complete(**biased)["token_ids"] == [cat] * 30
    text = complete(**biased, bad_words=["cat cat cat"])["text"]
    assert text.count(" cat cat") >= 10 and " cat cat cat" not in text
    assert complete(**biased, bad_words=["cat cat cat"], speculation=False)["text"] == text
    prediction = {"type": "content", "content": " cat cat cat cat dog dog"}
    usage = post(server, "chat/completions", **biased, prediction=prediction).json()["usage"]
    details = usage["completion_tokens_details"]
    assert (details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]) == (4, 2)


def test_request_ids_cors_and_tls(tiny_model, tmp_path):
    certificate, key = str(tmp_path / "cert.pem"), str(tmp_path / "key.pem")
    command = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=test"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    with pytest.raises(UserError, match=r"api\.ssl_certfile: cannot load"):
        check_certificate(ApiConfig(ssl_certfile=certificate))
    api = {"ssl_certfile": certificate, "ssl_keyfile": key, "allowed_origins": ("https://a.test",)}
    check_certificate(ApiConfig(**api))
    trust = ssl.create_default_context(cafile=certificate)
    with serving(tiny_model, **api) as server, httpx.Client(verify=trust, trust_env=False) as http:
        url = server.url.replace("http", "https") + "/v1/completions"
        reply = http.post(url, json=ROUTES["completions"], headers={"x-request-id": "mine"})
        assert (reply.status_code, reply.headers["x-request-id"]) == (200, "mine")
        assert http.post(url).headers["x-request-id"].startswith("req_")
        for origin, status in (("https://a.test", 200), ("https://b.test", 400)):
            headers = {"origin": origin, "access-control-request-method": "POST"}
            reply = http.options(url, headers=headers)
            assert (reply.status_code, "x-request-id" in reply.headers) == (status, True)
