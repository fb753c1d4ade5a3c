import gzip
import json

import pytest

from conf.errors import UserError
from pipeline.traffic import Traffic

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
    "gzip": gzip.compress(LINES.encode()),
    "array": json.dumps(BODIES).encode(),
    "pretty array in utf-16": json.dumps(BODIES, indent=2).encode("utf-16"),
    "pretty objects": "\n".join(json.dumps(body, indent=1) for body in BODIES).encode(),
    "batch input": "\n".join(json.dumps({"custom_id": "a", "body": b}) for b in BODIES).encode(),
    "loose types and extra keys": LINES.replace('"user"', '"User ", "weight": 1')
    .replace(": 9}", ': "9.0"}')
    .encode(),
    "with answers": "\n".join(
        json.dumps(body | {"id": 1, "messages": [*body["messages"], ANSWER]}) for body in BODIES
    ).encode(),
}


def read(tmp_path, content, limit=None):
    (tmp_path / "log").write_bytes(content)
    return Traffic("traffic", str(tmp_path / "log"), limit)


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
