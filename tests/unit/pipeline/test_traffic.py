"""Reading request logs, and resuming in them."""

import gzip
import json
import tracemalloc
from functools import partial

import pytest

from conf.errors import UserError
from pipeline.traffic.log_cursor import LogCursor
from pipeline.traffic.request_log import RequestLog, available_now

zipped = partial(gzip.compress, mtime=0)  # a test's id must be the same on each worker
BODIES = [
    {"messages": [{"role": "user", "content": f"é\u2028語 [{i}]" * 900}], "max_tokens": 9}
    for i in range(3)
]
LINES = "".join(json.dumps(body, ensure_ascii=False) + "\n" for body in BODIES)
ANSWER = {"role": "assistant", "content": "logged"}
FILES = {
    "clean": LINES.encode(),
    "no final newline": LINES.strip().encode(),
    "bom, crlf and blank lines": ("\n" + LINES).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "utf-16": LINES.encode("utf-16"),
    "gzip": zipped(LINES.encode()),
    "array": json.dumps(BODIES).encode(),
    "pretty array in utf-16": json.dumps(BODIES, indent=2).encode("utf-16"),
    "pretty objects": "\n".join(json.dumps(body, indent=1) for body in BODIES).encode(),
    "batch input": "\n".join(json.dumps({"custom_id": "a", "body": b}) for b in BODIES).encode(),
    "loose types and extra keys": LINES.replace('"user"', '"User ", "weight": 1')
    .replace(": 9}", ': "9.0"}')
    .encode(),
    "sharegpt": json.dumps(
        [
            {
                "max_tokens": 9,
                "conversations": [
                    {"from": "human", "value": b["messages"][0]["content"]},
                    {"from": "bard", "value": "x"},
                ],
            }
            for b in BODIES
        ]
    ).encode(),
    "specforge": LINES.replace('"messages"', '"conversations"').encode(),
    "with answers": "\n".join(
        json.dumps(body | {"id": 1, "messages": [*body["messages"], ANSWER]}) for body in BODIES
    ).encode(),
}


def read(tmp_path, content, limit=None):
    (tmp_path / "log").write_bytes(content)
    return RequestLog("traffic", str(tmp_path / "log"), limit)


@pytest.mark.parametrize("kind", FILES)
def test_ordinary_files_read_like_a_clean_one(tmp_path, kind):
    traffic = read(tmp_path, FILES[kind])
    assert ([request.body for request in traffic], traffic.skipped) == (BODIES, 0)
    assert [request.body for request in read(tmp_path, FILES[kind], 2)] == BODIES[:2]


def test_broken_lines_are_skipped_counted_and_named(tmp_path, caplog):
    traffic = read(tmp_path, b'{"messages": [\n7\n{"prompt": "caf\xe9"}\n{}\n' + FILES["clean"])
    assert (len(traffic), traffic.skipped) == (3, 4)
    assert [message.split()[2] for message in caplog.messages] == ["1", "2", "3", "4"]
    assert next(iter(traffic)).where == "line 5"


@pytest.mark.parametrize(
    "content", [b"", b"a,b\n1,2\n", b"[]", b"\x89PNG\r\n\x00", FILES["gzip"][:30]]
)
def test_a_file_with_nothing_usable_is_an_error(tmp_path, content):
    with pytest.raises(UserError, match=r"no usable request|cannot read"):
        read(tmp_path, content)


def test_a_broken_entry_costs_an_array_only_that_entry(tmp_path, caplog):
    text = json.dumps([BODIES[0], {"prompt": "cut"}, *BODIES[1:]], indent=2)
    traffic = read(tmp_path, text.replace('"cut"', '"cut').encode())
    assert [request.body for request in traffic] == BODIES
    assert caplog.messages == ["Skipped line 11 of log: not JSON"]


def test_a_batchs_output_and_embeddings_are_named_for_what_they_are(tmp_path, caplog):
    lines = [{"custom_id": "a", "response": {}}, {"url": "/v1/embeddings", "body": {"input": "a"}}]
    content = "".join(f"{json.dumps(line)}\n" for line in lines).encode()
    assert len(read(tmp_path, content + FILES["clean"])) == 3
    assert "give its input file" in caplog.messages[0]
    assert "no prompt" in caplog.messages[1]


@pytest.mark.parametrize(
    "content", [FILES["clean"] * 300, json.dumps(BODIES * 300).encode()], ids=["lines", "array"]
)
def test_memory_does_not_grow_with_the_file(tmp_path, content):
    tracemalloc.start()
    try:
        assert sum(1 for _ in read(tmp_path, content)) == 900
        assert tracemalloc.get_traced_memory()[1] < 1.5e6 < len(content) / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_followed_log_may_grow_by_any_piece_and_be_rotated(tmp_path, encoding):
    content = LINES.encode(encoding)
    middle = len(content) // 2 | 1  # odd, so that it cuts a UTF-16 character in two
    log = tmp_path / "log"
    log.write_bytes(content[:middle])
    traffic = RequestLog("traffic", str(log), None, follow=True)
    arrivals = traffic.arrivals()

    def new():
        return [request.body for request in available_now(arrivals)]

    assert ([request.body for request in traffic], new()) == (BODIES[:1], [])
    with log.open("ab") as file:
        file.write(content[middle:])
    assert (new(), new()) == (BODIES[1:], [])
    log.rename(tmp_path / "log.1")
    assert new() == []
    log.write_bytes(content)
    assert new() == BODIES
    log.write_text('{"prompt": "emptied", "max_tokens": 1}\n')
    assert (new(), traffic.skipped) == ([{"prompt": "emptied", "max_tokens": 1}], 0)
    log.write_bytes(FILES["gzip"])
    with pytest.raises(UserError, match="follow=true needs"):
        RequestLog("traffic", str(log), None, follow=True)


def test_a_cursor_knows_a_log_by_its_requests_and_waits_for_unfinished_ones(tmp_path):
    def played(content):
        return LogCursor(tmp_path / "cursor", read(tmp_path, content)).played

    traffic = read(tmp_path, FILES["clean"])
    cursor = LogCursor(tmp_path / "cursor", traffic)
    first, second, third = cursor.track(traffic)
    for request, expected in ((third, 0), (first, 1), (second, 3)):
        cursor.finish(request)
        cursor.save()
        assert played(FILES["clean"]) == expected
    assert played(FILES["gzip"]) == played(FILES["clean"] * 2) == 3
    assert played(b'{"prompt": "other"}\n' + FILES["clean"]) == 0


def test_content_parts_keep_only_what_the_endpoint_takes(tmp_path):
    message = {
        "role": "user",
        "content": [{"type": "input_text", "text": "a", "cache_control": {}}],
    }
    (request,) = read(tmp_path, json.dumps({"messages": [message]}).encode())
    assert request.body["messages"][0]["content"] == [{"type": "text", "text": "a"}]
