"""Targets that transformers or vLLM runs."""

import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from conf.errors import UserError
from conf.schema import DraftConfig, EngineConfig, StoreConfig, TrainConfig
from datastore.traces.store import StoreAddress
from serving.engine import external
from serving.models.draft.drafter import DrafterSpec
from serving.models.external.checkpoint import open_external
from serving.models.loader.loading import UnsupportedModelError, open_checkpoint
from serving.models.target_head import TargetHead
from serving.ops.select import select_backend
from tests.support.engines import CheckedLLM, ask
from tests.support.models import save_tiny
from tests.support.trainers import LocalEngine, caught_up, running_trainer, store_traces
from training.recipes.eagle3_folder import write_head

PROMPT = list(range(3, 30))
TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def external_llm(folder, features="transformers", **settings):
    checkpoint = open_external(str(folder), None, {})
    target = external.external_target(checkpoint, select_backend(EngineConfig(), 64), features)
    draft = DraftConfig(max_rows=1)
    return checkpoint, CheckedLLM(
        checkpoint, draft=draft, on=target, prefix_cache=False, **settings
    )


# LayerNorms with and without weights, a bias, a scale and a cap on the logits, and an offset.
@pytest.mark.parametrize("family", ["gpt2", "olmo", "phi", "cohere", "gemma2"])
def test_a_family_that_the_engine_lacks_gives_transformers_text_and_labels(tmp_path, family):
    folder = save_tiny(tmp_path, family, torch.float32, **TOKENS)
    with pytest.raises(UnsupportedModelError):
        open_checkpoint(str(folder))
    checkpoint, llm = external_llm(folder, max_batch_tokens=10)
    replies = llm.run(
        ask(PROMPT, max_tokens=6, learn=True), ask(PROMPT[5:], max_tokens=6, learn=True)
    )
    trace, _, features = next(each for each in llm.traces if each[0].prompt == PROMPT)
    with torch.no_grad():
        network = AutoModelForCausalLM.from_pretrained(folder)
        logits = network(torch.tensor([trace.tokens[:-1]])).logits[0]
    assert replies[0].tokens == logits[-6:].argmax(1).tolist()
    ours = TargetHead(checkpoint).logits(features)
    torch.testing.assert_close(ours.softmax(1), logits.softmax(1), atol=0.02, rtol=0)


def test_transformers_gives_the_engines_own_features(tmp_path):
    folder = save_tiny(tmp_path, dtype=torch.float32, num_hidden_layers=8)
    llms = CheckedLLM(open_checkpoint(str(folder))), external_llm(folder)[1]
    for llm in llms:
        llm.run(ask(PROMPT, max_tokens=4, learn=True))
    torch.testing.assert_close(llms[0].traces[0][2], llms[1].traces[0][2], atol=0.02, rtol=0.02)


def test_a_head_for_such_a_family_passes_the_gate_and_exports(tmp_path):
    options = {"initializer_range": 0.004, "gain": 300, **TOKENS}
    checkpoint, llm = external_llm(save_tiny(tmp_path / "model", "olmo", torch.float32, **options))
    llm.run(
        *(replace(ask([n, n + 1], max_tokens=16, learn=True), conversation=n) for n in range(3, 63))
    )
    address = StoreAddress(tmp_path, None, checkpoint.fingerprint, StoreConfig())
    store_traces(address, llm.traces)
    config = TrainConfig(min_traces=12, epochs=8, learning_rate=0.01)
    drafter_spec, engine = DrafterSpec(checkpoint), LocalEngine(llm)
    with running_trainer(drafter_spec, address, config, engine) as trainer:
        assert caught_up(trainer)["decisions"]["promoted"]
    (out := tmp_path / "head").mkdir()
    write_head(drafter_spec.open(engine.drafter), checkpoint, out)
    config = AutoConfig.from_pretrained(out)
    assert (config.head_dim, config.rope_parameters["rope_theta"]) == (64, 10000)


def test_vllms_files_give_the_same_trace_and_are_deleted(tmp_path):
    """The server is a mock, which writes the files that vLLM documents."""
    folder = save_tiny(tmp_path / "model", "olmo", torch.float32, **TOKENS)
    _, reference = external_llm(folder)
    source, layers = reference.engine.target._source, 4

    class Vllm(BaseHTTPRequestHandler):
        def do_POST(self):
            tokens = json.loads(self.rfile.read(int(self.headers["content-length"])))["prompt"]
            states, _ = source._run(source._network.base_model, tokens, None)
            states = states.unflatten(1, (4, -1))[:, :layers].contiguous()
            save_file(
                {"hidden_states": states, "token_ids": torch.tensor(tokens)}, tmp_path / "file"
            )
            self.send_response(200)
            self.end_headers()
            path = {"hidden_states_path": str(tmp_path / "file")}
            self.wfile.write(json.dumps({"kv_transfer_params": path}).encode())

    request = ask(PROMPT, max_tokens=6, learn=True)
    (reply,) = reference.run(request)
    with HTTPServer(("127.0.0.1", 0), Vllm) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        _, llm = external_llm(folder, url, max_batch_tokens=10)
        assert llm.run(replace(request, logged_reply=tuple(reply.tokens)))[0].finish == "stop"
        layers = 3
        with pytest.raises(UserError, match=r"eagle_aux_hidden_state_layer_ids=\[2, 1, 0, 3\]"):
            external_llm(folder, url)
        server.shutdown()
    torch.testing.assert_close(llm.traces[0][2], reference.traces[0][2], atol=0.02, rtol=0.02)
    assert not (tmp_path / "file").exists()
