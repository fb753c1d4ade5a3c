"""One server with keys: access, limits, the status page, privacy and erasure."""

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

from datastore.registry.model_registry import Registry
from pipeline.traffic.demo_workload import demo_workload
from serving.models.loader.loading import open_checkpoint
from tests.support.servers import QUICK, UNTUNED, Server, alive, wait_for

KEYS = """\
admin: s3cret-admin
tenants:
  sales: {keys: [s3cret-sales, s3cret-spare], learning: shared}
  legal: {keys: s3cret-legal}
  clinic: {keys: s3cret-clinic, learning: off}
"""
NAME = "<i>tiny</i>"
MARKERS = {
    "sales": "quartz walrus juggles nine copper lanterns",
    "legal": "velvet otter audits seven marble kettles",
    "clinic": "amber heron stitches twelve hollow trumpets",
}
LESSONS = [request.body | {"max_tokens": 16} for request in demo_workload(40, 2)[0]]
HI = {"prompt": "Hi", "max_tokens": 4, "learn": False}


def key(name):
    return {"authorization": f"Bearer s3cret-{name}"}


@pytest.fixture(scope="module")
def server(parrot, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tenants")
    (folder / "keys.yaml").write_text(KEYS)
    options = [*QUICK, UNTUNED, "train.learning_rate=0.01", "train.vocabulary=512"]
    options += ["api.keys_file=keys.yaml", "--api-key", "s3cret-flag", "--served-model-name", NAME]
    options += ["--max-model-len=200", "api.max_queue=20", "api.client_seconds=2"]
    with Server(parrot, folder / "home", *options, "api.max_body_mb=1") as server:
        server.http.headers.update(key("admin"))
        yield server
    assert "Traceback" not in server.log


def post(server, body, name="flag", route="/v1/completions"):
    return server.http.post(route, json=body, headers=key(name))


def teach(server, tenant, bodies):
    """Each reply repeats the marker, so that the indexes hold it too."""
    for body in bodies:
        marker = " " + MARKERS[tenant]
        marked = {"messages": [*body["messages"], {"role": "user", "content": "Say" + marker}]}
        options = {"guided_choice": [marker]} if body is bodies[0] else {"temperature": 0}
        assert post(server, body | marked | options, tenant, "/v1/chat/completions").is_success


@pytest.fixture(scope="module")
def learned(server):
    for tenant, count in (("legal", 14), ("clinic", 3), ("sales", 40)):
        teach(server, tenant, LESSONS[:count])
    wait_for(lambda: server.status()["drafter"]["version"], 200, "a promotion")
    wait_for(lambda: server.status()["trainer"]["state"] == "waiting", 200, "training to end")


def test_each_key_opens_its_own_doors(server):
    def codes(route, method="GET"):
        names = ["wrong", "spare", "flag", "admin"]
        sent = [{"authorization": ""}, *map(key, names)]
        return [server.http.request(method, route, headers=h).status_code for h in sent]

    assert codes("/v1/models") == [401, 401, 200, 200, 403]
    assert codes("/v1/chat/completions", "POST") == [401, 401, 400, 400, 403]
    assert codes("/admin/status") == codes("/admin/timeline") == [401, 401, 403, 403, 200]
    assert codes("/admin/tenants/a,b", "DELETE") == [401, 401, 403, 403, 400]
    assert codes("/health") == codes("/metrics") == [200] * 5
    with pytest.raises(openai.AuthenticationError):
        server.client.models.list()
    listed = server.client.with_options(api_key="s3cret-legal").models.retrieve(NAME)
    assert (listed.id, listed.root, listed.max_model_len) == (NAME, server.model, 200)


def test_keys_change_without_a_restart_and_a_broken_file_changes_nothing(server):
    file = server.home.parent / "keys.yaml"
    file.write_text(KEYS.replace("s3cret-spare", "s3cret-new"), "utf-16", newline="\r\n")
    assert [post(server, HI, name).status_code for name in ("spare", "new")] == [401, 200]
    file.write_text("tenants: [s3cret-oops")
    assert post(server, HI, "new").is_success and "line 1" in server.status()["parts"]["keys"]
    file.write_text(KEYS)
    assert server.status()["parts"]["keys"] is None


def test_a_prefix_is_reused_only_within_its_tenant(server):
    def reused(tenant):
        before = server.status()["engine"]["reused_tokens"]
        post(server, HI | {"prompt": list(range(100, 140))}, tenant)
        return server.status()["engine"]["reused_tokens"] - before

    assert [reused(name) for name in ("sales", "legal", "spare")] == [0, 0, 32]


def raw(server, length, body=b""):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
    connection.settimeout(30)
    connection.connect(("127.0.0.1", server.http.base_url.port))
    head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer s3cret-flag\r\n"
    connection.sendall(f"{head}Content-Length: {length}\r\n\r\n".encode() + body)
    return connection


def test_caps_on_a_request(server):
    with raw(server, 1 << 30) as huge, raw(server, 99, b"{") as slow:
        assert (huge.recv(12), slow.recv(12)) == (b"HTTP/1.1 413", b"HTTP/1.1 408")
    chunks = iter([b" " * (1 << 20), b"{}"])
    assert server.http.post("/tokenize", content=chunks).status_code == 413
    for body, message in (
        ({"guided_json": json.loads('{"items":' * 250 + "{}" + "}" * 250)}, "nested over 200"),
        ({"n": 129}, "n: "),
        ({"n": 21}, "api.max_queue"),
        ({"logit_bias": dict.fromkeys(range(5000), "x")}, "over 4096"),
        ({"max_tokens": 200}, "200 tokens"),
    ):
        reply = post(server, HI | body)
        assert reply.status_code == 400 and message in reply.json()["error"]["message"]


def test_a_full_queue_is_a_429_until_the_client_that_stopped_reading_is_dropped(server):
    body = HI | {"n": 20, "max_tokens": 199, "ignore_eos": True, "logprobs": 20, "stream": True}
    with raw(server, len(content := json.dumps(body).encode()), content):
        wait_for(lambda: server.status()["engine"]["running"], 20, "the request to start")
        refusal = post(server, HI)
        assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
        wait_for(lambda: post(server, HI).is_success, 60, "its places to be freed")
        wait_for(lambda: server.status()["engine"]["cache_used"] == 0, 10, "its cache to be freed")


@pytest.mark.skipif(not shutil.which("chromium") and not os.environ.get("CI"), reason="no chromium")
def test_the_status_page_in_a_browser(server, learned):
    wait_for(lambda: server.http.get("/admin/timeline").json(), 20, "a point of the timeline")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        asked, errors = [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(f"{server.url}/admin")
        expect.set_options(timeout=30_000)
        for typed, shown in (("s3cret-sales", "needs the admin key"), ("s3cret-admin", NAME)):
            page.get_by_label("Admin key").fill(typed)
            page.get_by_role("button").click()
            expect(page.get_by_text(shown)).to_be_visible()
        expect(page.get_by_text("promoted: v1")).to_be_visible()
        expect(page.locator("#chart circle")).to_be_visible()
        expect(page.locator("#figures dd").first).to_contain_text("×")
        expect(page.locator("#parts .bad")).to_have_count(0)
        (keys := server.home.parent / "keys.yaml").write_text("")
        try:
            expect(page.locator("#parts .bad")).to_contain_text("earlier keys still hold")
        finally:
            keys.write_text(KEYS)
    assert not errors and all(url.startswith(f"{server.url}/admin") for url in asked)


def everything_stored(server):
    """Files under home, which hold MLflow's too, and each value as Redis itself would dump it."""
    fields = Path(f"/proc/{server.actor('redis-server').pid}/cmdline").read_text().split()
    client = redis.Redis(unix_socket_path=fields[1].strip("\0").removeprefix("unixsocket:"))
    client.config_set("rdbcompression", "no")
    found = {f"redis {name}": client.dump(name) for name in client.scan_iter()}
    return found | {str(f): f.read_bytes() for f in server.home.rglob("*") if f.is_file()}


def places(server, tenant):
    ids = server.http.post("/tokenize", json={"prompt": " " + MARKERS[tenant]}).json()["tokens"][:5]
    forms = [MARKERS[tenant].encode(), *(s.join(map(str, ids)).encode() for s in (",", ", "))]
    forms += [b"".join(i.to_bytes(size, "little") for i in ids) for size in (4, 8)]
    stored = everything_stored(server)
    return {name for name, content in stored.items() if any(form in content for form in forms)}


def test_erasing_a_tenant_leaves_nothing_of_it_and_all_of_the_others(server, learned, parrot):
    registry = Registry(None, server.home, open_checkpoint(str(parrot)).fingerprint)
    assert {tenant for version in registry.versions() for tenant in version.tenants} == {"sales"}
    status = server.status()
    assert status["traces"]["stored"] == 54 and not places(server, "clinic")
    assert status["trainer"]["training_traces"] + status["trainer"]["held_out_traces"] <= 40

    def held(tenant):
        found = " ".join(places(server, tenant))
        assert "mlflow" not in found
        return [part in found for part in ("engine.json", "appendonly", "redis b'")]

    wait_for(lambda: held("sales") == [True] * 3, 45, "the index to be saved")
    assert list(server.home.rglob("trainer/*.safetensors"))
    assert server.http.delete("/admin/tenants/sales").json() == {"tenant": "sales", "erased": True}
    assert not places(server, "sales") and held("legal") == [True] * 3
    assert not any(
        b"sales" in content for n, content in everything_stored(server).items() if "mlflow" not in n
    )
    weights = [file for file in server.home.rglob("*.safetensors") if "features" not in file.parts]
    assert (registry.versions(), weights, server.status()["drafter"]["version"]) == ([], [], None)
    assert server.status()["traces"]["stored"] == len([*server.home.glob("features/*")]) == 14
    assert not any(server.status()["parts"].values()) and post(server, HI, "sales").is_success


def test_schemathesis_finds_no_5xx(server, tmp_path):
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    command += ["--checks=not_a_server_error", "--phases=fuzzing", "--max-examples=40", "--seed=1"]
    command += ["--header", "Authorization: Bearer s3cret-clinic", "--suppress-health-check=all"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:]


def test_no_log_or_file_holds_a_key_and_no_log_a_prompt(server, learned):
    raylet = next(child for child in alive(server.children()) if child.name() == "raylet")
    session = next(word for word in raylet.cmdline() if word.startswith("--session_dir="))
    files = [f for f in Path(session.partition("=")[2], "logs").rglob("*") if f.is_file()]
    logs = {str(file): file.read_bytes() for file in files} | {"ours": server.log.encode()}
    assert len(logs) > 5
    assert not [
        name for name, text in (logs | everything_stored(server)).items() if b"s3cret" in text
    ]
    assert not [name for name, text in logs.items() if b"walrus" in text or b"otter" in text]
