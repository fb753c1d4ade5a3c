"""LoRA adapters of the target, made with peft."""

import json
from dataclasses import replace

import pytest
import torch

from conf.errors import UserError
from conf.schema import Config, DraftConfig
from pipeline.bench.workload import to_engine_request
from pipeline.cli.config import DEFAULTS, load_config
from pipeline.cli.flags import overrides
from pipeline.launch.model import open_model
from serving.core.batch import ForwardBatch, Segment
from serving.models.loader.loading import open_checkpoint
from serving.models.loader.lora import open_lora
from serving.ops.base import CacheExtras
from tests.support.adapters import save_adapter
from tests.support.engines import CheckedLLM, ask
from tests.support.families import FAMILIES, TOKENS, assert_close, on
from tests.support.models import save_tiny
from tests.support.ranks import sharded, threaded_ranks

SETTINGS = [
    {"r": 8, "lora_alpha": 4, "target_modules": "all-linear"},
    {"r": 3, "target_modules": ["o_proj", "down_proj"], "use_rslora": True},
    {"r": 4, "target_modules": ["down_proj"], "alpha_pattern": {"layers.1.mlp.down_proj": 1}},
]


def with_adapters(checkpoint, folder, settings=SETTINGS):
    folders = [folder / f"adapter-{index}" for index in range(len(settings))]
    logits = [
        save_adapter(checkpoint.folder, each, **own)
        for each, own in zip(folders, settings, strict=True)
    ]
    loras = tuple(open_lora(str(each), checkpoint.spec) for each in folders)
    return replace(checkpoint, loras=loras), logits


def forward(target, choices):
    """Run the same text once for each choice of adapter, in one batch."""
    count = len(TOKENS)
    segments = [
        Segment(range(3 * i, 3 * i + 3), 0, count, count, state=i) for i in range(len(choices))
    ]
    loras = [choice for choice in choices for _ in TOKENS]
    batch = ForwardBatch(TOKENS * len(choices), segments, range(len(loras)), loras)
    return target.forward(batch, target.new_cache(12, 64, CacheExtras(states=4)))[0].split(count)


@pytest.mark.parametrize("name", ["smollm3", "phi", "gemma4-small", "qwen3.5"])
def test_each_gives_the_merged_models_logits_alone_and_beside_others(tmp_path, name):
    base = open_checkpoint(str(save_tiny(tmp_path, dtype=torch.float32, **FAMILIES[name])))
    checkpoint, expected = with_adapters(base, tmp_path)
    for backend in ("torch", "cpu"):
        target = on(backend, checkpoint)
        together = forward(target, [0, 1, 2, 3])
        for choice, merged in enumerate(expected, 1):
            assert_close(together[choice], merged)
            assert together[choice].equal(forward(target, [choice])[0])
        assert_close(together[0], forward(on(backend, base), [0])[0])
    assert together[0].equal(forward(on("cpu", base), [0])[0]), "the base's text must not change"
    with threaded_ranks(2) as (first, _):
        assert_close(forward(sharded(checkpoint, first), [3, 1])[1], expected[0])


def test_each_has_its_own_prefix_cache_indexes_and_traces(tiny, tmp_path):
    checkpoint, _ = with_adapters(tiny, tmp_path, SETTINGS[:2])
    llm = CheckedLLM(checkpoint, draft=DraftConfig(("history",), tune=False))
    ids = ["", *(lora.fingerprint for lora in checkpoint.loras)]
    requests = [replace(ask(TOKENS, 24, learn=True, logprobs=1), lora=id_) for id_ in ids]
    expected = [llm.plain(request) for request in requests]
    assert len({tuple(reply.tokens) for reply in expected}) == 3
    for request, reply in zip(requests, expected, strict=True):
        replies, counts = llm.counted(request)
        assert (replies, counts["drafted"], llm.engine.scheduler.reused_tokens) == ([reply], 0, 0)
    assert [trace.lora for trace, *_ in llm.traces] == ids
    replies, counts = llm.counted(*requests)
    assert replies == expected
    assert counts["tokens"] > 3 * counts["passes"]
    llm.core.erase("default")
    assert not llm.core.history.tokens and not llm.core.table.state()
    with pytest.raises(ValueError, match="not loaded"):
        llm.run(replace(requests[0], lora="gone"))


def test_a_request_chooses_one_by_name_and_its_folder_is_served_on_its_base(tiny_chat, tmp_path):
    checkpoint, _ = with_adapters(open_checkpoint(str(tiny_chat)), tmp_path, SETTINGS[:2])
    first, second = checkpoint.loras
    flags = ["--enable-lora", "--lora-modules", f"a={first.folder}", f"b={second.folder}", "port=1"]
    config = load_config(overrides([str(tiny_chat), *flags], DEFAULTS))
    assert config.port == 1

    def lora_for(served, **fields):
        return to_engine_request({"prompt": "Hi", **fields}, served).lora

    served = open_model(config).served
    assert [lora_for(served, model=name) for name in (str(tiny_chat), "b")] == [
        "",
        second.fingerprint,
    ]
    assert lora_for(open_model(Config(model=str(first.folder))).served) == first.fingerprint
    with pytest.raises(UserError, match="the name 'a' is taken"):
        open_model(replace(config, loras=(*config.loras, f"a={second.folder}")))


def test_an_adapter_that_would_run_wrongly_is_refused(tiny, tmp_path):
    other = save_tiny(tmp_path / "other", intermediate_size=96)
    cases = [
        (other, {}, r"mlp.down_proj has shape \(64, 96\) in it, and \(64, 104\) here"),
        (tiny.folder, {"use_dora": True}, "use_dora is not supported"),
        (tiny.folder, {"modules_to_save": ["norm"]}, "norm.weight is not supported"),
    ]
    for base, settings, message in cases:
        save_adapter(base, tmp_path / "adapter", target_modules=["down_proj"], **settings)
        with pytest.raises(UserError, match=message):
            open_lora(str(tmp_path / "adapter"), tiny.spec)
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps({"peft_type": "IA3"}))
    with pytest.raises(UserError, match="peft_type is IA3"):
        open_lora(str(tmp_path / "adapter"), tiny.spec)
