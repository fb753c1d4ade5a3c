"""Logs as people have them: each gives the request that the endpoint would get, and its reply."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet
import pytest

from conf.errors import UserError
from pipeline.traffic.log_cursor import LogCursor
from pipeline.traffic.request_log import RequestLog

QUESTION, ANSWER = 'Name a "river", é;\nplease.', "The Nile."
USER, ASSISTANT = {"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}
REQUEST = {"model": "m", "messages": [USER], "temperature": 0.5, "max_tokens": 8, "stream": True}
RESPONSE = {"choices": [{"message": ASSISTANT, "finish_reason": "stop"}]}
SETTINGS = {"temperature": 0.5, "max_tokens": 8}
STREAM = "".join(
    f"data: {json.dumps({'choices': [choice]})}\n\n"
    for choice in (
        {"delta": {"content": "The "}},
        {"index": 1, "delta": {"content": "other choice"}},
        {"delta": {"content": "Nile."}, "finish_reason": "stop"},
    )
)
OUTPUT = [{"type": "message", **ASSISTANT, "content": [{"type": "output_text", "text": ANSWER}]}]
RECORDS = {
    "pair": {"request": REQUEST, "response": RESPONSE},
    "as text": {"request_body": json.dumps(REQUEST), "response_body": json.dumps(RESPONSE)},
    "http": {
        "request": {"url": "http://h/v1/chat/completions?x=1", "body": json.dumps(REQUEST)},
        "response": {"status_code": 200, "body": RESPONSE},
    },
    "stream": {"request": REQUEST, "response": STREAM + "data: [DONE]\n\n"},
    "litellm spend": {"messages": {}, "proxy_server_request": REQUEST, "response": RESPONSE},
    "litellm callback": {"messages": [USER], "model_parameters": SETTINGS, "response": RESPONSE},
    "langfuse": {"input": [USER], "modelParameters": SETTINGS, "output": ASSISTANT},
    "anthropic": {
        "url": "/v1/messages",
        "request": REQUEST,
        "response": {
            **ASSISTANT,
            "content": [{"type": "text", "text": ANSWER}],
            "stop_reason": "x",
        },
    },
    "responses": {
        "request": {"input": QUESTION, "temperature": 0.5, "max_output_tokens": 8},
        "response": {"object": "response", "output": OUTPUT},
    },
    "messages": {"messages": [USER, ASSISTANT], **SETTINGS},
    "alpaca": {"instruction": QUESTION, "input": "", "output": ANSWER, **SETTINGS},
    "orca": {"question": QUESTION, "response": ANSWER, **SETTINGS},
    "trl": {"prompt": [USER], "completion": [ASSISTANT], **SETTINGS},
    "preferences": {"prompt": [USER], "chosen": [ASSISTANT], "rejected": [], **SETTINGS},
}
FUNCTION = {"name": "stock", "parameters": {"type": "object", "properties": {}}}
CALL = {"id": "c", "type": "function", "function": {"name": "stock", "arguments": '{"n": 1}'}}


def read(tmp_path, *records, **options):
    (tmp_path / "log").write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return RequestLog("traffic", str(tmp_path / "log"), None, **options)


def assert_is_the_exchange(request):
    assert [(m["role"], m["content"]) for m in request.body["messages"]] == [("user", QUESTION)]
    assert (float(request.body["temperature"]), request.body["max_tokens"]) == (0.5, 8)
    assert "stream" not in request.body
    assert request.reply.message.content == ANSWER


@pytest.mark.parametrize("kind", RECORDS)
def test_each_usual_record_gives_the_same_request_and_reply(tmp_path, kind):
    (request,) = read(tmp_path, RECORDS[kind])
    assert_is_the_exchange(request)


@pytest.mark.parametrize("write", [json.dumps, repr])
@pytest.mark.parametrize(
    ("delimiter", "encoding"), [(",", "utf-8"), (";", "utf-8-sig"), ("\t", "utf-16")]
)
def test_a_csv_reads_as_spreadsheets_and_pandas_save_it(tmp_path, delimiter, encoding, write):
    text = io.StringIO()
    rows = [["Export"], ["Messages ", "Response", "temperature", "Max Tokens"]]
    rows += [[write([USER]), ANSWER, 0.5, 8.0], [], ["a", "b", 1, 2, "one too many"]]
    csv.writer(text, delimiter=delimiter).writerows(rows)
    (tmp_path / "log.csv").write_bytes(text.getvalue().encode(encoding))
    traffic = RequestLog("traffic", str(tmp_path / "log.csv"), None)
    (request,) = traffic
    assert_is_the_exchange(request)
    assert request.where == "line 3"
    assert traffic.omissions() == ["  1 skipped: it has more than the header's 4 cells"]


def test_parquet_loses_the_nulls_that_its_columns_add(tmp_path):
    tools = [[{"type": "function", "function": {"name": n, "parameters": {n: 1}}}] for n in "ab"]
    rows = [RECORDS["messages"] | {"tools": each} for each in tools]
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "log")
    requests = list(RequestLog("traffic", str(tmp_path / "log"), None))
    assert_is_the_exchange(requests[1])
    assert [request.body["tools"] for request in requests] == tools
    (tmp_path / "log").write_bytes((tmp_path / "log").read_bytes()[:-20])
    with pytest.raises(UserError, match="cannot read"):
        RequestLog("traffic", str(tmp_path / "log"), None)


def test_a_batchs_output_is_joined_to_its_input_in_any_order(tmp_path):
    lines = [
        {"custom_id": "failed", "response": {"status_code": 500, "body": {"error": {"code": 1}}}},
        {"custom_id": "good", "response": {"status_code": 200, "body": RESPONSE}},
    ]
    (tmp_path / "out").write_text("\n".join(map(json.dumps, lines)))
    inputs = [{"custom_id": name, "body": REQUEST} for name in ("good", "failed", "missing")]
    good, failed, missing = read(tmp_path, *inputs, batch_output=str(tmp_path / "out"))
    assert_is_the_exchange(good)
    assert failed.reply is missing.reply is None


def test_tools_calls_and_formats_are_kept_in_every_protocol(tmp_path):
    history = [USER, {"role": "assistant", "tool_calls": [CALL]}]
    history.append({"role": "tool", "tool_call_id": "c", "content": "12"})
    use = {"type": "tool_use", "id": "c", "name": "stock", "input": {"n": 1}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": "12"}
    json_object = {"type": "json_object"}
    requests = read(
        tmp_path,
        {"messages": history, "functions": [FUNCTION], "response_format": json_object},
        {
            "messages": [
                USER,
                {"role": "assistant", "content": [use]},
                USER | {"content": [result]},
            ],
            "tools": [{"name": "stock", "input_schema": FUNCTION["parameters"]}],
        },
        {
            "input": [
                USER,
                {"type": "function_call", "call_id": "c", **CALL["function"]},
                {"type": "function_call_output", "call_id": "c", "output": "12"},
            ],
            "tools": [{"type": "function", **FUNCTION}],
        },
        {
            "conversations": [
                {"from": "human", "value": QUESTION},
                {"from": "function_call", "value": '{"name": "stock", "arguments": {"n": 1}}'},
                {"from": "observation", "value": "12"},
            ],
            "tools": json.dumps([FUNCTION]),
        },
    )
    assert len(requests) == 4
    for request in requests:
        _, called, returned = request.body["messages"]
        assert called["tool_calls"][0]["function"] == CALL["function"]
        assert (returned["role"], returned["content"]) == ("tool", "12")
        assert request.body["tools"][0]["function"]["parameters"] == FUNCTION["parameters"]
    assert next(iter(requests)).body["response_format"] == json_object


def test_whatever_is_left_out_is_counted_with_its_cause(tmp_path):
    traffic = read(
        tmp_path,
        REQUEST | {"learn": False},
        {"learn": False, "request": REQUEST},
        {"messages": [USER], "model_parameters": {"extra_body": {"learn": False}}},
        {"messages": [USER | {"content": [{"type": "image_url"}]}]},
        REQUEST | {"seed": "x", "took_ms": 3},
        {"request": REQUEST, "response": {"what": 1}},
    )
    assert [request.reply for request in traffic] == [None, None]
    account = "\n".join(traffic.omissions())
    assert '3 skipped: it has "learn": false' in account
    assert "the server takes text only" in account
    assert all(f"1 without '{name}'" in account for name in ("seed", "took_ms", "the reply"))


def test_a_position_from_the_release_is_found_among_records_that_it_could_not_read(tmp_path):
    traffic = read(tmp_path, RECORDS["pair"], REQUEST, RECORDS["pair"], REQUEST)
    stored = list(traffic)[1].release_digest
    (tmp_path / "cursor").write_text(json.dumps({"format": 1, "places": [stored]}))
    assert stored == next(iter(read(tmp_path, REQUEST))).release_digest
    traffic = read(tmp_path, RECORDS["pair"], REQUEST, RECORDS["pair"], REQUEST)
    assert LogCursor(tmp_path / "cursor", traffic).played == 2
