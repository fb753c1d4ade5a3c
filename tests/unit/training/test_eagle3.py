from dataclasses import replace

import torch

from conf.schema import GateConfig
from serving.models.target_head import TargetHead
from serving.ops.quant.int8 import round_trip
from serving.spec_decode.proposer import Proposal
from serving.spec_decode.proposers import eagle3_tree
from tests.support.engines import CheckedLLM, ask, drafter_of, random_head
from tests.support.training import HEAD_ONLY, NO_DRAFTS, eagle3_recipe, replay_of, traffic
from training.recipes.eagle3_unroll import unroll
from training.release.gate import Contender, run_gate
from training.release.speed_model import FREE_ROWS


def test_a_distilled_head_saves_passes_and_changes_no_text(tiny, untrained_head, trained_head):
    llm = CheckedLLM(tiny, draft=HEAD_ONLY)
    requests = traffic(20, 1)
    expected = [llm.plain(request) for request in requests]

    def passes(weights):
        llm.swap(drafter_of(tiny, weights))
        replies, counts = llm.counted(*requests)
        assert replies == expected
        return counts["passes"]

    untrained_passes = passes(untrained_head)
    assert passes(trained_head) < 0.7 * untrained_passes


def test_the_gate_promotes_only_a_clear_winner(tiny, replay, untrained_head, trained_head):
    recipe = eagle3_recipe(tiny)
    eval_set = list(replay.held_out_examples())[:12]

    def promotes(candidate, champion, **settings):
        evaluators = recipe.evaluator(candidate), recipe.evaluator(champion)
        contenders = (Contender(evaluator, FREE_ROWS) for evaluator in evaluators)
        return run_gate(*contenders, eval_set, GateConfig(**settings)).promotes

    not_finite = trained_head | {"fc.weight": trained_head["fc.weight"] * torch.nan}
    assert promotes(trained_head, None)
    assert promotes(trained_head, untrained_head)
    assert not promotes(trained_head, trained_head)
    assert not promotes(untrained_head, trained_head)
    assert not promotes(not_finite, trained_head)
    assert not promotes(trained_head, None, min_conversations=1000)


def test_training_unrolls_the_network_that_serves(tiny, monkeypatch):
    """Wherever a served draft lies on the final text, training computes the same logits."""
    served = {}
    llm = CheckedLLM(tiny, draft=HEAD_ONLY, backend="portable")  # float32 activations
    request = ask([9, 8, 7, 6] * 6, 20, learn=True)
    text = request.prompt + llm.plain(request).tokens

    def steer(self, node, logits, state, ids):
        if node.context == tuple(text[: node.next_position][-32:]):
            served[len(node.seq.tokens) - 2, node.depth] = torch.tensor(logits)
        next_token = text[node.next_position]
        return Proposal({next_token: 0.7, next_token ^ 1: 0.29})

    monkeypatch.setattr(eagle3_tree.TopTokens, "of", steer)
    weights = random_head(tiny)
    llm.swap(drafter_of(tiny, weights))
    monkeypatch.setattr(eagle3_tree, "WORTH_A_PASS", 0)
    llm.run(request)
    (example,) = replay_of(llm, 1)[0].held_out_examples()
    as_served = {name: round_trip(t) if t.ndim == 2 else t for name, t in weights.items()}
    unrolled = list(unroll(as_served, TargetHead(tiny), [example, example], 5))
    assert {depth for _, depth in served} >= {0, 1, 2}
    for (position, depth), logits in served.items():
        found = unrolled[depth][example.size + position - example.first]
        torch.testing.assert_close(found, logits, atol=2e-3, rtol=1e-3)


def test_labels_are_the_targets_next_tokens(replay):
    for example in replay.batch(100):
        agree = example.labels.tokens[:, 0] == example.next_tokens
        assert agree.float().mean() > 0.85  # features are rounded to bfloat16


def test_a_conversation_is_on_one_side_of_the_hold_out(tiny):
    llm = CheckedLLM(tiny, draft=NO_DRAFTS)
    llm.run(*(replace(r, conversation=i % 20) for i, r in enumerate(traffic(60, 0, learn=True))))
    replay, features = replay_of(llm, 0.3)
    held_out = {example.trace.conversation for example in replay.held_out_examples()}
    training = {example.trace.conversation for example in replay.batch(9000)}
    assert held_out
    assert training
    assert held_out.isdisjoint(training)
    features.clear()  # and nothing can compute them again
    assert replay.batch(10) == list(replay.held_out_examples()) == []
