"""Formats and tool calls, from a request's body to its reply, on random weights: there, only the
grammar can make a reply valid."""

import json
import re
from dataclasses import replace

import jsonschema
import pytest

from conf.schema import Config, DraftConfig
from pipeline.launch.model import open_model
from serving.api.body import parse
from serving.api.chat.markup import TOOL_FORMATS
from serving.api.chat.template import ChatTemplate
from serving.api.errors import ApiError
from serving.api.openai.protocol import ChatCompletionRequest
from serving.api.openai.replies import ChatCompletionWriter
from serving.api.openai.translate import translate
from serving.core.outputs import RequestOutput
from serving.sampling.grammar import GrammarError
from serving.spec_decode.cost_model import CostModel
from tests.support.engines import CheckedLLM, Oracle
from tests.support.markup import grammar_allows
from tests.support.models import save_tiny

HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 120, "seed": 1}
ORDER = {
    "$defs": {"size": {"enum": ["small", "<|im_end|>", 'a "}" 語']}},
    "type": "object",
    "properties": {
        "is_urgent_delivery": {"type": "boolean"},
        "sizes": {"type": "array", "items": {"$ref": "#/$defs/size"}, "minItems": 2, "maxItems": 3},
        "note": {"anyOf": [{"type": "string", "maxLength": 9}, {"type": "null"}]},
    },
    "required": ["is_urgent_delivery", "sizes", "note"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "order", "parameters": ORDER}},
    {"type": "function", "function": {"name": "order_nothing"}},
]
# Each writes a call as one family's own template does.
NATIVE = "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}{{ m.content }}{% for c in m.tool_calls %}CALL{% endfor %}]{% endfor %}{{ mood }}"  # noqa: E501
NAME, ARGUMENTS = '{"name": "{{ c.function.name }}", ', "{{ c.function.arguments | tojson }}}"
TEMPLATES = {
    "hermes": NATIVE.replace("CALL", f'<tool_call>\n{NAME}"arguments": {ARGUMENTS}\n</tool_call>'),
    "llama3_json": NATIVE.replace("CALL", f'{NAME}"parameters": {ARGUMENTS}'),
}


def formatted(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.fixture(scope="module")
def opened(tmp_path_factory, smol):
    folder = tmp_path_factory.mktemp("long")
    save_tiny(folder, tokenizer=smol.folder, max_position_embeddings=1024)
    return open_model(Config(model=str(folder)))


@pytest.fixture(scope="module")
def model(opened):
    return opened.served


@pytest.fixture
def llm(opened, model):
    draft = DraftConfig(("request",), tune=False)
    costs = CostModel([1, 99], [1, 1])
    return CheckedLLM(
        opened.checkpoint, model.tokenizer.decode, draft, grammars=model.grammars, costs=costs
    )


def in_format(model, name):
    return replace(model, chat_template=ChatTemplate(model.tokenizer, TEMPLATES[name]))


def translated(model, **fields):
    body = parse(ChatCompletionRequest, json.dumps(HI | fields).encode())
    return body, translate(body, model)[0]


def answer(llm, model, **fields):
    """Return the reply's choice, having checked that speculation did not change it."""
    body, request = translated(model, logprobs=True, **fields)
    (reply,) = llm.run(request)
    assert reply == llm.plain(request)
    writer = ChatCompletionWriter(body, model, [request])
    writer.add(RequestOutput(request.id, reply.tokens, reply.text, finish=reply.finish))
    return writer.whole()["choices"][0]


def allows(model, text, **fields):
    return grammar_allows(model, translated(model, **fields)[1], text)


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"top_k": 900, "presence_penalty": 1}])
def test_a_schema_is_kept_and_its_forced_tokens_are_drafted(llm, model, sampling):
    choice = answer(llm, model, **formatted(ORDER), **sampling)
    jsonschema.validate(json.loads(choice["message"]["content"]), ORDER)
    assert choice["finish_reason"] == "stop"
    stats = llm.engine.stats
    assert stats.accepted_by_source["grammar"] == stats.drafted_by_source["grammar"] > 8


def test_only_drafts_that_the_grammar_allows_are_verified(llm, model):
    request = translated(model, guided_regex="[0-9]{12}")[1]
    plain = llm.plain(request)
    prose = model.tokenizer.encode(" Once upon a time" * 9, False)
    for script, drafted in ((prose, 0), (plain.tokens, 9)):
        llm.use(Oracle({request.id: script}, 3))
        replies, counts = llm.counted(request)
        assert replies == [plain]
        assert counts["drafted"] == counts["accepted"] == drafted


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": "a/\\/\n\\\\\\d{2}"}}, r"a//\n\\\d\d"),
        ({"structured_outputs": {"choice": ['"\n| /.*/', "é"]}}, r'"\n\| /\.\*/|é'),
        ({"guided_json": '{"type": "integer", "minimum": 10, "maximum": 12}'}, "1[012]"),
        ({"guided_choice": ["yes"], "tools": TOOLS, "tool_choice": "none"}, "yes"),
    ],
)
def test_vllms_formats(llm, model, fields, pattern):
    assert re.fullmatch(pattern, answer(llm, model, **fields)["message"]["content"])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        (formatted({"type": "wizard"}), "response_format"),
        (formatted({"type": "array", "uniqueItems": True}), "response_format"),
        (formatted({"$ref": "other.json"}), "response_format"),
        (formatted({"type": "integer", "minimum": 2, "maximum": 1}), "response_format"),
        (formatted({"description": "x" * 300_000}), "response_format"),
        (formatted({}) | {"guided_regex": "a"}, "response_format"),
        (formatted({}) | {"ignore_eos": True}, "ignore_eos"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_json": "[" * 9999}, "guided_json"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS[:1], "tool_choice": TOOLS[1]}, "tool_choice"),
        ({"tools": TOOLS[1:] * 2}, "tools"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
    ],
)
def test_what_cannot_be_kept_is_refused_by_name(model, fields, param):
    with pytest.raises(ApiError, match=param) as refusal:
        translated(model, **fields)
    assert (refusal.value.status, refusal.value.body()["error"]["param"]) == (400, param)


def test_a_schema_of_500_optional_properties_fails_with_the_cause_and_the_limit(model):
    wide = {"type": "object", "properties": {f"p{i}": {"type": "integer"} for i in range(500)}}
    with pytest.raises(GrammarError, match=r"2000 ways.*500 optional properties"):
        allows(model, '{"p3": 1, "p4": 1}', guided_json=wide)


def test_a_grammar_that_fails_midway_fails_its_own_request_only(llm, model):
    broken, other = (translated(model, guided_regex="[0-9]{12}")[1] for _ in range(2))

    def break_the_grammar():
        if (seq := llm.engine.seqs.get(broken.id)) and seq.generated > 3:
            seq.grammar._reply._matcher.consume_token(0)

    first, second = llm.run(broken, other, between_steps=break_the_grammar)
    assert (first.finish, second) == ("refused", llm.plain(other))


@pytest.mark.parametrize("tool_format", [None, *TEMPLATES])
def test_a_required_call_is_valid(llm, model, tool_format):
    model = in_format(model, tool_format) if tool_format else model
    assert model.chat_template.tool_format is TOOL_FORMATS[tool_format or "hermes"]
    named = {"type": "function", "function": {"name": "order"}}
    for options in (
        {"tool_choice": "required", "parallel_tool_calls": False},
        {"tool_choice": named},
    ):
        choice = answer(llm, model, tools=TOOLS, **options)
        (call,) = choice["message"]["tool_calls"]
        assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
        schema = ORDER if call["function"]["name"] == "order" else {"maxProperties": 0}
        jsonschema.validate(json.loads(call["function"]["arguments"]), schema)
    assert answer(llm, model, tools=TOOLS, **options, max_tokens=22)["finish_reason"] == "length"


def test_left_to_itself_a_model_may_talk_but_not_call_wrongly(model):
    call = '<tool_call>\n{"name": "order_nothing", "arguments": {}}\n</tool_call>'
    assert allows(model, "No <tool needed.", tools=TOOLS)
    assert allows(model, f"Wait.\n{call}\n{call}", tools=TOOLS)
    assert not allows(model, f"{call}\n{call}", tools=TOOLS, parallel_tool_calls=False)
    assert not allows(model, call.replace("nothing", "pizza"), tools=TOOLS)
    assert not allows(model, "Wait <tool_call> and see", tools=TOOLS)
    either = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    assert allows(model, call, **either)
    assert allows(model, '{"a": 1}', **either)
    assert not allows(model, "Hi", **either)
    llama = in_format(model, "llama3_json")
    assert allows(llama, 'Say {"name": "Ann"}', tools=TOOLS)
    assert not allows(llama, '{"name": "Ann", "parameters": {}}', tools=TOOLS)
    with pytest.raises(ApiError, match="look like JSON"):
        translated(llama, **either)


def test_only_the_first_chunk_of_a_streamed_call_has_its_id(model):
    body, request = translated(model, tools=TOOLS, stream=True)
    writer = ChatCompletionWriter(body, model, [request])

    def streamed_call(text):
        event = writer.add(RequestOutput(request.id, text=text))
        (choice,) = json.loads(event.removeprefix(b"data: "))["choices"]
        (call,) = choice["delta"]["tool_calls"]
        return call

    first = streamed_call('<tool_call>\n{"name": "order_nothing", "arguments": {')
    assert first.keys() == {"index", "id", "type", "function"}
    assert streamed_call("}") == {"index": 0, "function": {"arguments": "}"}}


def test_tools_calls_and_results_reach_the_prompt(model):
    call = {"id": "1", "function": {"name": "order_nothing", "arguments": '{"é":1}'}}
    messages = [*HI["messages"], {"role": "assistant", "content": None, "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": "1", "content": "done"})

    def prompt(model, **fields):
        request = translated(model, messages=messages, tools=TOOLS, **fields)[1]
        return model.tokenizer.decode(request.prompt)

    inlined = prompt(model)
    native = prompt(in_format(model, "hermes"), chat_template_kwargs={"mood": "calm"})
    for text in (inlined, native):
        assert "is_urgent_delivery" in text
        assert '<tool_call>\n{"name": "order_nothing", "arguments": {"é": 1}}\n</tool_call>' in text
    assert "user\n<tool_response>\ndone" in inlined
    assert native.endswith("[tooldone]calm")


def test_a_prediction_is_drafted_and_changes_nothing(llm, model):
    expected = answer(llm, model, guided_regex="( (red|green|blue|pink|grey)){30}")
    request = translated(model, guided_regex="( (red|green|blue|pink|grey)){30}")[1]
    predicted = replace(request, prediction=tuple(llm.plain(request).tokens))
    (reply,), counts = llm.counted(predicted)
    assert reply.text == expected["message"]["content"]
    assert counts["passes"] < llm.counted(request)[1]["passes"] / 2
    assert translated(model, prediction={"type": "content", "content": "a b"})[1].prediction
