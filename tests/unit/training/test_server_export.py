"""Exports for other servers: the files, and the choice of what goes in them."""

import json
import struct
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch

from conf.errors import UserError
from conf.schema import Config, EngineConfig
from datastore.records import Trace
from pipeline.learning.server_export import TraceFilter, run_export_command
from serving.core.batch import ForwardBatch, Segment
from serving.models.causal_lm import CausalLM
from serving.models.draft.draft_model import FineTunedWeights
from serving.models.draft.drafter import DrafterSpec
from serving.models.draft.sibling.rounding import calibrate
from serving.models.loader.loading import open_checkpoint
from serving.ops.select import select_backend
from tests.support.engines import random_head
from tests.support.models import save_tiny_chat
from tests.support.training import distil, eagle3_recipe
from training.evaluation import chain_ranks
from training.export import gguf_file, replayer
from training.export.ngram_cache import NgramCache, draft
from training.export.planning import Chains, Draft, Replay, estimate_plans
from training.export.servers import SERVERS, Plan, arguments

LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def logits_of(checkpoint):
    model = CausalLM(checkpoint, select_backend(EngineConfig(), 16))
    batch = ForwardBatch(list(range(50, 114)), [Segment(range(4), 0, 64, 64)], range(64))
    return model.forward(batch, model.new_cache(4, 64))[0]


@pytest.mark.parametrize(
    ("family", "options"), [("llama", {"rope_parameters": LLAMA_3_ROPE}), ("qwen2", {})]
)
def test_a_small_models_gguf_is_the_same_model_rounded(smol, tmp_path, family, options):
    sizes = {"intermediate_size": 128, "initializer_range": 0.1}
    small = open_checkpoint(str(save_tiny_chat(tmp_path, smol.folder, family, **sizes, **options)))
    tokenizer, path = small.load_tokenizer(), tmp_path / "drafter.gguf"
    calibration = calibrate(small, select_backend(EngineConfig(), 16))
    gguf_file.write_small_model(FineTunedWeights(small, {}), calibration, small, tokenizer, path)
    written = open_checkpoint(str(path))
    assert written.spec.rotary.frequencies == pytest.approx(small.spec.rotary.frequencies, rel=1e-3)
    assert written.load_tokenizer().vocabulary().items() <= tokenizer.vocabulary().items()
    assert torch.cosine_similarity(logits_of(written), logits_of(small)).mean() > 0.9


def test_a_heads_gguf_has_what_llama_cpp_loads(tiny_bigram, tmp_path):
    target = open_checkpoint(str(tiny_bigram))
    head = random_head(target)
    gguf_file.write_head(head, target, target.load_tokenizer(), tmp_path / "head.gguf")
    file = gguf.GGUFReader(tmp_path / "head.gguf")
    tensors = {each.name.removesuffix(".weight"): each for each in file.tensors}
    parts = ["attn_norm", "attn_norm_2", "attn_q", "attn_k", "attn_v", "attn_output", "ffn_norm"]
    parts += ["ffn_gate", "ffn_up", "ffn_down"]
    assert set(tensors) == {"fc", "output", "output_norm", "d2t", *(f"blk.0.{p}" for p in parts)}
    assert tensors["d2t"].data.tolist() == (head["d2t"] + torch.arange(len(head["d2t"]))).tolist()
    assert file.fields["eagle3.target_layers"].contents() == list(target.spec.aux_layers)
    keys = gguf.dequantize(tensors["blk.0.attn_k"].data, tensors["blk.0.attn_k"].tensor_type)
    ours = head["midlayer.self_attn.k_proj.weight"].float().numpy()
    np.testing.assert_allclose(keys[:4], ours[[0, 8, 1, 9]], atol=0.02)


def test_the_ngram_cache_has_llama_cpps_layout_and_thresholds(tmp_path):
    cache = NgramCache()
    cache.add([7, 8], 1, 2)
    cache.save(tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == struct.pack("<7i", 7, -1, -1, -1, 1, 8, 1)
    cache.add([1, 2, 3, 4, 5], 1, 5)
    assert draft(cache, NgramCache(), [1, 2, 3]) == [4, 5]
    assert draft(NgramCache(), cache, [1, 2, 3]) == [], "the file needs a count of two"


def test_the_choice_and_the_length_follow_the_costs():
    def replay(right_in_ten, cost):
        ranks = chain_ranks([int(n % 10 >= right_in_ten) for n in range(200)], 8)
        return Replay([Chains(ranks)], cost)

    replays = {"head": replay(2, 0.02), "sibling": replay(9, 0.3)}

    def best(row_cost, **changes):
        costs = [1 + row_cost * rows for rows in range(9)]
        return estimate_plans(SERVERS["vllm"], costs, replays | changes, None)[0].plan

    assert best(0.02).kind == "sibling"
    assert best(0.02, sibling=replay(9, 2)).kind == "head"
    assert best(0.02).draft_tokens > best(3).draft_tokens
    ngrams = [[Draft(8, 8) if n < 100 else Draft(0, 0) for n in range(200)]]
    mixed, apart = (
        estimate_plans(SERVERS[name], [1, 1], replays, ngrams) for name in ("llama.cpp", "sglang")
    )
    assert (mixed[0].plan.kind, mixed[0].plan.uses_corpus) == ("sibling", True)
    assert not any(each.plan.kind and each.plan.uses_corpus for each in apart)


def test_where_a_second_row_is_dear_chains_end_where_the_head_is_unsure():
    ranks = chain_ranks([int(n % 10 >= 4) for n in range(200)], 8)
    replays = {"head": Replay([Chains(ranks, np.where(ranks == 0, 0.99, 0.6))], 0.05)}
    server = SERVERS["llama.cpp"]
    best, *others = estimate_plans(server, [1, 1.5, 1.6, 1.7, 1.8], replays, None)
    # In ten tokens, one pass has four draft tokens, and five follow a token that was not drafted.
    assert best.speed_up == pytest.approx(10 / (1.8 + 4 * 0.05 + 5 * 1.05))
    assert all(each.speed_up < 1 for each in others if not each.plan.min_confidence)
    expected = ["--spec-draft-n-max", "4", "--spec-draft-p-min", "0.7"]
    assert arguments(server, best.plan, Path("out"))[-4:] == expected


def test_a_heads_confidence_is_higher_where_it_is_right(tiny, replay, trained_head):
    head = replayer.Contender(DrafterSpec(tiny), None, trained_head)
    examples = list(replay.held_out_examples())
    (replayed,) = replayer.Replayer().replay(SERVERS["llama.cpp"], [head], examples).values()
    ranks, confidences = (np.concatenate(each) for each in zip(*replayed.chains, strict=True))
    assert confidences.shape == ranks.shape
    assert confidences[ranks == 0].mean() > confidences[ranks > 0].mean()


def test_a_folders_name_stays_one_argument():
    folder, plan = Path('/a "b"'), Plan("head", 3, uses_corpus=False)
    assert json.loads(arguments(SERVERS["vllm"], plan, folder)[1])["model"] == '/a "b"'
    assert arguments(SERVERS["sglang"], plan, folder)[:4:3] == ["--speculative-algorithm", '/a "b"']


def test_a_corpus_has_only_tenants_that_share_or_the_one_named():
    trace = Trace("", "a", 0, [], 0, 0, 0, finished=100)
    private, erased = replace(trace, tenant="b", shared=False), replace(trace, tenant="c")
    traces = [trace, private, erased, replace(trace, finished=1)]
    assert list(filter(TraceFilter(None, None, {"c"}, 50), traces)) == [trace]
    assert list(filter(TraceFilter("b", None, set(), 50), traces)) == [private]


def test_the_command_runs_without_a_shell_and_its_failure_is_reported(tmp_path):
    run_export_command(Config(on_export=f"touch '{tmp_path}/a b' {tmp_path}/$X;c"), tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"a b", "$X;c"}
    with pytest.raises(UserError, match="on_export ended with 1"):
        run_export_command(Config(on_export="false"), tmp_path)


def test_frozen_shapes_keep_the_vocabulary(tiny, replay, trained_head):
    for freeze in (True, False):
        tuned = distil(
            eagle3_recipe(tiny, vocabulary=20, freeze_shapes=freeze), replay, 1, trained_head
        )
        assert torch.equal(tuned["d2t"], trained_head["d2t"]) == freeze


def test_a_version_is_replayed_once_on_each_reply(tiny, monkeypatch):
    evaluated = []

    def evaluate(example, draft_tokens):
        evaluated.append(example.trace.id)
        return f"ranks of {example.trace.id}"

    recipe = SimpleNamespace(evaluator=lambda weights: evaluate)
    monkeypatch.setattr(replayer, "build_recipe", lambda *_: recipe)
    cache = replayer.Replayer()
    for version, ids, expected in [(1, "ab", "ab"), (1, "bc", "c"), (2, "bc", "bc")]:
        evaluated.clear()
        head = replayer.Contender(DrafterSpec(tiny), SimpleNamespace(number=version), {})
        examples = [SimpleNamespace(trace=SimpleNamespace(id=each)) for each in ids]
        (replay,) = cache.replay(SERVERS["vllm"], [head], examples).values()
        assert evaluated == list(expected)
        assert replay.chains == [Chains(f"ranks of {each}") for each in ids]
