"""Fetching a model, from a hub of our own on loopback."""

import json
import os
import subprocess
import sys
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

SERVED, LISTED = "a" * 40, "b" * 40
FILES = {"config.json": b"{}", "model.safetensors": b"weights"}
SPLITS = [f"Q4_K_M/m-q4_k_m-0000{number}-of-00002.gguf" for number in (1, 2)]
OTHER_GGUF = ["m-F16.gguf", "m-BF16.gguf", "mmproj-m-F16.gguf", "m-Q8_0-00001-of-00002.gguf"]
REPOSITORIES = {"b": FILES, "gguf": {name: name.encode() for name in SPLITS + OTHER_GGUF}}


class StaleMirror(BaseHTTPRequestHandler):
    """Its listing names a newer commit than the one whose files it has."""

    def do_GET(self):
        route = self.path.partition("?")[0]
        if LISTED in route:
            return self.send_error(404)
        files = REPOSITORIES[route.partition("/a/")[2].partition("/")[0]]
        if "/resolve/" in route:
            body = files[route.partition("/resolve/")[2].partition("/")[2]]
        elif "/tree/" in route:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": sha1(data).hexdigest()}
                for name, data in files.items()
            ]
            body = json.dumps(tree).encode()
        else:
            body = json.dumps({"id": "a/b", "sha": SERVED if SERVED in route else LISTED}).encode()
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", SERVED)
        self.end_headers()
        return self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET


def run_beside_the_mirror(script, home):
    """Return the lines that the script prints."""
    with ThreadingHTTPServer(("127.0.0.1", 0), StaleMirror) as mirror:
        threading.Thread(target=mirror.serve_forever, daemon=True).start()
        env = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{mirror.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True)
        mirror.shutdown()
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().splitlines()


def test_a_mirror_gives_the_commit_that_it_holds_and_it_is_then_found_on_disk(tmp_path):
    script = (
        "from serving.models.loader.hub import snapshot\n"
        "for local in False, True: print(snapshot('a/b', ['*'], local_files_only=local))"
    )
    fetched, found = map(Path, run_beside_the_mirror(script, tmp_path))
    assert (fetched.name, found) == (SERVED, fetched)
    assert {file.name: file.read_bytes() for file in fetched.iterdir()} == FILES


FETCH_GGUF = """
from conf.errors import UserError
from serving.models.loader.gguf import files

def fetch(tag):
    try:
        print(*(path.read_text() for path in files.find_gguf(f"a/gguf:{tag}", None)))
    except UserError as error:
        print(error)

for tag in "Q4_K_M", "f16", "Q8_0", "Q5_K_M":
    fetch(tag)
files.list_repo_files = files.hf_hub_download = None  # what is on disk needs no hub
fetch("Q4_K_M")
"""


def test_only_the_named_quantisation_is_fetched_and_it_is_then_found_on_disk(tmp_path):
    split, whole, incomplete, unknown, again = run_beside_the_mirror(FETCH_GGUF, tmp_path)
    assert split.split() == again.split() == SPLITS
    assert whole == "m-F16.gguf"
    assert incomplete == "a/gguf lacks the split m-Q8_0-00002-of-00002.gguf"
    assert "no GGUF file for Q5_K_M" in unknown and "m-BF16" in unknown
    assert len(list(tmp_path.glob("hub/*/snapshots/**/*.gguf"))) == 3
