"""The sibling as a proposer, and how one is found."""

import argparse
import inspect
import logging
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from conf.errors import UserError
from conf.schema import Config, DraftConfig, EngineConfig, TrainConfig
from pipeline.launch import model as launch
from serving.core.batch import ForwardBatch, Segment, pages_for
from serving.core.noise import SamplingNoise
from serving.core.sampling_params import SamplingParams
from serving.models.causal_lm import CausalLM
from serving.models.draft.drafter import DrafterSpec
from serving.models.draft.sibling import finding
from serving.models.draft.sibling.model import SiblingBuilder
from serving.models.loader.hub import NotOnDiskError
from serving.models.loader.loading import open_checkpoint
from serving.ops.select import select_backend
from serving.sampling.host import sample
from serving.spec_decode.cost_model import CostModel
from serving.spec_decode.drafter_cost import PassCost
from serving.spec_decode.proposer import Proposal
from serving.spec_decode.proposers.staged import sibling
from serving.spec_decode.proposers.staged.selection import select_nodes
from serving.spec_decode.proposers.top_tokens import winning_chances
from tests.support.engines import CheckedLLM, Oracle, ask, drafter_of, random_head
from tests.support.models import DEFAULT, ONE_VOCABULARY, SMALL, save_tiny
from tests.support.training import traffic


def with_sibling(target, small=None, **settings):
    """An engine whose sibling is, unless another is given, the target itself at 5 bits."""
    drafter_spec = DrafterSpec(target, tokenizers=ONE_VOCABULARY, sibling=small or target)
    return CheckedLLM(target, drafter_spec=drafter_spec, **settings)


def test_it_drafts_from_the_first_request_and_changes_no_text(tiny):
    llm, requests = with_sibling(tiny), traffic(8, 0, temperature=0.5)
    replies, counts = llm.counted(*requests)
    assert replies == [llm.plain(request) for request in requests]
    assert counts["tokens"] > 1.5 * counts["passes"]
    assert llm.engine.stats.accepted_by_source["sibling"]


def test_its_answers_are_those_of_the_nodes_text_whatever_was_kept_or_moved(tiny, monkeypatch):
    monkeypatch.setattr(sibling, "PREFILL_TOKENS", 20)
    llm = with_sibling(tiny)
    proposer = llm.core.trained
    fresh = SiblingBuilder(tiny, llm.engine.target.backend, 101).build({}, 16, 256)
    answer, move = proposer.answer, proposer._loaded.model.decoder.cache.move
    depths, moves = set(), []

    def check(*arguments):
        answers = answer(*arguments)
        for (seq, branch), proposal in answers.items():
            text = [*seq.tokens, *branch]
            segment = Segment(range(pages_for(len(text))), 0, len(text), len(text))
            (logits,) = fresh.forward(ForwardBatch(text, [segment], [len(text) - 1]))
            noise = SamplingNoise(0.5 * seq.sampling.temperature, seq.sampling.seed, len(text))
            assert proposal.probs == winning_chances(logits, noise)
            depths.add(len(branch))
        return answers

    proposer.answer = check
    proposer._loaded.model.decoder.cache.move = lambda pairs: moves.append(move(pairs))
    for _ in range(2):  # the second time, its prefix cache and the indexes know the text
        llm.run(
            *(ask([*range(40), seed], 30, learn=True, temperature=seed / 2) for seed in range(3))
        )
    assert not llm.engine.speculator.set_aside
    assert moves and depths >= {0, 1, 2, 3}
    assert proposer._loaded.block_manager.available == proposer._loaded.block_manager.size


def test_one_pass_covers_several_depths_of_the_other_proposers_guesses(tiny):
    llm, request = with_sibling(tiny), ask([1, 2, 3], 60)
    proposer, oracle = llm.core.trained, Oracle({request.id: llm.plain(request).tokens}, 99)
    sure = oracle.propose
    oracle.propose = lambda nodes: [
        each and Proposal(dict.fromkeys(each.probs, 0.6)) for each in sure(nodes)
    ]
    answer, depths = proposer.answer, []

    def record(*arguments):
        answers = answer(*arguments)
        depths.append(len({len(branch) for _, branch in answers}))
        return answers

    proposer.answer = record
    for others, has_several in [([], False), ([oracle], True)]:
        depths.clear()
        llm.use(*others, proposer)
        llm.run(request)
        assert (max(depths) > 1) == has_several


def test_with_the_targets_logits_the_sampled_token_gets_the_highest_chance():
    logits = np.array([0, 1, 2, 2.5, 1.5, 0.5], np.float32)
    sampled = set()
    for seed in range(40):
        token = sample(logits, SamplingParams(1, temperature=0.8, seed=seed), [0] * 5, 5)
        chances = winning_chances(2 * logits, SamplingNoise(2 * 0.8, seed, 5))
        assert max(chances, key=chances.get) == token
        assert 0.9 < sum(chances.values()) < 1.001
        sampled.add(token)
    assert len(sampled) > 3


def test_a_node_gets_a_row_if_it_or_its_descendants_pay_for_one():
    nodes = [((), 1, 0), ((1,), 0.9, 0), ((2,), 0.1, 1), ((1, 3), 0.9, 1), ((1, 3, 4), 0.1, 0.5)]
    select = partial(select_nodes, value=0.8, row_cost=0.1, floor=0, accepted_rows_are_free=True)
    branches, profit = select(nodes)
    assert branches == [(), (1,), (1, 3)]
    assert profit == pytest.approx(0.8 * 0.9 - 2 * 0.01)
    assert select(nodes, accepted_rows_are_free=False).profit == pytest.approx(0.8 * 0.9 - 3 * 0.1)
    assert select(nodes, row_cost=0).branches == [node[0] for node in nodes]
    assert select(nodes[1:]).branches == [(1,), (1, 3)]
    assert select(nodes, floor=0.9) == ([], 0)


@pytest.mark.parametrize(("fixed", "per_row"), [(0.1, 0.02), (0.3, 0), (0.02, 0.002)])
def test_the_cost_of_its_passes_is_learned_despite_stalls(fixed, per_row):
    cost = PassCost(0.16, 0.015)
    for number in range(600):
        rows = 1 + number * 5 % 12
        cost.add(rows, (fixed + per_row * rows) * (50 if number % 200 == 0 else 1))
    assert cost.fixed == pytest.approx(fixed, rel=0.1)
    assert cost.per_row == pytest.approx(per_row, abs=0.01 * fixed)


def test_it_is_not_run_where_the_others_are_sure_or_it_costs_too_much(tiny):
    llm, request = with_sibling(tiny), ask([1, 2, 3], 30)
    proposer = llm.core.trained
    llm.use(Oracle({request.id: llm.plain(request).tokens}, 99), proposer)
    llm.run(request)
    assert proposer.passes == 0
    llm.use(proposer)
    proposer.pass_cost.fixed, proposer.pass_cost.add = 0.9, lambda *_: None
    llm.run(request)
    assert proposer.passes <= 4, "only enough to notice if it has become cheaper"


@pytest.mark.parametrize(("floor", "drafted_for"), [(0.3, 8), (0.7, 1)])
def test_where_rows_are_dear_it_reads_only_the_one_text_that_times_it(tiny, floor, drafted_for):
    llm = with_sibling(tiny, costs=CostModel([1, 48], [1, 1]), max_requests=8)
    proposer = llm.core.trained
    proposer.pass_cost.fixed, proposer.pass_cost.per_row = 0.02, 0.015
    proposer.pass_cost.add = proposer.speed_up.add = lambda *_: None
    answer, most = proposer.answer, []

    def at_floor(open_nodes, _):
        answers = answer(open_nodes, floor)
        if len(open_nodes) == 8:
            most.append(len({seq for seq, _ in answers}))
        return answers

    proposer.answer = at_floor
    llm.use(proposer)
    llm.run(*(ask([seed, 1, 2], 150) for seed in range(8)))
    assert max(most) == drafted_for


def test_its_time_is_priced_for_the_requests_that_are_still_prefilling_too(tiny):
    llm = with_sibling(tiny, costs=CostModel([1, 48], [1, 1]), prefill_chunk=16, max_requests=4)
    proposer, rates = llm.core.trained, []
    answer = proposer.answer

    def record(open_nodes, floor):
        rates.append((len(open_nodes), proposer.plain_rate))
        return answer(open_nodes, floor)

    proposer.answer = record
    llm.run(ask([1, 2]), *(ask([seed, *range(100)]) for seed in range(3)))
    assert rates[0] == (2, pytest.approx(4))


def test_the_tuner_pays_for_its_prefill_over_the_whole_reply(tiny):
    now = [0.0]
    llm = with_sibling(tiny, costs=CostModel([1, 48], [1, 1]), clock=lambda: now[0])
    speculator, decoder = llm.engine.speculator, llm.core.trained._loaded.model.decoder
    speculator.config = replace(speculator.config, tune=True)
    speculator.costs.observe = lambda *_: None
    charged = []

    def timed(function, seconds):
        def call(batch, *rest):
            now[0] += seconds(batch)
            return function(batch, *rest)

        return call

    llm.engine.target.forward = timed(llm.engine.target.forward, lambda _: 1)
    slow = timed(decoder, lambda batch: 30 * (not batch.logits_indices))
    slow.move = decoder.move
    vars(llm.core.trained._loaded.model)["decoder"] = slow
    observe = speculator.tuner.observe
    speculator.tuner.observe = lambda *step: charged.append(step[2:]) or observe(*step)
    for seed in (1, 2):
        charged.clear()
        llm.run(ask([seed, *range(40)], 60, learn=True))
    assert [time for _, time in charged] == pytest.approx([1 + tokens / 2 for tokens, _ in charged])
    assert len(charged) > 5


def test_it_reads_the_end_of_a_text_that_is_too_long_and_fits_another_padding(
    tiny, tmp_path, monkeypatch
):
    monkeypatch.setattr(sibling, "PROMPT_WINDOWS", (24,))
    for vocab_size in (96, 128):
        folder = save_tiny(
            tmp_path / str(vocab_size), vocab_size=vocab_size, max_position_embeddings=96
        )
        llm, request = with_sibling(tiny, open_checkpoint(str(folder))), ask(range(101), 120)
        assert llm.run(request) == [llm.plain(request)]
        assert llm.core.trained.passes > 60
        assert not llm.engine.speculator.set_aside


@pytest.mark.parametrize(("row_cost", "read"), [(0.04, [54, 54, 102]), (0.001, [102] * 3)])
def test_it_reads_as_much_of_a_prompt_as_is_cheap_or_shared(tiny, row_cost, read):
    llm = with_sibling(tiny)
    proposer, lengths = llm.core.trained, []
    proposer.pass_cost.per_row, proposer.pass_cost.add = row_cost, lambda *_: None
    for start in (1, 2, 2):
        request = ask([start, *range(100)], 40)
        unread = []
        for _ in llm.steps(request):
            unread += [own._skipped for own in proposer._seqs.values()]
        lengths.append(102 - unread[0])
    assert lengths == read


def test_a_head_takes_its_place_and_gives_it_back(tiny):
    llm, (request,) = with_sibling(tiny), traffic(1, 0)
    expected = llm.plain(request)
    for drafter, name in [(drafter_of(tiny, random_head(tiny)), "head"), (None, "sibling")]:
        llm.swap(drafter, 1 if drafter else None)
        assert llm.run(request) == [expected]
        ready = [each.name for each in llm.engine.speculator.proposers if each.ready]
        assert ready == ["request", "history", "table", name]


def test_a_known_sibling_is_chosen_only_where_it_is_small_beside_the_target(smol):
    default = open_checkpoint(DEFAULT)
    assert finding.known_sibling(default, int8=False) == SMALL
    assert finding.known_sibling(default.with_precision("int4"), int8=False) is None
    assert finding.known_sibling(smol, int8=False) is None


@pytest.mark.parametrize("target_is_fetched", [False, True])
def test_a_sibling_is_fetched_only_when_the_target_is(
    tiny_bigram, monkeypatch, caplog, target_is_fetched
):
    on_disk = set() if target_is_fetched else {"a/target"}

    def open_from_the_hub(name, revision=None, *, fetch=True, **_):
        if name not in on_disk and not fetch:
            raise NotOnDiskError(name)
        on_disk.add(name)
        return open_checkpoint(str(tiny_bigram))

    for module in (launch, finding):
        monkeypatch.setattr(module, "open_checkpoint", open_from_the_hub)
    known = {("llama", 1023): finding.KnownSibling("a/small", 1)}
    monkeypatch.setattr(finding, "KNOWN_SIBLINGS", known)
    caplog.set_level(logging.INFO)
    config = Config(model="a/target")

    def has_sibling(**draft):
        return bool(
            launch.open_model(replace(config, draft=DraftConfig(**draft))).drafter_spec.sibling
        )

    assert has_sibling() == ("a/small" in on_disk) == target_is_fetched
    assert "a/small" in caplog.text
    assert has_sibling(sibling="a/small")
    assert has_sibling(), "it is on disk now"
    assert not has_sibling(sibling="none")
    assert not has_sibling(sources=("head",))


def test_a_sibling_that_cannot_be_one_is_refused(tiny_bigram, smol):
    with pytest.raises(UserError, match="another vocabulary"):
        launch.open_model(
            Config(model=str(tiny_bigram), draft=DraftConfig(sibling=str(smol.folder)))
        )
    with pytest.raises(UserError, match="is for the default method"):
        Config(draft=DraftConfig(sibling=SMALL), train=TrainConfig(adapters=2))


def test_it_agrees_with_its_own_16_bit_weights_more_than_plain_rounding_does(smol):
    text = smol.load_tokenizer().encode(inspect.getdoc(argparse), False)[:256]
    segment = Segment(range(pages_for(len(text))), 0, len(text), len(text))
    batch = ForwardBatch(text, [segment], range(len(text)))
    backend = select_backend(EngineConfig(), smol.spec.head_dim)

    def likeliest_tokens(checkpoint):
        model = CausalLM(checkpoint, backend)
        return model.forward(batch, model.new_cache(16, 256))[0].argmax(1).numpy()

    exact, rounded = likeliest_tokens(smol), likeliest_tokens(smol.with_precision("int4"))
    served = SiblingBuilder(smol, backend, smol.spec.vocab_size).build({}, 16, 256).forward(batch)
    assert (served.argmax(1) == exact).mean() > (rounded == exact).mean() + 0.1
