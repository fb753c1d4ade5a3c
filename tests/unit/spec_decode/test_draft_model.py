from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from conf.errors import UserError
from conf.schema import DraftConfig, EngineConfig
from serving.models.draft.draft_model import ACCEPTANCE, change_shapes, decoder
from serving.models.draft.drafter import BadDrafterError, Blueprint, Drafter
from serving.models.loader.loading import open_checkpoint
from serving.ops.base import Segment
from serving.ops.select import select_backend
from serving.spec_decode.proposers.token_trie import by_pieces, by_text
from serving.tokenizer.tokenizer import Vocabulary
from tests.support.engines import Bench, ask
from tests.support.models import GPT2, ONE_VOCABULARY, TWO_VOCABULARIES, save_tiny


def bench_for(target, small, tokenizers, **draft):
    config = DraftConfig(("model",), **{"tune": False, "confidence": 0, **draft})
    return Bench(target, draft=config, blueprint=Blueprint(target, small, tokenizers))


@pytest.fixture(scope="module")
def gpt2():
    return open_checkpoint(GPT2, drafter=True)


@pytest.fixture(scope="module")
def bridge(smol, gpt2):
    return Blueprint(
        smol, gpt2, tuple(Vocabulary(m.folder).serialise() for m in (smol, gpt2))
    ).bridge


def test_gpt2_drafts_with_transformers_logits_but_is_no_target(gpt2):
    model, tokens = decoder(gpt2, select_backend(EngineConfig("cpu"), 64)), list(range(400, 420))
    logits, _ = model.forward(
        tokens, [Segment([1, 0], 0, 20, 20)], model.new_cache(2, 32), range(20)
    )
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(gpt2.folder)(torch.tensor([tokens])).logits
    torch.testing.assert_close(logits, expected[0], atol=2e-3, rtol=1e-4)
    with pytest.raises(UserError, match="GPT2LMHeadModel is not supported"):
        open_checkpoint(GPT2)


@pytest.mark.parametrize("temperature", [0, 0.3])
def test_the_target_as_its_own_drafter_is_nearly_always_right(tiny, temperature):
    """Under sampling too, which it can be only by using the target's noise."""
    bench = bench_for(tiny, tiny, ONE_VOCABULARY, model_depth=3, max_rows=13)
    requests = [
        ask([*range(40), i], 30, learn=True, temperature=temperature, seed=i) for i in range(4)
    ]
    for _ in range(2):  # the second time, from its prefix cache
        replies, counts = bench.counted(*requests)
        assert replies == [bench.plain(request) for request in requests]
        assert counts["tokens"] / counts["passes"] > 2
    guesses = bench.parts.status()["drafter"]
    assert guesses["right"] > 0.85 * guesses["asked"]
    pool = bench.parts.learned._model.pool
    assert pool.available == pool.size and pool._page_of


@pytest.mark.parametrize("mapping", ["direct", "string", "ngram"])
def test_no_mapping_short_context_or_swap_changes_the_text(tiny, tmp_path, mapping):
    short = open_checkpoint(
        str(save_tiny(tmp_path, "gpt2", max_position_embeddings=40)), drafter=True
    )
    bench = bench_for(tiny, short, TWO_VOCABULARIES, mapping=mapping)
    requests = [
        ask(range(50, 50 + 9 * i), 40, learn=True, temperature=i % 2, seed=i) for i in range(1, 5)
    ]
    changes = {
        name: torch.randn(shape) * 0.1 for name, shape in change_shapes(short.spec, 2).items()
    }
    swaps = [Drafter.of(changes, bench.blueprint.fingerprint), None] * 3
    replies = bench.run(*requests, between_steps=lambda: swaps and bench.swap(swaps.pop()))
    assert replies == [bench.plain(request) for request in requests]
    assert bench.engine.counts["drafted"] > 20


def test_the_acceptance_head_ends_a_draft(tiny, monkeypatch):
    bench, passes = bench_for(tiny, tiny, ONE_VOCABULARY, confidence=0.4), []
    source, run = bench.parts.learned, bench.parts.learned._run
    monkeypatch.setattr(source, "_run", lambda *given: passes.append(1) or run(*given))
    changes = {name: torch.zeros(shape) for name, shape in change_shapes(tiny.spec, 1).items()}
    for bias, fewest, most in ((-20, 1, 1), (20, 6, 8)):
        changes[ACCEPTANCE][-1] = bias
        bench.swap(Drafter.of(changes, bench.blueprint.fingerprint))
        passes.clear()
        steps = bench.counted(ask([1, 2, 3], 60))[1]["passes"]
        assert fewest * (steps - 1) <= len(passes) <= most * steps


def test_a_version_for_another_small_model_or_with_a_tensor_missing_is_refused(tiny, tiny_gpt2):
    blueprint = Blueprint(tiny, tiny_gpt2, TWO_VOCABULARIES)
    changes = {name: torch.zeros(shape) for name, shape in change_shapes(tiny_gpt2.spec, 4).items()}
    assert blueprint.open(Drafter.of(changes, blueprint.fingerprint)).keys() == changes.keys()
    with pytest.raises(BadDrafterError, match="trained for model"):
        replace(blueprint, small=tiny).open(Drafter.of(changes, blueprint.fingerprint))
    del changes["h.1.mlp.c_fc.weight.up"]
    with pytest.raises(BadDrafterError, match=r"c_fc\.weight\.up is missing"):
        blueprint.check(changes)


def test_any_text_keeps_its_bytes_across_real_vocabularies(smol, bridge):
    tokens = Vocabulary(smol.folder).encode("<|im_start|>naïve 語 🦜\n\n    def f():\t2019", False)
    assert bridge.small.spell(tuple(bridge.translate(tokens))) == bridge.target.spell(tuple(tokens))
    assert bridge.pieces(max(smol.eos)) == (50256,), "one end of text stands for the other"


def test_pieces_are_merged_or_split_into_the_targets_tokens(bridge):
    (word,), year = bridge.target.split(b" isinstance"), bridge.target.split(b" 2019")
    run, (number,) = bridge.pieces(word), bridge.small.split(b" 2019")
    steps = [{run[0]: 0.8}, {run[1]: 0.75}, {number: 0.5}]
    assert (len(run), len(year)) == (2, 5)
    short = bridge.tokens(run[0])[0]
    assert by_pieces(steps, bridge, {})[()] == {short: 0.8}
    merged, spelled = by_pieces(steps, bridge, {run: word}), by_text(steps, bridge)
    assert merged[()] == pytest.approx({word: 0.6, short: 0.2})
    assert spelled[()] == pytest.approx({word: 0.6})
    for outline in (merged, spelled):
        assert outline[(word,)] == {year[0]: 0.5} and list(outline[(word, *year[:4])]) == [year[4]]


def test_the_ngram_cache_fills_from_each_tenants_own_traffic_and_is_restored(tiny, tiny_gpt2):
    first, second = (bench_for(tiny, tiny_gpt2, TWO_VOCABULARIES) for _ in range(2))
    first.run(ask([70], 1, learn=True, tenant="a"), ask([80], 1, tenant="b"))
    second.parts.restore(first.parts.state())
    assert list(runs := second.parts.learned._runs) == ["a"] and runs["a"][49, 48] == 70


def test_a_spell_with_another_method_keeps_this_ones_state_but_not_past_an_erasure(tiny, tiny_gpt2):
    first = bench_for(tiny, tiny_gpt2, TWO_VOCABULARIES)
    first.run(ask([70], 12, learn=True, tenant="a"))
    saved = first.parts.state()
    other = Bench(tiny, draft=DraftConfig(("lookup",), policy="fitted", tune=False))
    other.parts.restore(saved)
    other.run(ask([70], 12, learn=True))
    for part in ("model", "mixer"):
        assert other.parts.state()[part] == saved[part] and saved[part]
    other.parts.erase("a")
    assert "model" not in other.parts.state()
