"""Each family on a tiny random checkpoint: against transformers, and against plain decoding."""

import random
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from conf.errors import UserError
from conf.schema import DraftConfig
from serving.core.batch import ForwardBatch, Segment
from serving.models import footprint
from serving.models.loader.loading import open_checkpoint
from serving.models.target_head import TargetHead
from serving.ops.cpu.backend import instruction_sets
from tests.support.engines import CheckedLLM, Oracle, ask, drafter_of
from tests.support.families import (
    FAMILIES,
    HYBRID,
    TOKENS,
    assert_close,
    expected_logits,
    forward,
    on,
    resaved,
    stored_tensors,
)
from tests.support.models import save_tiny
from tests.support.ranks import sharded, threaded_ranks
from tests.support.training import distil, eagle3_recipe, replay_of, traffic

FLOAT32 = next(name for name in instruction_sets() if name != "avx512bf16")


@pytest.fixture(scope="module")
def checkpoint_of(tmp_path_factory):
    made = {}

    def get(name):
        if name not in made:
            folder = save_tiny(
                tmp_path_factory.mktemp("family"), dtype=torch.float32, **FAMILIES[name]
            )
            made[name] = open_checkpoint(str(folder))
        return made[name]

    return get


@pytest.fixture(params=FAMILIES)
def family(request, checkpoint_of):
    return checkpoint_of(request.param)


def test_logits_and_labels_are_transformers_on_one_rank_and_two(family):
    expected = expected_logits(family.folder)
    for backend in ("torch", "portable", FLOAT32):
        logits, features = forward(on(backend, family))
        assert_close(logits, expected)
    tokens, probs = TargetHead(family).top_tokens(features)
    assert_close(probs, expected.softmax(1).gather(1, tokens.long()))
    assert tokens[:, 0].equal(expected.argmax(1).int())
    with threaded_ranks(2) as (first, _):
        assert_close(forward(sharded(family, first))[0], expected)


def test_a_pass_is_recorded(family):
    target = on("cpu", family)
    cache = target.new_cache(1, 16)
    target.forward(ForwardBatch([1], [Segment([0], 0, 1, 1)], [0]), cache)
    assert cache._programs[0] is not None


def check_that_no_bit_changes(llm, seed, count=9):
    """Serve requests that share prefixes, with right and wrong drafts, in too small a cache."""
    rng = random.Random(seed)
    start = rng.choices(range(101), k=70)
    requests = [
        ask(
            start[: rng.randrange(70)] + rng.choices(range(101), k=rng.randint(1, 20)),
            rng.randint(20, 50),
            temperature=rng.choice([0, 1]),
            seed=index,
            logprobs=2,
        )
        for index in range(count)
    ]
    expected = [llm.plain(request) for request in requests]
    for request, reply in list(zip(requests, expected, strict=True))[:3]:  # second turns
        requests.append(ask([*request.prompt, *reply.tokens, 5], 12, logprobs=2))
        expected.append(llm.plain(requests[-1]))
    scripts = {
        request.id: [
            token if rng.random() < 0.8 else token ^ 2 if token < 100 else 0
            for token in reply.tokens
        ]
        for request, reply in zip(requests, expected, strict=True)
    }
    llm.use(
        Oracle(
            {id_: [min(token, 99) for token in each] for id_, each in scripts.items()},
            4,
            decoy=True,
        )
    )
    replies, counts = llm.counted(*requests)
    assert replies == expected
    assert counts["drafted"] > counts["accepted"] > 0
    assert llm.engine.scheduler.reused_tokens


@pytest.mark.parametrize("int4", [False, True])
def test_drafts_batches_chunks_prefix_hits_and_preemption_change_no_bit(family, int4):
    checkpoint = family.with_precision("int4") if int4 else family
    llm = CheckedLLM(checkpoint, cache_tokens=160, max_batch_tokens=37, prefill_chunk=11)
    check_that_no_bit_changes(llm, seed=int4)
    for seed in range(2, 9):
        if not llm.engine.scheduler.preemptions:
            check_that_no_bit_changes(llm, seed)
    assert llm.engine.scheduler.preemptions


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4-small"])
def test_nor_do_they_on_the_torch_back_end_or_on_two_ranks(checkpoint_of, name):
    checkpoint, settings = checkpoint_of(name), {"cache_tokens": 512, "max_requests": 2}
    check_that_no_bit_changes(CheckedLLM(checkpoint, backend="torch", **settings), 0, count=3)
    with threaded_ranks(2) as (first, _):
        llm = CheckedLLM(checkpoint, on=sharded(checkpoint, first), **settings)
        check_that_no_bit_changes(llm, 1, count=3)


@pytest.mark.parametrize("depth", range(6))
def test_a_hybrid_resumes_from_a_reply_that_had_a_rejection_at_this_depth(checkpoint_of, depth):
    class WrongAtOneDepth(Oracle):
        def _proposal(self, node):
            self.shift = int(node.depth == depth)
            return super()._proposal(node)

    llm = CheckedLLM(checkpoint_of("qwen3.5"))
    first = ask(TOKENS[:20], 40, logprobs=2, logit_bias={100: -100})
    reply = llm.plain(first)
    second = ask([*first.prompt, *reply.tokens, 7], 8, logprobs=2)
    expected = llm.plain(second)
    llm.use(WrongAtOneDepth({first.id: reply.tokens}, 6))
    replies, counts = llm.counted(first)
    assert replies == [reply]
    assert counts["tokens"] / counts["passes"] == pytest.approx(depth + 1, abs=0.5)
    assert llm.run(replace(second, speculate=False)) == [expected]
    assert llm.engine.scheduler.reused_tokens == 48


@pytest.mark.parametrize("name", ["gemma4-small", "gpt-oss"])
def test_sliding_windows_hold_few_pages_and_change_no_bit(checkpoint_of, name):
    settings = {"max_requests": 2, "max_batch_tokens": 32, "prefill_chunk": 16}
    llm = CheckedLLM(checkpoint_of(name), cache_tokens=4096, **settings)
    assert 0 < llm.engine.cache.kv.extras.window_pages < 16
    for seed in range(3):
        check_that_no_bit_changes(llm, seed)
    whole = CheckedLLM(checkpoint_of(name), cache_tokens=256)
    assert not whole.engine.cache.kv.extras.window_pages
    requests = [ask([*TOKENS * 4, seed], 70, logprobs=2) for seed in range(3)]
    llm.use()
    assert llm.run(*requests) == whole.run(*requests)


def test_a_head_is_trained_and_served(family):
    llm = CheckedLLM(family, draft=DraftConfig(("head",), tune=False))
    requests = traffic(4, 0, learn=True)
    expected = llm.run(*requests)
    replay, _ = replay_of(llm, hold_out=0)
    llm.swap(drafter_of(family, distil(eagle3_recipe(family), replay, 4)), 1)
    replies, counts = llm.counted(*requests)
    assert replies == expected
    assert counts["drafted"]


def test_experts_may_be_stored_singly_or_stacked(checkpoint_of, tmp_path):
    singly = checkpoint_of("qwen3-moe")
    model = AutoModelForCausalLM.from_pretrained(singly.folder)
    stacked = open_checkpoint(str(resaved(singly.folder, tmp_path, model.state_dict())))
    assert stacked.views and not singly.views
    assert stacked.fingerprint == singly.fingerprint
    assert forward(on("cpu", stacked))[0].equal(forward(on("cpu", singly))[0])


def test_mxfp4_experts_are_transformers_dequantisation(checkpoint_of, tmp_path):
    source = checkpoint_of("gpt-oss").folder
    packed, floats = stored_tensors(source), stored_tensors(source)
    for name in [name for name in packed if name.endswith("_proj") and ".experts." in name]:
        experts, inputs, outputs = packed.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        packed[f"{name}_blocks"] = blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        packed[f"{name}_scales"] = scales = torch.randint(120, 123, shape, dtype=torch.uint8)
        floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    mxfp4 = {"quantization_config": {"quant_method": "mxfp4"}}
    checkpoint = open_checkpoint(str(resaved(source, tmp_path / "packed", packed, **mxfp4)))
    expected = expected_logits(resaved(source, tmp_path / "floats", floats))
    assert checkpoint.is_quantised
    assert (forward(on("torch", checkpoint))[0] - expected).norm() < 0.01 * expected.norm()


def test_a_model_with_a_vision_tower_serves_its_text_model(checkpoint_of, tmp_path):
    text = AutoConfig.from_pretrained(checkpoint_of("qwen3.5").folder).to_dict()
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    checkpoint = open_checkpoint(str(tmp_path))
    assert len(checkpoint.spec.recurrent_layers) == HYBRID["layer_types"].count("linear_attention")
    expected = expected_logits(tmp_path, AutoModelForImageTextToText)
    assert_close(forward(on(FLOAT32, checkpoint))[0], expected)


def test_an_output_layer_of_its_own_is_used_though_the_config_says_tied(tiny, tmp_path):
    folder = resaved(tiny.folder, tmp_path, stored_tensors(tiny.folder), tie_word_embeddings=True)
    checkpoint = open_checkpoint(str(folder))
    assert_close(forward(on(FLOAT32, checkpoint))[0], expected_logits(folder))
    assert checkpoint.digest() == checkpoint.fingerprint


def test_a_tensor_that_nothing_uses_is_named(checkpoint_of, tiny, tmp_path, caplog):
    extra = {"model.layers.0.self_attn.gate.weight": torch.ones(4)}
    open_checkpoint(str(resaved(tiny.folder, tmp_path, stored_tensors(tiny.folder) | extra)))
    assert "self_attn.gate.weight" in caplog.text, "release 0.1 served it, so it is only a warning"
    source = checkpoint_of("granite").folder
    with pytest.raises(UserError, match=r"nothing in Granite.* model.layers.0.self_attn.gate"):
        open_checkpoint(str(resaved(source, tmp_path, stored_tensors(source) | extra)))


def test_longrope_follows_the_servers_context(checkpoint_of):
    short = checkpoint_of("phi")
    long = short.for_context(200)
    assert (short.spec.context, long.spec.context) == (192, 256)
    assert long.spec.rotary.frequencies[0] == short.spec.rotary.frequencies[0] / 2


@pytest.mark.parametrize("name", ["qwen3.5", "mixtral", "phi"])
def test_some_cannot_be_a_draft_model(checkpoint_of, name):
    with pytest.raises(UserError, match="not a draft model"):
        open_checkpoint(str(checkpoint_of(name).folder), drafter=True)


def test_overrides_change_the_config_and_yarn_lengthens_the_context(tiny):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    longer = open_checkpoint(str(tiny.folder), overrides={"rope_scaling": yarn})
    assert (longer.spec.context, longer.fingerprint) == (1024, tiny.fingerprint)
    assert longer.spec.rotary.gain > 1
    assert longer.config()["rope_parameters"] == tiny.config()["rope_parameters"] | yarn


def test_a_model_that_is_too_large_is_refused_before_it_loads(tiny, tmp_path, monkeypatch):
    (limit := tmp_path / "memory.max").write_text("100000\n")
    monkeypatch.setattr(footprint, "MEMORY_LIMITS", [limit])
    with pytest.raises(UserError, match="the model's weights need"):
        on("cpu", tiny)
    assert on("cpu", tiny.with_precision("int4")).layers
