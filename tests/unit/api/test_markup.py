"""Each family's reasoning and calls, through the grammar, the parser and the three protocols.

The replies are scripted, and go through the engine's own detokenizer.
"""

import json
import random
from functools import partial
from typing import Annotated, Literal

import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent

from conf.keys import Tenant
from conf.schema import Config
from pipeline.launch.model import open_model
from serving.api.anthropic.protocol import MessagesRequest
from serving.api.anthropic.routes import prepare_message
from serving.api.body import parse
from serving.api.chat.arguments import write_arguments
from serving.api.chat.markup import REASONING_FORMATS, TOOL_FORMATS
from serving.api.errors import ApiError
from serving.api.openai.protocol import ChatCompletionRequest, CompletionRequest
from serving.api.openai.routes import prepare_chat, prepare_completion
from serving.api.responses.protocol import ResponsesRequest
from serving.api.responses.routes import prepare_response
from serving.core.outputs import RequestOutput
from serving.tokenizer.detokenizer import IncrementalDetokenizer
from tests.support.markup import grammar_allows, in_markup, with_markers

HI = [{"role": "user", "content": "Hi"}]
FAMILIES = {  # by tool format, the reasoning that goes with it
    "hermes": "qwen3",
    "qwen3_xml": "qwen3",
    "llama3_json": None,
    "mistral": "mistral",
    "granite": None,
    "gemma4": "gemma4",
    "openai": "openai_gptoss",
}
STRINGS = ["", "7", "null", "a b", 'say "}" \\ é 語', "two\nlines\n", "<b>, [x]: {y}", "</param"]


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(9, ge=0, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    name: str
    friends: list["Dog"] = []


class Visit(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    note: str
    limit: int | None = None
    urgent: bool = False
    size: Literal["small", "large"] = "small"
    fees: dict[str, float] = {}
    span: tuple[int, str] = (0, "")
    code: str = pydantic.Field("ab", pattern="^[a-z]+$", max_length=4)


# As Zod writes an object with an email address, a record and a union.
ZOD = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {
        "to": {"type": "string", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z.]+$"},
        "tags": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {}},
        "copies": {"type": ["integer", "null"], "maximum": 9007199254740991},
        "again": {"$ref": "#/properties/copies"},
    },
    "required": ["to"],
    "additionalProperties": False,
}
FUNCTIONS = [
    {"name": "visit", "parameters": Visit.model_json_schema()},
    {"name": "visit.mail", "parameters": ZOD},
    {"name": "rest", "parameters": None},
]


def shuffled(rng, required, **optional):
    items = [*required.items(), *(item for item in optional.items() if rng.random() < 0.6)]
    return dict(rng.sample(items, len(items)))


def random_call(rng):
    text = partial(rng.choice, STRINGS)
    friend = shuffled(rng, {"kind": "dog", "name": text()})
    dog = shuffled(rng, {"kind": "dog", "name": text()}, friends=[friend, friend], age=3)
    visit = shuffled(
        rng,
        {"pet": rng.choice([dog, shuffled(rng, {"kind": "cat"}, lives=7)]), "note": text()},
        limit=rng.choice([None, -12]),
        urgent=True,
        size="large",
        fees={"a b": -1.5e-07, "c": 2},
        span=[1, text()],
        code="xyz",
    )
    mail = shuffled(rng, {"to": "a.b@c.de"}, tags={"k": [None, text()]}, copies=None, again=4)
    return rng.choice([("visit", visit), ("visit", visit), ("visit.mail", mail), ("rest", {})])


def random_reply(rng, family):
    """Return a reply as the model would write it, with its reasoning, its text and its calls."""
    tools, markers = TOOL_FORMATS[family], REASONING_FORMATS.get(FAMILIES[family])
    form = rng.choice(tools.forms)
    calls = [random_call(rng) for _ in range(rng.randint(0, 2 if form.separator else 1))]
    text = "Well,\n1 <b" if not calls or (tools.may_follow_text and rng.random() < 0.5) else ""
    reasoning = 'No <tool_call>\n{"name": "rest"}\n\nyet' if markers and rng.random() < 0.7 else ""
    written = ""
    if reasoning:
        gap = "" if markers.answer_starts else "\n"
        written += markers.start + gap + reasoning + gap + markers.end + gap * 2
    if text:
        written += rng.choice(markers.answer_starts or [""]) + text if markers else text
    if calls:
        written += tools.after_text if text else ""
        written += form.write([(name, write_arguments(tools.syntax, args)) for name, args in calls])
    return written, reasoning, text, calls


@pytest.fixture(scope="module")
def base(tiny_chat):
    return with_markers(open_model(Config(model=str(tiny_chat))).served, tiny_chat)


def chat(model, history=(), functions=FUNCTIONS, **fields):
    tools = [{"type": "function", "function": function} for function in functions]
    body = {"messages": [*HI, *history], "tools": tools, **fields}
    return prepare_chat(parse(ChatCompletionRequest, body, strict=True), model, Tenant())


def respond(model, history=(), **fields):
    tools = [{"type": "function", **function} for function in FUNCTIONS]
    body = {"input": [*HI, *history], "tools": tools, **fields}
    return prepare_response(parse(ResponsesRequest, body, strict=True), model, Tenant())


def message(model, history=(), **fields):
    tools = [{"name": each["name"], "input_schema": each["parameters"]} for each in FUNCTIONS]
    body = {"messages": [*HI, *history], "tools": tools, **fields}
    return prepare_message(parse(MessagesRequest, body, strict=True), model, Tenant())


def play(model, generation, text, rng=None, cut=None):
    """Have the engine say this text. Return the whole reply, or with `rng` a stream's events."""
    (request,), writer = generation
    decode = partial(model.tokenizer.decode, skip_special_tokens=True)
    detokenizer = IncrementalDetokenizer.for_request(request, decode)
    tokens, unsent, stream = model.tokenizer.encode(text, False)[:cut], [], b""
    for count, token in enumerate(tokens, 1):
        detokenizer.push(token)
        unsent.append(token)
        finish = ("length" if cut else "stop") if count == len(tokens) else None
        if finish or (rng and rng.random() < 0.7):
            taken = detokenizer.take(final=bool(finish))
            stream += writer.add(RequestOutput(request.id, unsent, taken, finish=finish))
            unsent = []
    if not rng:
        return writer.whole()
    lines = (stream + writer.end_stream(None)).decode().split("\n")
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


def chat_parts(deltas):
    calls = []
    for call in (call for delta in deltas for call in delta.get("tool_calls", [])):
        if "id" in call:
            calls.append([call["function"]["name"], ""])
        calls[call.get("index", -1)][1] += call["function"]["arguments"]
    reasoning = "".join(delta.get("reasoning", "") for delta in deltas)
    return reasoning, "".join(delta["content"] or "" for delta in deltas), calls


def joined(events, kind, *path):
    found = [event for event in events if event["type"] == kind]
    for key in path:
        found = [each[key] for each in found if key in each]
    return "".join(found)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_right_reply_in_any_order_is_allowed_and_read_back(base, family):
    model, rng = in_markup(base, family, FAMILIES[family]), random.Random(family)
    for _ in range(12):
        written, reasoning, text, calls = random_reply(rng, family)
        generation = chat(model)
        assert grammar_allows(model, generation.requests[0], written), written
        (choice,) = play(model, generation, written)["choices"]
        *texts, found = chat_parts([choice["message"]])
        assert texts == [reasoning, text]
        assert [(name, json.loads(arguments)) for name, arguments in found] == calls
        assert choice["finish_reason"] == ("tool_calls" if calls else "stop")


@pytest.mark.parametrize("family", FAMILIES)
def test_cut_anywhere_the_protocols_agree_streamed_or_not_and_take_it_back(base, family):
    model, rng = in_markup(base, family, FAMILIES[family]), random.Random(family)
    for _ in range(10):
        written = random_reply(rng, family)[0]
        cut = rng.choice([None, *[rng.randint(1, len(model.tokenizer.encode(written, False)))] * 4])
        run = partial(play, model, text=written, cut=cut)

        whole = run(chat(model))["choices"][0]["message"]
        chunks = run(chat(model, stream=True), rng=rng)
        reasoning, text, calls = parts = chat_parts([whole])
        assert chat_parts([chunk["choices"][0]["delta"] for chunk in chunks]) == parts
        arguments = "".join(arguments for _, arguments in calls)
        prompt = chat(model, [whole, *HI]).requests[0].prompt

        response = run(respond(model))
        assert Response.model_validate(response).output_text == text
        events = run(respond(model, stream=True), rng=rng)
        pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
        assert joined(events, "response.reasoning_text.delta", "delta") == reasoning
        assert joined(events, "response.output_text.delta", "delta") == text
        assert joined(events, "response.function_call_arguments.delta", "delta") == arguments
        if response["output"]:
            assert respond(model, [*response["output"], *HI]).requests[0].prompt == prompt

        reply = run(message(model))
        uses = [
            block for block in Message.model_validate(reply).content if block.type == "tool_use"
        ]
        assert [use.name for use in uses] == [name for name, _ in calls]
        events = run(message(model, stream=True), rng=rng)
        pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
        assert joined(events, "content_block_delta", "delta", "thinking") == reasoning
        assert joined(events, "content_block_delta", "delta", "text") == text
        assert joined(events, "content_block_delta", "delta", "partial_json") == arguments
        turn = {"role": "assistant", "content": reply["content"]}
        assert message(model, [turn, *HI]).requests[0].prompt == prompt or cut


def test_every_prefix_of_a_calls_arguments_is_taken_as_history(base):
    arguments = json.dumps({"a": [True, None, -1.5e-07, {}], "é": '😀\\"', "b": {"c": 10}})
    for length in range(len(arguments)):
        call = {"id": "1", "function": {"name": "rest", "arguments": arguments[:length]}}
        (request,), _ = chat(base, [{"role": "assistant", "tool_calls": [call]}], functions=[])
        assert '"name": "rest"' in base.tokenizer.decode(request.prompt)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_wrong_call_is_not_allowed(base, family):
    model, tools = in_markup(base, family, FAMILIES[family]), TOOL_FORMATS[family]
    (request,), _ = chat(model)
    right = {"note": "", "pet": {"kind": "cat"}}

    def allows(name, arguments, edit=lambda text: text):
        written = edit(write_arguments(tools.syntax, arguments))
        return grammar_allows(model, request, tools.forms[0].write([(name, written)]))

    assert allows("visit", right)
    assert not allows("visit.other", right)
    assert not allows("visit", {"note": ""})
    assert not allows("rest", {"note": ""})
    assert not allows("visit", right | {"size": "small"}, lambda text: text.replace("size", "note"))
    wrongs = [{"limit": "many"}, {"size": "huge"}, {"code": "A"}, {"code": "abcde"}]
    for wrong in [*wrongs, {"pet": {"kind": "cat", "lives": 10}}, {"pet": {"kind": "dog"}}]:
        assert not allows("visit", right | wrong), wrong


def test_a_call_may_be_compact_and_use_escapes(base):
    call = '<tool_call>\n{"name": "visit", "arguments": ARGUMENTS}\n</tool_call>'
    compact = r'{"pet":{"kind":"cat"},"note":"\u00e9\/"}'
    assert grammar_allows(base, chat(base).requests[0], call.replace("ARGUMENTS", compact))


@pytest.mark.parametrize("family", ["hermes", "qwen3_xml", "gemma4"])
def test_a_strict_schema_is_kept_or_refused_by_its_name_and_the_cause(base, family):
    model = in_markup(base, family)
    with pytest.raises(ApiError, match=r"visit\.mail is strict.*look-around"):
        chat(model, functions=[FUNCTIONS[1] | {"strict": True}])
    schema = {
        "additionalProperties": {"$ref": "#/$defs/n"},
        "$defs": {"n": {"type": "integer"}},
        "minProperties": 1,
    }
    function = {"name": "f", "parameters": schema, "strict": True}
    if family != "hermes":
        with pytest.raises(ApiError, match=r"f is strict.*minProperties"):
            chat(model, functions=[function])
        return
    (request,), _ = chat(model, functions=[function])
    for arguments, allowed in (("{}", False), ('{"a": 1}', True)):
        call = TOOL_FORMATS[family].forms[0].write([("f", arguments)])
        assert grammar_allows(model, request, call) == allowed


@pytest.mark.parametrize("family", ["hermes", "qwen3_xml", "gemma4"])
@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#"},
        {"properties": {f"p{i}": {"type": "integer"} for i in range(500)}},
        {"properties": {"": {"type": "wizard"}, "b": False, "c": {"enum": []}}, "required": 3},
        {"properties": {"a": {"items": 1, "type": "array", "minItems": "2"}, "b": {"$ref": "x"}}},
        {"anyOf": [{"required": ["a"]}, {"required": ["b"]}], "properties": {"a": {}, "b": {}}},
    ],
)
def test_no_schema_disables_the_tools_unless_it_is_strict(base, family, schema):
    model = in_markup(base, family)
    (request,), _ = chat(model, functions=[{"name": "f", "parameters": schema}])
    tools = TOOL_FORMATS[family]
    arguments = write_arguments(tools.syntax, {"p400": 1, "p2": 2})
    assert grammar_allows(model, request, tools.forms[0].write([("f", arguments)]))


@pytest.mark.parametrize("name", REASONING_FORMATS)
def test_a_format_or_a_required_call_comes_after_the_reasoning(base, name):
    model, markers = in_markup(base, "hermes", name), REASONING_FORMATS[name]
    thought = markers.start + "Hm." + markers.end
    answer = thought + "".join(markers.answer_starts[:1])
    generation = chat(model, functions=[], response_format={"type": "json_object"})
    assert not grammar_allows(model, generation.requests[0], answer + "No")
    assert grammar_allows(model, generation.requests[0], answer + "{}")
    reply = play(model, generation, answer + "{}")
    assert chat_parts([reply["choices"][0]["message"]]) == ("Hm.", "{}", [])
    counted = reply["usage"]["completion_tokens_details"]["reasoning_tokens"]
    assert counted == len(model.tokenizer.encode(thought, False))
    (request,), _ = chat(model, tool_choice="required")
    assert not grammar_allows(model, request, answer + "No")
    assert grammar_allows(
        model, request, thought + TOOL_FORMATS["hermes"].forms[0].write([("rest", "{}")])
    )


# It opens the reasoning itself, as Qwen3.5's does.
THINKING = (
    "{% for m in messages %}[{{ m.reasoning_content }}|{{ m.content }}]{% endfor %}"
    "{{ reasoning_effort }}<think>\n{% if enable_thinking is false %}</think>{% endif %}"
)


def test_chat_completions_keep_the_reasoning_in_the_text_unless_there_is_a_parser(base):
    text = 'Use <tool_call>\n{"name": "rest", "arguments": {}}?\n</think>\n\nNo.'
    plain = in_markup(base, template=THINKING)
    assert grammar_allows(plain, chat(plain).requests[0], text)
    assert chat_parts([play(plain, chat(plain), text)["choices"][0]["message"]]) == ("", text, [])
    assert Response.model_validate(play(plain, respond(plain), text)).output_text == "No."
    parsed = in_markup(base, reasoning_parser="auto", template=THINKING)
    assert play(parsed, chat(parsed), text)["choices"][0]["message"]["content"] == "No."
    unthinking = chat(parsed, enable_thinking=False)
    assert play(parsed, unthinking, "No.")["choices"][0]["message"]["content"] == "No."


def test_each_protocols_switches_and_earlier_reasoning_reach_the_template(base):
    model = in_markup(base, template=THINKING)

    def prompt(generation):
        return model.tokenizer.decode(generation.requests[0].prompt)

    for generation in (
        chat(model, reasoning_effort="none"),
        chat(model, chat_template_kwargs={"enable_thinking": False, "unused": 1}),
        respond(model, reasoning={"effort": "none"}),
        message(model, thinking={"type": "disabled"}),
    ):
        assert prompt(generation).endswith("</think>")
    assert prompt(message(model, output_config={"effort": "max"})).endswith("high<think>\n")
    earlier = {"role": "assistant", "content": "B", "reasoning": "A"}
    assert "[A|B]" in prompt(chat(model, [earlier, *HI]))


def test_a_suffix_is_filled_in_and_special_tokens_are_shown_on_request(base):
    def complete(**fields):
        return prepare_completion(parse(CompletionRequest, fields), base, Tenant())

    (request,), _ = complete(prompt="a", suffix="c")
    assert base.tokenizer.decode(request.prompt) == "<|fim_prefix|>a<|fim_suffix|>c<|fim_middle|>"
    for skip, text in ((True, "xy"), (False, "x[ARGS]y")):
        generation = complete(prompt="a", skip_special_tokens=skip)
        assert play(base, generation, "x[ARGS]y")["choices"][0]["text"] == text
