"""Taking in a reply that was written elsewhere, by prefill."""

from dataclasses import replace

import pytest
import torch

from serving.models.loader.loading import open_checkpoint
from tests.support.engines import CheckedLLM, ask
from tests.support.models import save_tiny

PROMPT = list(range(3, 43))


def logged(request, reply, **options):
    return replace(request, id=f"logged {request.id}", logged_reply=tuple(reply), **options)


@pytest.mark.parametrize("temperature", [0, 1])
def test_it_leaves_the_trace_features_and_indexes_of_the_request_itself(tiny, temperature):
    writer, learner = CheckedLLM(tiny), CheckedLLM(tiny, max_batch_tokens=7)
    for seed in (1, 2):  # the second finds the prompt in the prefix cache
        request = ask(PROMPT, max_tokens=60, learn=True, temperature=temperature, seed=seed)
        (reply,) = writer.run(request)
        (output,) = learner.run(logged(request, reply.tokens))
        assert output.finish == "stop"
        (written, _, features), (learned, _, own_features) = writer.traces[-1], learner.traces[-1]
        assert (learned.tokens, learned.prompt_length) == (written.tokens, written.prompt_length)
        assert learned.temperature == 0
        assert torch.equal(own_features, features)
    assert learner.engine.scheduler.reused_tokens == 32
    assert learner.engine.counts["passes"] == 0
    assert learner.core.history.tokens == writer.core.history.tokens
    assert learner.core.table.entries > 60


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_another_models_reply_is_not_learned_unless_it_is_trusted(tmp_path, temperature):
    own, other = (
        CheckedLLM(open_checkpoint(str(save_tiny(tmp_path / str(seed), seed=seed, gain=4))))
        for seed in (0, 1)
    )
    request = ask(PROMPT, max_tokens=60, learn=True, temperature=temperature, seed=1)
    (reply,) = other.run(request)
    assert own.run(logged(request, reply.tokens))[0].finish == "unlikely"
    assert (own.traces, own.core.history.tokens, own.core.table.entries) == ([], 0, 0)
    assert own.run(logged(request, reply.tokens, trusts_reply=True))[0].finish == "stop"
    assert own.traces[0][0].tokens == PROMPT + reply.tokens
