"""Limits on bodies and connections, and the log of failed requests."""

import json
import logging
import socket
import time

import pytest

from pipeline.cli.config import load_config
from pipeline.launch.model import open_model
from serving.api import served_model
from serving.api.errors import ApiError
from serving.api.http import json_limits
from tests.support.in_process import InProcessServer

HEALTH = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"


@pytest.fixture(scope="module")
def config(tiny_bigram):
    return load_config([f"model={tiny_bigram}", "api.client_seconds=0.5", "api.key=s3cret"])


@pytest.fixture(scope="module")
def server(config):
    with InProcessServer(open_model(config), config) as server:
        yield server


@pytest.mark.parametrize("chunk", [1, 2, 3, 7, 999])
def test_only_what_is_outside_strings_is_counted(monkeypatch, chunk):
    monkeypatch.setattr(json_limits, "CHUNK_BYTES", chunk)
    content = json.dumps([{"a": '\\"[{,\\', "\\\\": '",['}, [1, 2, 3]]).encode()
    counts = {"MAX_CONTAINERS": 3, "MAX_STRINGS": 4, "MAX_VALUES": 4}
    for name, count in counts.items():
        monkeypatch.setattr(json_limits, name, count)
    json_limits.check_size(content)
    for name, count in counts.items():
        with monkeypatch.context() as patch, pytest.raises(ApiError, match=f"over {count - 1} "):
            patch.setattr(json_limits, name, count - 1)
            json_limits.check_size(content)


def test_a_very_long_text_is_counted_in_pieces(config, monkeypatch):
    model, text = open_model(config).served, "one two three " * 400
    whole = model.encode(text, "prompt", add_special_tokens=False)
    monkeypatch.setattr(served_model, "MAX_WHOLE_CHARACTERS", 99)
    monkeypatch.setattr(served_model, "PIECE_CHARACTERS", 50)
    assert model.encode(text, "prompt", add_special_tokens=False, keep_last=40) == whole[-40:]
    assert model.encode(text[:280], "prompt", add_special_tokens=False)[:9] == whole[:9]
    with pytest.raises(ApiError, match="characters exceed"):
        model.encode(text * 2, "prompt", add_special_tokens=False)


@pytest.mark.parametrize("pieces", [[], [HEALTH[:9]], [HEALTH, HEALTH[:9]]])
def test_a_connection_without_whole_headers_is_closed(server, pieces):
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), 30) as connection:
        for piece in pieces:
            connection.sendall(piece)
            time.sleep(0.2)
        assert connection.makefile("rb").read().count(b"200 OK") == pieces.count(HEALTH)


def test_a_connection_is_kept_alive_between_requests(server):
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), 30) as connection:
        for _ in range(2):
            connection.sendall(HEALTH)
            assert b"200 OK" in connection.recv(999)
            time.sleep(0.7)


def test_a_failed_request_is_logged_with_its_id_and_without_its_text(server, caplog):
    caplog.set_level(logging.INFO, "serving")
    headers = {"x-request-id": "mine", "authorization": "Bearer s3cret"}
    for body in {"prompt": "walrus", "n": 0}, {"prompt": "a", "model": "walrus"}:
        server.http.post("/v1/completions", json=body, headers=headers)
    server.http.get("/walrus", headers=headers)
    server.http.get("/v1/models/walrus", headers=headers | {"authorization": "Bearer walrus"})
    assert caplog.messages == [
        "Request mine to /v1/completions got 400: invalid 'n'",
        "Request mine to /v1/completions got 404: model_not_found",
        "Request mine to an unknown route got 404: no such route",
        "Request mine to /v1/models/{name:path} got 401: the key is wrong",
    ]
