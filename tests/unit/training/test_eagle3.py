import threading
import time
from dataclasses import replace

import pytest
import torch

from conf.schema import GateConfig
from serving.models.target_head import TargetHead
from serving.ops.quant.int8 import round_trip
from serving.spec_decode.proposer import Proposal
from serving.spec_decode.proposers import eagle3_tree
from tests.support.engines import CheckedLLM, ask, drafter_of, random_head
from tests.support.training import HEAD_ONLY, eagle3_recipe, replay_of, traffic
from training.recipes.eagle3_unroll import unroll
from training.release.gate import judge
from training.throttle import StoppedError, Throttle


def test_a_distilled_head_saves_passes_and_changes_no_text(tiny, trained):
    llm, _, untrained, head = trained
    requests, passes = traffic(20, 1), []
    for weights in (untrained, head):
        llm.swap(drafter_of(tiny, weights))
        replies, counts = llm.counted(*requests)
        assert replies == [llm.plain(request) for request in requests]
        passes.append(counts["passes"])
    assert passes[1] < 0.7 * passes[0]


def test_the_gate_promotes_only_a_clear_winner(tiny, trained):
    _, replay, untrained, head = trained

    def promotes(candidate, champion, config=GateConfig()):  # noqa: B008
        rivals = map(eagle3_recipe(tiny).evaluator, (candidate, champion))
        return judge(*rivals, replay.held_out_examples(), config).promote

    assert promotes(head, None) and promotes(head, untrained)
    assert not promotes(head, head) and not promotes(untrained, head)
    assert not promotes(head | {"fc.weight": head["fc.weight"] * torch.nan}, head)
    assert not promotes(head, None, GateConfig(min_conversations=1000))


def test_training_unrolls_the_network_that_serves(tiny, monkeypatch):
    """Wherever a served draft lies on the final text, training computes the same logits."""
    served = {}
    llm = CheckedLLM(tiny, draft=HEAD_ONLY, backend="portable")  # float32 activations
    request = ask([9, 8, 7, 6] * 6, 20, learn=True)
    text = request.prompt + llm.plain(request).tokens

    def steer(self, node, logits, state, ids):
        if node.context == tuple(text[: node.next_position][-32:]):
            served[len(node.seq.tokens) - 2, node.depth] = torch.tensor(logits)
        right = text[node.next_position]
        return Proposal({right: 0.7, right ^ 1: 0.29})

    monkeypatch.setattr(eagle3_tree.TopTokens, "of", steer)
    weights = random_head(tiny)
    llm.swap(drafter_of(tiny, weights))
    monkeypatch.setattr(eagle3_tree, "WORTH_A_PASS", 0)
    llm.run(request)
    (example,) = replay_of(llm, 1)[0].held_out_examples()
    as_served = {name: round_trip(t) if t.ndim == 2 else t for name, t in weights.items()}
    unrolled = list(unroll(as_served, TargetHead(tiny), [example, example], 5))
    assert {depth for _, depth in served} >= {0, 1, 2}
    for (row, depth), logits in served.items():
        found = unrolled[depth][example.size + row - example.first]
        torch.testing.assert_close(found, logits, atol=2e-3, rtol=1e-3)


def test_labels_are_the_targets_next_tokens(trained):
    for example in trained[1].batch(100):
        agree = example.labels[0][:, 0] == example.tokens[example.first + 2 :]
        assert agree.float().mean() > 0.85  # features are rounded to bfloat16


def test_a_conversation_is_on_one_side_of_the_hold_out(tiny):
    llm = CheckedLLM(tiny)
    llm.run(*(replace(r, conversation=i % 20) for i, r in enumerate(traffic(60, 0, learn=True))))
    replay, features = replay_of(llm, 0.3)
    held_out = {example.trace.conversation for example in replay.held_out_examples()}
    taught = {example.trace.conversation for example in replay.batch(9000)}
    assert held_out and taught and not held_out & taught
    for evicted in list(features)[:50]:
        del features[evicted]
    replay.forget_evicted(features.__contains__)
    assert len(replay.training) + len(replay.held_out) == 10
    features.clear()  # before the buffer has noticed
    assert replay.batch(10) == list(replay.held_out_examples()) == []


def test_the_trainer_gives_way_but_keeps_its_share(monkeypatch):
    clock, idle, stop = [0.0], [0.0], threading.Event()
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(stop, "wait", lambda seconds: clock.__setitem__(0, clock[0] + seconds))
    throttle = Throttle(lambda: idle[0], 0.2, stop)
    for idle[0], expected in ((0.0, 5.0), (9.0, 1.0)):
        start = clock[0]
        clock[0] += 1  # a second of work
        throttle.wait()
        assert clock[0] - start == pytest.approx(expected)
    stop.set()
    with pytest.raises(StoppedError):
        throttle.wait()
