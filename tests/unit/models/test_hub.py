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


class StaleMirror(BaseHTTPRequestHandler):
    """Its listing names a newer commit than the one whose files it has."""

    def do_GET(self):
        route = self.path.partition("?")[0]
        if LISTED in route:
            return self.send_error(404)
        if "/resolve/" in route:
            body = FILES[route.rpartition("/")[2]]
        elif "/tree/" in route:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": sha1(data).hexdigest()}
                for name, data in FILES.items()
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


def test_a_mirror_gives_the_commit_that_it_holds_and_it_is_then_found_on_disk(tmp_path):
    script = (
        "from serving.models.loader.hub import snapshot\n"
        "for local in False, True: print(snapshot('a/b', ['*'], local_files_only=local))"
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), StaleMirror) as mirror:
        threading.Thread(target=mirror.serve_forever, daemon=True).start()
        env = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{mirror.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True)
        mirror.shutdown()
    assert done.returncode == 0, done.stderr.decode()
    fetched, found = map(Path, done.stdout.decode().splitlines())
    assert (fetched.name, found) == (SERVED, fetched)
    assert {file.name: file.read_bytes() for file in fetched.iterdir()} == FILES
