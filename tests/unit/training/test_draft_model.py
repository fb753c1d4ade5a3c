from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from conf.schema import DraftConfig, TrainConfig
from serving.models.draft.drafter import DrafterSpec, DrafterWeights
from serving.models.loader.loading import open_checkpoint
from tests.support.engines import CheckedLLM
from tests.support.models import ONE_VOCABULARY, TWO_VOCABULARIES, save_tiny
from tests.support.training import distil, float32_logits, replay_of, traffic
from training.evaluation import count_accepted
from training.recipes.draft_model import DraftModelRecipe

MODEL_ONLY = DraftConfig(("model",), tune=False)


def accepted_per_position(evaluator, examples, depth):
    accepted = sum(count_accepted(evaluator(example, depth)) for example in examples)
    return accepted / sum(example.size for example in examples)


@pytest.fixture(scope="module")
def tiny_qwen(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("qwen"), "qwen2", torch.float32, seed=1)
    return open_checkpoint(str(folder))


@pytest.mark.long
@pytest.mark.parametrize(
    ("small", "tokenizers", "rank", "loss"),
    [
        ("tiny_qwen", ONE_VOCABULARY, 0, "forward_kl"),
        ("tiny_qwen", ONE_VOCABULARY, 16, "acceptance"),
        ("tiny_gpt2", TWO_VOCABULARIES, 0, "reverse_kl"),
        ("tiny_gpt2", TWO_VOCABULARIES, 16, "forward_kl"),
    ],
    ids=["osd in full", "osd by lora", "omnidraft in full", "omnidraft by lora"],
)
def test_a_distilled_model_saves_passes_and_exports(
    request, tiny, replay, tmp_path, small, tokenizers, rank, loss
):
    drafter_spec = DrafterSpec(tiny, request.getfixturevalue(small), tokenizers)
    config = TrainConfig(learning_rate=1e-2, lora_rank=rank, loss=loss)
    recipe = DraftModelRecipe(drafter_spec, config)
    weights = distil(recipe, replay, 50)
    llm = CheckedLLM(tiny, draft=MODEL_ONLY, drafter_spec=drafter_spec)
    requests = traffic(20, 1)
    passes = []
    for drafter in (None, DrafterWeights.of(weights, drafter_spec.fingerprint)):
        llm.swap(drafter)
        llm.run(*traffic(16, 2, learn=True))  # for the calibration and the n-gram cache
        replies, counts = llm.counted(*requests)
        passes.append(counts["passes"])
    assert replies == [llm.plain(each) for each in requests]
    assert passes[1] < 0.9 * passes[0]

    eval_set = list(replay.held_out_examples())[:20]
    before = accepted_per_position(recipe.evaluator(None), eval_set, depth=1)
    assert accepted_per_position(recipe.evaluator(weights), eval_set, depth=1) > before + 0.1

    recipe.export(weights, tmp_path, None)
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    pieces = list(range(9))
    with torch.no_grad():
        ours = float32_logits(recipe, weights, pieces)
        theirs = loaded(torch.tensor([pieces])).logits[0]
    torch.testing.assert_close(theirs, ours, atol=2e-3, rtol=1e-3)


def test_the_evaluator_counts_what_the_verifier_accepts(tiny):
    """With the target as its own drafter that is every token, if the noise is lined up."""
    llm = CheckedLLM(tiny)
    llm.run(*traffic(4, 0, learn=True, temperature=0.5))
    recipe = DraftModelRecipe(DrafterSpec(tiny, tiny, ONE_VOCABULARY), TrainConfig())
    evaluator = recipe.evaluator(None)
    examples = list(replay_of(llm, 1)[0].held_out_examples())
    assert accepted_per_position(evaluator, examples, depth=1) > 0.8
    assert accepted_per_position(evaluator, examples, depth=4) > 2.1
    other_noise = [replace(each, trace=replace(each.trace, seed=99)) for each in examples]
    assert accepted_per_position(evaluator, other_noise, depth=1) < 0.7
