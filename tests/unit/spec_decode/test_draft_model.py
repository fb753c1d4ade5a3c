import gc
import weakref
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from conf.errors import UserError
from conf.schema import DraftConfig, EngineConfig
from serving.core.batch import ForwardBatch, Segment
from serving.models.causal_lm import CausalLM
from serving.models.draft.draft_model import ACCEPTANCE, change_shapes
from serving.models.draft.drafter import BadDrafterError, DrafterSpec, DrafterWeights
from serving.models.draft.rounded_weights import RoundedWeights
from serving.models.loader.loading import open_checkpoint
from serving.ops.select import select_backend
from serving.spec_decode.proposers.token_trie import (
    candidate_pieces,
    trie_from_pieces,
    trie_from_text,
)
from serving.tokenizer.tokenizer import Tokenizer
from tests.support.engines import CheckedLLM, ask
from tests.support.models import GPT2, ONE_VOCABULARY, TWO_VOCABULARIES, save_tiny


def draft_model_llm(target, small, tokenizers, **draft):
    config = DraftConfig(("model",), **{"tune": False, "confidence": 0, **draft})
    return CheckedLLM(target, draft=config, drafter_spec=DrafterSpec(target, small, tokenizers))


@pytest.fixture(scope="module")
def gpt2():
    return open_checkpoint(GPT2, drafter=True)


@pytest.fixture(scope="module")
def vocab_mapper(smol, gpt2):
    return DrafterSpec(
        smol, gpt2, tuple(Tokenizer(m.folder).serialise() for m in (smol, gpt2))
    ).vocab_mapper


def test_gpt2_drafts_with_transformers_logits_but_is_no_target(gpt2):
    model, tokens = CausalLM(gpt2, select_backend(EngineConfig("cpu"), 64)), list(range(400, 420))
    logits, _ = model.forward(
        ForwardBatch(tokens, [Segment([1, 0], 0, 20, 20)], range(20)), model.new_cache(2, 32)
    )
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(gpt2.folder)(torch.tensor([tokens])).logits
    torch.testing.assert_close(logits, expected[0], atol=2e-3, rtol=1e-4)
    with pytest.raises(UserError, match="GPT2LMHeadModel is not supported"):
        open_checkpoint(GPT2)


@pytest.mark.parametrize("temperature", [0, 0.3])
def test_the_target_as_its_own_drafter_is_nearly_always_right(tiny, temperature):
    """Under sampling too, which it can be only by using the target's noise."""
    llm = draft_model_llm(tiny, tiny, ONE_VOCABULARY, model_depth=3, max_rows=13)
    requests = [
        ask([*range(40), i], 30, learn=True, temperature=temperature, seed=i) for i in range(4)
    ]
    for _ in range(2):  # the second time, from its prefix cache
        replies, counts = llm.counted(*requests)
        assert replies == [llm.plain(request) for request in requests]
        assert counts["tokens"] / counts["passes"] > 2
    guesses = llm.core.status()["drafter"]
    assert guesses["right"] > 0.85 * guesses["asked"]
    pool = llm.core.trained._loaded.block_manager
    assert pool.available == pool.size and pool._page_of


@pytest.mark.parametrize("mapping", ["direct", "string", "ngram"])
def test_no_mapping_short_context_or_swap_changes_the_text(tiny, tmp_path, mapping):
    short = open_checkpoint(
        str(save_tiny(tmp_path, "gpt2", max_position_embeddings=40)), drafter=True
    )
    llm = draft_model_llm(tiny, short, TWO_VOCABULARIES, mapping=mapping)
    requests = [
        ask(range(50, 50 + 9 * i), 40, learn=True, temperature=i % 2, seed=i) for i in range(1, 5)
    ]
    changes = {
        name: torch.randn(shape) * 0.1 for name, shape in change_shapes(short.spec, 2).items()
    }
    swaps = [DrafterWeights.of(changes, llm.drafter_spec.fingerprint), None] * 3
    replies = llm.run(*requests, between_steps=lambda: swaps and llm.swap(swaps.pop()))
    assert replies == [llm.plain(request) for request in requests]
    assert llm.engine.counts["drafted"] > 20


@pytest.mark.parametrize("kind", ["model", "sibling"])
def test_a_swap_frees_the_old_models_memory_without_the_garbage_collector(tiny, kind):
    if kind == "model":
        llm = draft_model_llm(tiny, tiny, ONE_VOCABULARY)
    else:
        spec = DrafterSpec(tiny, tokenizers=ONE_VOCABULARY, sibling=tiny)
        llm = CheckedLLM(tiny, drafter_spec=spec)
    llm.run(ask([1, 2, 3], 30))
    proposer = llm.core.trained
    old, new = weakref.ref(proposer._loaded.model), proposer.prepare(None)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)  # so that `gc.garbage` gets all that only the collector frees
    try:
        proposer.swap(new, 1)
        gc.collect()
        assert not [type(each) for each in gc.garbage if torch.is_tensor(each)]
        assert old() is None
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_float_matrices_are_rounded_to_8_bits_and_quantised_ones_are_left_alone(tiny):
    name = "model.layers.0.mlp.up_proj.weight"
    rounded, original = RoundedWeights(tiny).matrix(name), tiny.tensor(name).float()
    assert rounded.encoding.bits == 8
    assert (rounded.float() - original).norm() < 0.01 * original.norm()
    assert RoundedWeights(tiny.with_precision("int4")).matrix(name).encoding.bits == 4


def test_candidate_pieces_are_the_top_of_the_softmax_unless_it_is_not_finite():
    logits = torch.randn(2, 1000, generator=torch.Generator().manual_seed(0))
    logits[1, 7] = torch.nan
    pieces, probs = candidate_pieces(logits)
    expected = logits[0].softmax(0).topk(16)
    assert pieces[0].tolist() == expected.indices.tolist()
    assert probs[0].tolist() == pytest.approx(expected.values.tolist(), rel=1e-4)
    assert not probs[1].any()


def test_the_acceptance_head_ends_a_draft(tiny, monkeypatch):
    llm, passes = draft_model_llm(tiny, tiny, ONE_VOCABULARY, confidence=0.4), []
    source, run = llm.core.trained, llm.core.trained._forward
    monkeypatch.setattr(source, "_forward", lambda *given: passes.append(1) or run(*given))
    changes = {name: torch.zeros(shape) for name, shape in change_shapes(tiny.spec, 1).items()}
    for bias, fewest, most in ((-20, 1, 1), (20, 6, 8)):
        changes[ACCEPTANCE][-1] = bias
        llm.swap(DrafterWeights.of(changes, llm.drafter_spec.fingerprint))
        passes.clear()
        steps = llm.counted(ask([1, 2, 3], 60))[1]["passes"]
        assert fewest * (steps - 1) <= len(passes) <= most * steps


def test_a_version_for_another_small_model_or_with_a_tensor_missing_is_refused(tiny, tiny_gpt2):
    drafter_spec = DrafterSpec(tiny, tiny_gpt2, TWO_VOCABULARIES)
    changes = {name: torch.zeros(shape) for name, shape in change_shapes(tiny_gpt2.spec, 4).items()}
    assert (
        drafter_spec.open(DrafterWeights.of(changes, drafter_spec.fingerprint)).keys()
        == changes.keys()
    )
    with pytest.raises(BadDrafterError, match="trained for model"):
        replace(drafter_spec, small=tiny).open(DrafterWeights.of(changes, drafter_spec.fingerprint))
    del changes["h.1.mlp.c_fc.weight.up"]
    with pytest.raises(BadDrafterError, match=r"c_fc\.weight\.up is missing"):
        drafter_spec.check(changes)


def test_any_text_keeps_its_bytes_across_real_vocabularies(smol, vocab_mapper):
    tokens = Tokenizer(smol.folder).encode("<|im_start|>naïve 語 🦜\n\n    def f():\t2019", False)
    assert vocab_mapper.small.decode(
        tuple(vocab_mapper.translate(tokens))
    ) == vocab_mapper.target.decode(tuple(tokens))
    assert vocab_mapper.pieces(max(smol.eos)) == (50256,), "one end of text stands for the other"


def test_pieces_are_merged_or_split_into_the_targets_tokens(vocab_mapper):
    (word,), year = vocab_mapper.target.encode(b" isinstance"), vocab_mapper.target.encode(b" 2019")
    run, (number,) = vocab_mapper.pieces(word), vocab_mapper.small.encode(b" 2019")
    steps = [{run[0]: 0.8}, {run[1]: 0.75}, {number: 0.5}]
    assert (len(run), len(year)) == (2, 5)
    short = vocab_mapper.tokens(run[0])[0]
    assert trie_from_pieces(steps, vocab_mapper, {})[()] == {short: 0.8}
    merged, spelled = (
        trie_from_pieces(steps, vocab_mapper, {run: word}),
        trie_from_text(steps, vocab_mapper),
    )
    assert merged[()] == pytest.approx({word: 0.6, short: 0.2})
    assert spelled[()] == pytest.approx({word: 0.6})
    for trie in (merged, spelled):
        assert trie[(word,)] == {year[0]: 0.5} and list(trie[(word, *year[:4])]) == [year[4]]


def test_the_ngram_cache_fills_from_each_tenants_own_traffic_and_is_restored(tiny, tiny_gpt2):
    first, second = (draft_model_llm(tiny, tiny_gpt2, TWO_VOCABULARIES) for _ in range(2))
    first.run(ask([70], 1, learn=True, tenant="a"), ask([80], 1, tenant="b"))
    second.core.restore(first.core.state())
    assert list(runs := second.core.trained._ngrams) == ["a"] and runs["a"][49, 48] == 70


def test_a_spell_with_another_method_keeps_this_ones_state_but_not_past_an_erasure(tiny, tiny_gpt2):
    first = draft_model_llm(tiny, tiny_gpt2, TWO_VOCABULARIES)
    first.run(ask([70], 12, learn=True, tenant="a"))
    saved = first.core.state()
    other = CheckedLLM(tiny, draft=DraftConfig(("lookup",), policy="fitted", tune=False))
    other.core.restore(saved)
    other.run(ask([70], 12, learn=True))
    for part in ("model", "mixer"):
        assert other.core.state()[part] == saved[part] and saved[part]
    other.core.erase("a")
    assert "model" not in other.core.state()
