"""A model and request logs that are small enough for every benchmark to run in seconds."""

import json

import pytest
from tokenizers import ByteLevelBPETokenizer

from pipeline.traffic.demo_workload import demo_workload
from tests.support.models import save_tiny

VOCABULARY = 512
END = "<|end|>"
CHAT_TEMPLATE = "{% for message in messages %}{{ message['content'] }}{% endfor %}"


def save_with_tokenizer(folder, **settings):
    save_tiny(folder, vocab_size=VOCABULARY, eos_token_id=0, **settings)
    prompts = [request.body["messages"][0]["content"] for request in demo_workload(100, 0)[0]]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(prompts, VOCABULARY, special_tokens=[END], show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": END,
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Its text depends on the whole context, so a damaged cache shows."""
    return save_with_tokenizer(tmp_path_factory.mktemp("model"), num_hidden_layers=8)


@pytest.fixture(scope="session")
def easy_model(tmp_path_factory):
    """It barely looks past the last token, so a head learns it in a few steps."""
    return save_with_tokenizer(tmp_path_factory.mktemp("easy"), initializer_range=0.004, gain=300)


@pytest.fixture(scope="session")
def logs(tmp_path_factory):
    """A folder with 48 requests in learn.jsonl, and 4 others in eval.jsonl."""
    folder = tmp_path_factory.mktemp("logs")
    for name, requests in zip(("learn", "eval"), demo_workload(48, 4), strict=True):
        lines = [json.dumps(request.body | {"max_tokens": 24}) for request in requests]
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
    return folder


@pytest.fixture(scope="session")
def quick_training():
    return [
        "train.min_traces=12",
        "train.epochs=3",
        "train.learning_rate=0.01",
        "train.vocabulary=256",
        "gate.hold_out=0.25",
    ]


@pytest.fixture
def bench(capsys):
    """Run a benchmark's `main` in this process, and return the lines that it printed."""

    def run(module, *arguments):
        capsys.readouterr()
        module.main([str(argument) for argument in arguments])
        return capsys.readouterr().out.splitlines()

    return run
