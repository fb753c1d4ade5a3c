"""`draftloop serve upstream=URL`: traffic flows, and a drafter is learned and exported."""

import json
import sys

import pytest

from pipeline.cli.config import load_config
from pipeline.launch.model import open_model
from tests.support.in_process import InProcessServer
from tests.support.servers import (
    QUICK_TINY,
    TIMEOUT,
    Server,
    chat_requests,
    draftloop,
    free_port,
    wait_for,
)

pytestmark = pytest.mark.long

RECORD_EXPORT = "import os; print(os.environ['DRAFTLOOP_EXPORT'], file=open('reloaded', 'a'))"


def test_a_tap_outlives_its_learner_and_exports_for_the_upstream(tiny_bigram, tmp_path):
    config, bodies = load_config([f"model={tiny_bigram}"]), chat_requests(48)
    home, out = tmp_path / "home", tmp_path / "out"
    with InProcessServer(open_model(config), config) as upstream:
        texts = [upstream.chat(body) for body in bodies]
        options = [f"upstream={upstream.url}", "features=transformers", "replies=logged"]
        exports = [f"out={out}", "format=llama.cpp", "corpus=true"]
        command = f'on_export={sys.executable} -c "{RECORD_EXPORT}"'
        with Server(tiny_bigram, home, *options, *exports, command, *QUICK_TINY) as tap:
            wait_for(lambda: tap.http.get("/admin/status").is_success, TIMEOUT, "the learner")
            tap.actor("pipeline.tap.learner").kill()
            wait_for(lambda: "The learner ended with -9" in tap.log, 30, "its end to be noticed")
            assert tap.chat_at_once(bodies) == texts
            wait_for((tmp_path / "reloaded").exists, TIMEOUT, "an export")
            assert tap.status()["tap"]["replies"] == {"logged": len(bodies)}
            assert tap.actor("EngineActor").nice() == 19, "the upstream goes first"

            export = ["drafters", "export", f"home={home}", "features=transformers", *QUICK_TINY]
            exported = draftloop(*export, "format=vllm", f"out={tmp_path}/vllm")
            assert '"method": "eagle3"' in exported.stdout, exported.stderr
            assert tap.stop() == 0
    assert "measured on upstream" in tap.log
    manifest = json.loads((out / "latest" / "draftloop.json").read_text())
    paths = [word for word in manifest["arguments"] if word.startswith("/")]
    assert paths and all(word.startswith(f"{out}/latest/") for word in paths)
    assert (out / "latest" / "ngrams.bin").stat().st_mode & 0o777 == 0o600


def test_a_mistake_that_only_the_learner_can_see_ends_the_command(tmp_path):
    upstream = f"upstream=http://127.0.0.1:{free_port()}"
    result = draftloop("serve", tmp_path, upstream, "port=0", f"home={tmp_path}/home")
    assert result.returncode == 1
    assert "config.json" in result.stderr
