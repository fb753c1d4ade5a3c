"""Tensor parallelism and EasySpec, with each rank on a thread. tests/e2e runs them as actors."""

import gc
from dataclasses import replace

import pytest
import torch

from conf.errors import UserError
from conf.schema import DraftConfig
from serving.core.batch import ForwardBatch, Segment
from serving.distributed.executor import RanksOutOfSyncError, TensorParallelExecutor
from serving.models.causal_lm import CausalLM
from serving.models.draft.draft_model import change_shapes
from serving.models.draft.drafter import DrafterSpec, DrafterWeights
from serving.models.draft.parallel.easyspec import LayerParallelModel
from serving.models.draft.parallel.layer_groups import choose_groups, grouped
from serving.models.loader.loading import open_checkpoint
from serving.models.loader.sharded_weights import ShardedWeights
from serving.spec_decode.cost_model import CostModel
from tests.support.engines import CheckedLLM, Oracle, ask, drafter_of, random_head
from tests.support.models import ONE_VOCABULARY, save_tiny
from tests.support.ranks import sharded, threaded_ranks

TEXT = [7, 3, 99, 41, 8, 8, 63, 2, 50, 17, 29]
ODD = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 16, "hidden_size": 72}
KINDS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen3": {"tie_word_embeddings": True},
}


@pytest.fixture(scope="module", params=KINDS)
def odd(request, tmp_path_factory):
    """Nothing in it divides evenly."""
    folder, kind = tmp_path_factory.mktemp("odd"), request.param
    return open_checkpoint(str(save_tiny(folder, kind, **ODD, **KINDS[kind])))


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep")
    return open_checkpoint(str(save_tiny(folder, num_hidden_layers=8, initializer_range=0.05)))


def run(target, tokens):
    segment = Segment(range(32), 0, len(tokens), len(tokens))
    return target.forward(
        ForwardBatch(tokens, [segment], range(len(tokens))), target.new_cache(32, 512)
    )


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("int8", [False, True])
def test_logits_match_one_ranks(odd, size, int8):
    with threaded_ranks(size) as (first, *_):
        several, one = sharded(odd, first, int8), CausalLM(odd, first.backend, int8)
        for found, expected in zip(run(several, TEXT), run(one, TEXT), strict=True):
            # A head of 16 is half an int8 block, so its weights round differently.
            assert (found - expected).norm() < (0.05 if int8 else 1e-5) * expected.norm()
        assert several.embed(torch.tensor(TEXT)).equal(one.embed(TEXT))


def test_a_gguf_file_on_two_ranks_gives_one_ranks_logits_and_speculates_exactly(tiny_gguf):
    with threaded_ranks(2) as (first, _):
        several = sharded(tiny_gguf, first)
        found, _ = run(several, TEXT)
        expected, _ = run(CausalLM(tiny_gguf, first.backend), TEXT)
        # Sums differ in their last bits, which can change how an activation rounds to int8.
        assert (found - expected).norm() < 0.05 * expected.norm()
        llm, request = CheckedLLM(tiny_gguf, on=several), ask(TEXT, logprobs=2, temperature=1)
        plain = llm.plain(request)
        llm.use(Oracle({request.id: plain.tokens}, 3, decoy=True))
        replies, counts = llm.counted(request)
        assert replies == [plain] and counts["accepted"]


@pytest.mark.long
@pytest.mark.parametrize("size", [2, 4])
def test_a_real_model_is_split_evenly_and_gives_the_same_logits(smol, size):
    def numbers(weights):
        names = {*weights.spec.tensor_shapes(), "lm_head.weight"}
        return sum(weights.tensor(name).numel() for name in names)

    whole = numbers(ShardedWeights(smol, 0, 1))
    assert all(
        numbers(ShardedWeights(smol, rank, size)) < 1.15 * whole / size for rank in range(size)
    )
    tokens = list(range(1000, 1130))  # enough for a sum to go in two exchanges
    with threaded_ranks(size) as (first, *_):
        found, expected = (
            run(target, tokens)[0]
            for target in (sharded(smol, first), CausalLM(smol, first.backend))
        )
        torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)
        assert run(sharded(smol, first), tokens[:3])[0].equal(found[:3])


@pytest.mark.parametrize(("odd", "size"), [("llama", 2), ("qwen3", 4)], indirect=["odd"])
def test_speculation_and_batches_change_nothing(odd, size):
    requests = [ask(TEXT[:n] * 3, 12, temperature=n % 2, seed=n, logprobs=2) for n in (3, 8, 11)]
    with threaded_ranks(size) as (first, *_):
        llm = CheckedLLM(odd, on=sharded(odd, first), prefill_chunk=7, max_batch_tokens=16)
        plain = [llm.plain(request) for request in requests]
        llm.swap(drafter_of(odd, random_head(odd)))
        assert llm.run(*requests) == plain
        scripts = {request.id: reply.tokens for request, reply in zip(requests, plain, strict=True)}
        llm.use(Oracle(scripts, 3, decoy=True))  # so accepted rows move in every rank's cache
        replies, counts = llm.counted(*requests)
        assert replies == plain and counts["accepted"] > counts["passes"]


def test_the_first_rank_decides_a_tie_that_another_sees_otherwise(tiny):
    with threaded_ranks(2) as (first, second):
        llm = CheckedLLM(tiny, on=sharded(tiny, first))
        plain, join = llm.plain(request := ask(TEXT, 24)), second.group.all_gather_columns

        def nudged(own, widths):
            joined = join(own, widths)
            return -joined if sum(widths) == tiny.spec.vocab_size else joined

        second.group.all_gather_columns = nudged
        assert llm.run(request) == [plain]


def test_a_call_that_fails_part_way_is_fatal():
    with threaded_ranks(2) as (first, _), pytest.raises(RanksOutOfSyncError, match="division"):
        first.call(_invert_rank, first)


def _invert_rank(ranks):
    return 1 / ranks.group.rank


def test_more_ranks_than_heads_are_refused(tiny):
    with pytest.raises(UserError, match="more than the model's 4 heads"):
        ShardedWeights(tiny, 0, 5)


def tree_logits(model, size, layers=8):
    """Two texts exactly, then a tree on one and a token on the other, in groups."""
    model.forward(
        ForwardBatch(TEXT * 2, [Segment([0], 0, 11, 11), Segment([1], 0, 11, 11)], []),
        grouped(layers, 1),
    )
    drafts = [Segment([0], 11, 3, 11, [10, 10, 12]), Segment([1], 11, 1, 12)]
    return model.forward(
        ForwardBatch([5, 6, 7, 6], drafts, range(4)),
        grouped(layers, size, range(1, layers - size, size)),
    )[0]


@pytest.mark.parametrize("name", ["deep", "tiny_gpt2"])
def test_groups_of_one_are_the_ordinary_drafter(name, request):
    small = request.getfixturevalue(name)
    with threaded_ranks(2) as (first, *_):
        found = tree_logits(
            first.build(LayerParallelModel, small, first, 2, 32), 1, small.spec.num_layers
        )
        model = CausalLM(small, first.backend)
        segment = Segment([0], 0, 13, 13)
        expected, _ = model.forward(
            ForwardBatch([*TEXT, 6, 7], [segment], [11, 12]), model.new_cache(1, 32)
        )
    torch.testing.assert_close(found[1:3], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", [2, 4])
def test_each_rank_runs_its_own_attention_of_a_group_to_the_same_result(deep, size):
    with threaded_ranks(4) as (first, *others):
        alone = LayerParallelModel(deep, TensorParallelExecutor(first.backend), 2, 32)
        together, ran = first.build(LayerParallelModel, deep, first, 2, 32), []
        cache = list(others[0]._objects.values())[-1]._cache
        cache.run = lambda layers, x, metadata, kind: layers(x, metadata)  # with no recording
        cache.attend = lambda i, *rest, attend=cache.attend: ran.append(i) or attend(i, *rest)
        found = tree_logits(together, size)
    torch.testing.assert_close(found, tree_logits(alone, size), atol=1e-4, rtol=0)
    assert found[1].equal(found[3])
    assert not found.allclose(tree_logits(alone, 1), atol=1e-3)
    assert ran[8:] == {2: [0, 2, 4, 6, 7], 4: [0, 2, 5, 6, 7]}[size]


def test_groups_go_where_they_do_the_least_harm_as_far_as_the_budget_allows():
    harm = {1: 0.3, 2: 0.04, 3: 0.03, 4: 0.04, 5: 0.2, 6: 0.05}

    def run(tokens, segments, groups):
        moved = sum(harm[group[0]] for group in groups if len(group) > 1)
        return torch.tensor([[0.5 + moved, 0.5 - moved]]).log()

    def starts(budget):
        return [g[0] for g in choose_groups(run, [0] * 40, 8, 2, budget) if len(g) > 1]

    assert [starts(budget) for budget in (0, 0.06, 0.1, 1)] == [[3], [2, 4], [2, 4, 6], [2, 4, 6]]


def easyspec(deep, ranks, **settings):
    draft = DraftConfig(("model",), model="", confidence=0, model_depth=4, **settings)
    drafter_spec = DrafterSpec(deep, deep, ONE_VOCABULARY)
    return CheckedLLM(deep, draft=draft, on=sharded(deep, ranks), drafter_spec=drafter_spec)


@pytest.mark.long
def test_easyspec_keeps_the_text_through_a_swap_and_calibrates_every_round(deep):
    requests = [ask(TEXT[:n], 24, temperature=n % 2 / 10, seed=n, learn=True) for n in (3, 8, 11)]
    with threaded_ranks(2) as (first, second):
        # Untuned, each uses its first size. With more than size 1, both split the MLPs alike.
        llm, exact = (easyspec(deep, first, tune=False, layer_groups=n) for n in [(4,), (1, 4)])
        plain = [llm.plain(request) for request in requests]
        replies, counts = llm.counted(*requests)
        assert replies == plain and counts["accepted"]

        def first_guesses(each):
            found = {}
            source, propose = each.core.trained, each.core.trained.propose

            def spy(nodes):
                proposals = propose(nodes)
                found.update(
                    {
                        len(n.seq.tokens): o
                        for n, o in zip(nodes, proposals, strict=True)
                        if not n.depth
                    }
                )
                return proposals

            source.propose = spy
            each.run(replace(requests[1], learn=False))
            return found

        fuzzy, ordinary = first_guesses(llm), first_guesses(exact)
        assert len(shared := fuzzy.keys() & ordinary.keys()) > 1
        assert all(fuzzy[at] == ordinary[at] for at in shared)

        held = len(second._objects)
        changes = {n: torch.randn(s) / 50 for n, s in change_shapes(deep.spec, 2).items()}
        llm.swap(DrafterWeights.of(changes, llm.drafter_spec.fingerprint))
        gc.collect()
        assert llm.run(*requests) == plain
        assert len(second._objects) == held, "the old version is let go on every rank"


def test_each_size_of_group_is_an_arm_of_the_tuner(deep):
    with threaded_ranks(2) as (first, _):
        llm, sizes = easyspec(deep, first, max_rows=4), set()
        speculator, source = llm.engine.speculator, llm.core.trained
        arms = speculator._arms()
        assert [arm.name for arm in arms] == ["model:4", "model:4:2", "model:2", "plain"]
        speculator.tuner.choose = lambda *_, **__: arms[1]
        speculator.costs = CostModel([1, 99], [1, 1])  # so that rows are free
        llm.run(ask(TEXT, 6), between_steps=lambda: sizes.add(source.group_size))
        assert sizes == {1, 2}
