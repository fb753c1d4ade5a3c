"""One server with API keys: access, limits, the status page, privacy and erasure.

The tests run in order. The erasure needs the engine's periodic save, so the others go before it.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import openai
import pytest
import redis
from playwright.sync_api import expect, sync_playwright

from datastore.damaged import set_aside
from datastore.registry.model_registry import Registry
from serving.models.loader.loading import open_checkpoint
from tests.support.servers import QUICK_TINY, UNTUNED, Server, alive, chat_requests, wait_for

pytestmark = pytest.mark.long

KEYS = """\
admin: s3cret-admin
tenants:
  sales: {keys: [s3cret-sales, s3cret-spare], learning: shared}
  legal: {keys: s3cret-legal}
  clinic: {keys: s3cret-clinic, learning: off}
"""
MODEL_NAME = "<i>tiny</i>"
# Each tenant's requests hold its marker, so that its text can be found wherever it is stored.
MARKERS = {
    "sales": " quartz walrus juggles nine copper lanterns",
    "legal": " velvet otter audits seven marble kettles",
    "clinic": " amber heron stitches twelve hollow trumpets",
}
REQUEST_COUNTS = {"legal": 14, "clinic": 3, "sales": 40}
HI = {"prompt": "Hi", "max_tokens": 4, "learn": False}


def bearer(key):
    return {"authorization": f"Bearer s3cret-{key}"}


def complete(server, body, key="flag"):
    return server.http.post("/v1/completions", json=body, headers=bearer(key))


def send_marked_traffic(server, tenant):
    """Send the tenant's requests. The first reply repeats the marker, so the indexes hold it."""
    marker = MARKERS[tenant]
    for number, body in enumerate(chat_requests(REQUEST_COUNTS[tenant])):
        body["messages"].append({"role": "user", "content": "Say" + marker})
        body |= {"guided_choice": [marker]} if number == 0 else {"temperature": 0}
        reply = server.http.post("/v1/chat/completions", json=body, headers=bearer(tenant))
        assert reply.is_success, reply.text


@pytest.fixture(scope="module")
def server(tiny_bigram, tmp_path_factory):
    """A server that has had each tenant's traffic, and has learned a drafter."""
    folder = tmp_path_factory.mktemp("tenants")
    (folder / "keys.yaml").write_text(KEYS)
    options = [*QUICK_TINY, UNTUNED, "api.keys_file=keys.yaml", "--api-key", "s3cret-flag"]
    options += ["--served-model-name", MODEL_NAME, "--max-model-len=200"]
    options += ["api.max_queue=20", "api.client_seconds=2", "api.max_body_mb=1"]
    with Server(tiny_bigram, folder / "home", *options) as server:
        server.http.headers.update(bearer("admin"))
        for tenant in REQUEST_COUNTS:
            send_marked_traffic(server, tenant)
        server.wait_for_promotion()
        server.wait_for_idle_trainer(traces=REQUEST_COUNTS["sales"])
        yield server
    assert "Traceback" not in server.log


@pytest.fixture
def keys_file(server):
    """The server's file of keys, which is put back after the test."""
    file = server.home.parent / "keys.yaml"
    yield file
    file.write_text(KEYS)


def test_each_key_opens_only_its_own_routes(server):
    def codes(route, method="GET"):
        """Return the status codes for no key, a wrong one, two tenants' and the admin's."""
        headers = [{"authorization": ""}, *map(bearer, ["wrong", "spare", "flag", "admin"])]
        return [server.http.request(method, route, headers=each).status_code for each in headers]

    assert codes("/v1/models") == [401, 401, 200, 200, 403]
    assert codes("/v1/chat/completions", "POST") == [401, 401, 400, 400, 403]
    assert codes("/admin/status") == codes("/admin/timeline") == [401, 401, 403, 403, 200]
    assert codes("/admin/tenants/a,b", "DELETE") == [401, 401, 403, 403, 400]
    assert codes("/admin/drafters/99/pin", "PUT") == [401, 401, 403, 403, 409]
    assert codes("/admin/drafters/x/champion", "DELETE") == [401, 401, 403, 403, 400]
    assert codes("/health") == codes("/metrics") == [200] * 5
    with pytest.raises(openai.AuthenticationError):
        server.client.models.list()
    listed = server.client.with_options(api_key="s3cret-legal").models.retrieve(MODEL_NAME)
    assert (listed.id, listed.root, listed.max_model_len) == (MODEL_NAME, server.model, 200)


def test_keys_change_without_a_restart_and_a_broken_file_changes_nothing(server, keys_file):
    keys_file.write_text(KEYS.replace("s3cret-spare", "s3cret-new"), "utf-16", newline="\r\n")
    assert complete(server, HI, "spare").status_code == 401
    assert complete(server, HI, "new").status_code == 200

    keys_file.write_text("tenants: [s3cret-oops")
    assert complete(server, HI, "new").is_success
    assert "line 1" in server.status()["parts"]["keys"]

    keys_file.write_text(KEYS)
    assert server.status()["parts"]["keys"] is None


def test_a_prefix_is_reused_only_within_its_tenant(server):
    def reused_tokens(key):
        before = server.status()["engine"]["reused_tokens"]
        complete(server, HI | {"prompt": list(range(100, 140))}, key)
        return server.status()["engine"]["reused_tokens"] - before

    assert [reused_tokens(key) for key in ("sales", "legal", "spare")] == [0, 0, 32]


def raw_request(server, content_length, body=b""):
    """Send a completion request on a socket with a tiny receive buffer, and return the socket."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
    connection.settimeout(30)
    connection.connect(("127.0.0.1", server.http.base_url.port))
    head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer s3cret-flag\r\n"
    connection.sendall(f"{head}Content-Length: {content_length}\r\n\r\n".encode() + body)
    return connection


def test_a_body_that_is_too_large_or_too_slow_is_refused(server):
    with raw_request(server, 1 << 30) as huge, raw_request(server, 99, b"{") as slow:
        assert huge.recv(12) == b"HTTP/1.1 413"
        assert slow.recv(12) == b"HTTP/1.1 408"
    chunks = iter([b" " * (1 << 20), b"{}"])
    assert server.http.post("/tokenize", content=chunks).status_code == 413


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"guided_json": json.loads('{"items":' * 250 + "{}" + "}" * 250)}, "nested over 200"),
        ({"n": 129}, "n: "),
        ({"n": 21}, "api.max_queue"),
        ({"logit_bias": dict.fromkeys(range(5000), "x")}, "over 4096"),
        ({"max_tokens": 200}, "200 tokens"),
    ],
)
def test_a_request_over_a_limit_is_refused(server, fields, message):
    reply = complete(server, HI | fields)
    assert reply.status_code == 400
    assert message in reply.json()["error"]["message"]


def test_a_full_queue_is_a_429_until_the_client_that_stopped_reading_is_dropped(server):
    body = HI | {"n": 20, "max_tokens": 190, "ignore_eos": True, "logprobs": 20, "stream": True}
    content = json.dumps(body).encode()
    with raw_request(server, len(content), content) as stalled:
        assert stalled.recv(12) == b"HTTP/1.1 200"
        refusal = complete(server, HI)
        assert refusal.status_code == 429
        assert refusal.headers["retry-after"] == "1"
        wait_for(lambda: complete(server, HI).is_success, 60, "its places to be freed")
        wait_for(lambda: server.status()["engine"]["cache_used"] == 0, 30, "its cache to be freed")


@pytest.mark.skipif(not shutil.which("chromium") and not os.environ.get("CI"), reason="no chromium")
def test_the_status_page_asks_for_the_admin_key_and_shows_the_learning(server, keys_file):
    wait_for(lambda: server.http.get("/admin/timeline").json(), 20, "a point of the timeline")
    expect.set_options(timeout=30_000)
    urls, errors = [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(f"{server.url}/admin")
        for key, shown in (("s3cret-sales", "needs the admin key"), ("s3cret-admin", MODEL_NAME)):
            page.get_by_label("Admin key").fill(key)
            page.get_by_role("button").click()
            expect(page.get_by_text(shown)).to_be_visible()
        expect(page.get_by_text("became v1")).to_be_visible()
        expect(page.locator("#chart circle").first).to_be_visible()
        expect(page.locator("#trainer")).to_contain_text("The trainer waits for")
        expect(page.locator("#sources")).to_contain_text("Past replies")
        newest = page.locator("#versions tr").first
        for button, fate in ("Roll back", "by hand"), ("Pin", "pinned"), ("Unpin", "rejected"):
            newest.get_by_role("button", name=button, exact=True).click()
            expect(newest).to_contain_text(fate)
            is_served = newest.inner_text().startswith(f"v{server.drafter_version()} ")
            assert is_served == (fate == "pinned")
        expect(page.locator("#figures dd").first).to_contain_text("×")
        expect(page.locator("#parts .bad")).to_have_count(0)
        keys_file.write_text("")
        expect(page.locator("#parts .bad")).to_contain_text("earlier keys still hold")
    assert not errors
    assert all(url.startswith(f"{server.url}/admin") for url in urls)


def test_schemathesis_finds_no_5xx(server, tmp_path):
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    command += ["--checks=not_a_server_error", "--phases=fuzzing", "--max-examples=40", "--seed=1"]
    command += ["--header", "Authorization: Bearer s3cret-clinic", "--suppress-health-check=all"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:]


def everything_stored(server):
    """Return the content of each file under home, MLflow's too, and a dump of each Redis key."""
    title = Path(f"/proc/{server.actor('redis-server').pid}/cmdline").read_text().split()
    client = redis.Redis(unix_socket_path=title[1].strip("\0").removeprefix("unixsocket:"))
    client.config_set("rdbcompression", "no")
    keys = {f"redis {key}": client.dump(key) for key in client.scan_iter()}
    files = {str(file): file.read_bytes() for file in server.home.rglob("*") if file.is_file()}
    return keys | files


def holding(contents, *needles):
    """Return the names of the contents that hold any of the needles."""
    return [name for name, content in contents.items() if any(n in content for n in needles)]


def places_with_marker(server, tenant):
    """Return what holds the tenant's marker: as text, or as token ids in JSON or in binary."""
    tokens = server.http.post("/tokenize", json={"prompt": MARKERS[tenant]}).json()["tokens"][:5]
    as_json = [separator.join(map(str, tokens)).encode() for separator in (",", ", ")]
    as_binary = [b"".join(token.to_bytes(size, "little") for token in tokens) for size in (4, 8)]
    as_text = MARKERS[tenant].strip().encode()
    return holding(everything_stored(server), as_text, *as_json, *as_binary)


def is_in_the_index_and_in_redis(server, tenant):
    places = " ".join(places_with_marker(server, tenant))
    assert "mlflow" not in places
    return all(place in places for place in ("engine.json", "appendonly", "redis b'"))


def test_erasing_a_tenant_leaves_nothing_of_it_and_all_of_the_others(server):
    registry = Registry(None, server.home, open_checkpoint(server.model).fingerprint)
    assert {tenant for version in registry.versions() for tenant in version.tenants} == {"sales"}
    status = server.status()
    assert status["traces"]["stored"] == REQUEST_COUNTS["sales"] + REQUEST_COUNTS["legal"]
    trained_on = status["trainer"]["training_traces"] + status["trainer"]["held_out_traces"]
    assert trained_on <= REQUEST_COUNTS["sales"]
    assert not places_with_marker(server, "clinic")
    wait_for(lambda: is_in_the_index_and_in_redis(server, "sales"), 60, "the index to be saved")
    assert list(server.home.rglob("trainer/*.safetensors"))
    (server.home / "stray").write_text(MARKERS["sales"])
    set_aside(server.home, server.home / "stray", "a test")

    assert server.http.delete("/admin/tenants/sales").json() == {"tenant": "sales", "erased": True}

    assert not places_with_marker(server, "sales")
    assert is_in_the_index_and_in_redis(server, "legal")
    assert holding(everything_stored(server), b"sales") == []
    assert all("features" in file.parts for file in server.home.rglob("*.safetensors"))
    assert registry.versions() == []
    status = server.status()
    assert status["drafter"]["version"] is None
    features = list(server.home.glob("features/*"))
    assert status["traces"]["stored"] == len(features) == REQUEST_COUNTS["legal"]
    assert not any(status["parts"].values())
    assert complete(server, HI, "sales").is_success


def test_no_log_or_file_holds_a_key_and_no_log_a_prompt(server):
    raylet = next(child for child in alive(server.children()) if child.name() == "raylet")
    option = next(word for word in raylet.cmdline() if word.startswith("--session_dir="))
    ray_logs = Path(option.removeprefix("--session_dir="), "logs")
    logs = {str(file): file.read_bytes() for file in ray_logs.rglob("*") if file.is_file()}
    logs["the command's"] = server.log.encode()
    assert len(logs) > 5
    assert holding(logs | everything_stored(server), b"s3cret") == []
    assert holding(logs, b"walrus", b"otter") == []
    for line in "Started the engine in", "promoted as version 1", "got 401: the key is wrong":
        assert line in server.log
