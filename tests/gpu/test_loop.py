"""The whole loop with the engine and the trainer on one GPU."""

import pytest
import torch

from tests.support.models import save_tiny_chat
from tests.support.servers import QUICK, TIMEOUT, UNTUNED, Server, chat_requests, wait_for

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

REQUESTS = chat_requests(63, max_tokens=32)
TRAIN_SET = REQUESTS[:60]
GREEDY = [body | {"learn": False} for body in REQUESTS[60:]]
EVAL_SET = [*GREEDY, *(body | {"temperature": 0.8, "seed": 7} for body in GREEDY)]


@pytest.mark.parametrize("proposer", ["head", "model"])
def test_it_learns_on_a_gpu_and_no_text_changes(proposer, tiny_bigram, smol, tmp_path):
    options = [*QUICK, UNTUNED, "train.share=0.5", "train.learning_rate=0.01"]
    options += [f"draft.sources={proposer}", "engine.memory_share=0.2"]
    if proposer == "model":
        draft_model = save_tiny_chat(
            tmp_path / "draft-model",
            smol.folder,
            initializer_range=0.004,
            gain=300,
            num_hidden_layers=1,
        )
        options += [f"draft.model={draft_model}", "train.lora_rank=0"]
    with Server(tiny_bigram, tmp_path / "home", *options) as server:
        assert server.status()["engine"]["backend"] == "cuda"
        plain = [server.chat(body, speculation=False) for body in EVAL_SET]
        server.chat_at_once(TRAIN_SET)

        def promoted_drafter_is_accepted():
            version = server.drafter_version()
            assert server.chat_at_once(EVAL_SET) == plain
            return version and proposer in server.status()["speculation"]["by_source"]

        wait_for(promoted_drafter_is_accepted, TIMEOUT, "a promoted drafter's tokens")
        assert server.stop() == 0
    assert "Traceback" not in server.log
