"""The whole loop with the engine and the trainer on one GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pipeline.traffic.demo_workload import demo_workload
from tests.support.models import save_tiny
from tests.support.servers import QUICK, UNTUNED, Server, wait_for

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


@pytest.mark.parametrize("source", ["head", "model"])
def test_it_learns_on_a_gpu_and_no_text_changes(source, parrot, smol, tmp_path):
    lessons, exam = ([r.body | {"max_tokens": 32} for r in part] for part in demo_workload(60, 3))
    exam = [body | {"learn": False} for body in exam]
    exam += [body | {"temperature": 0.8, "seed": 7} for body in exam]
    settings = [*QUICK, UNTUNED, "train.share=0.5", "train.learning_rate=0.01"]
    settings += [f"draft.sources={source}", "engine.memory_share=0.2"]
    if source == "model":
        near = {"initializer_range": 0.004, "gain": 300, "num_hidden_layers": 1}
        small = save_tiny(tmp_path / "small", tokenizer=smol.folder, **near)
        settings += [f"draft.model={small}", "train.lora_rank=0"]
    with Server(parrot, tmp_path / "home", *settings) as server, ThreadPoolExecutor(6) as pool:
        assert server.status()["engine"]["backend"] == "cuda"
        plain = [server.chat(body, speculation=False) for body in exam]
        list(pool.map(server.chat, lessons))

        def promoted():
            version = server.status()["drafter"]["version"]
            assert list(pool.map(server.chat, exam)) == plain
            return version and source in server.status()["speculation"]["by_source"]

        wait_for(promoted, 90, "a promoted drafter to be accepted")
        assert server.stop() == 0
    assert "Traceback" not in server.log
