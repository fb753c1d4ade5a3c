from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from conf.schema import DraftConfig, TrainConfig
from serving.models.draft.drafter import DrafterSpec, DrafterWeights
from serving.models.loader.loading import open_checkpoint
from tests.support.engines import CheckedLLM
from tests.support.models import ONE_VOCABULARY, TWO_VOCABULARIES, save_tiny
from tests.support.training import distil, replay_of, traffic
from training.recipes.draft_model import DraftModelRecipe, Spelled

MODEL_ONLY = DraftConfig(("model",), tune=False)


@pytest.fixture(scope="module")
def tiny_qwen(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("qwen"), "qwen2", torch.float32, seed=1)
    return open_checkpoint(str(folder))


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
    request, tiny, served, tmp_path, small, tokenizers, rank, loss
):
    drafter_spec = DrafterSpec(tiny, request.getfixturevalue(small), tokenizers)
    recipe = DraftModelRecipe(
        drafter_spec, TrainConfig(learning_rate=1e-2, lora_rank=rank, loss=loss)
    )
    weights, llm = (
        distil(recipe, served[1], 80),
        CheckedLLM(tiny, draft=MODEL_ONLY, drafter_spec=drafter_spec),
    )
    requests, passes = traffic(20, 1), []
    for drafter in (None, DrafterWeights.of(weights, drafter_spec.fingerprint)):
        llm.swap(drafter)
        llm.run(*traffic(16, 2, learn=True))  # for the calibration and the n-gram cache
        replies, counts = llm.counted(*requests)
        passes.append(counts["passes"])
    assert replies == [llm.plain(request) for request in requests]
    assert passes[1] < 0.9 * passes[0]
    exam = list(served[1].held_out_examples())
    before, after = (sum(recipe.evaluator(w)(e, 1) for e in exam) for w in (None, weights))
    assert after > before + 0.1 * sum(example.size for example in exam)

    recipe.export(weights, tmp_path, None)
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    pieces, exact = list(range(9)), {name: tensor.float() for name, tensor in weights.items()}
    with torch.no_grad():
        ours = recipe._forward(exact, [Spelled(pieces, pieces, [])])[0]
        torch.testing.assert_close(
            loaded(torch.tensor([pieces])).logits[0], ours, atol=2e-3, rtol=1e-3
        )


def test_the_gates_replay_counts_what_the_verifier_accepts(tiny):
    """With the target as its own drafter that is every token, if the noise is lined up."""
    llm = CheckedLLM(tiny)
    llm.run(*traffic(4, 0, learn=True, temperature=0.5))
    recipe = DraftModelRecipe(DrafterSpec(tiny, tiny, ONE_VOCABULARY), TrainConfig())
    examples = list(replay_of(llm, 1)[0].held_out_examples())
    replay, size = recipe.evaluator(None), sum(example.size for example in examples)
    assert sum(replay(example, 1) for example in examples) > 0.8 * size
    assert sum(replay(example, 4) for example in examples) > 2.1 * size
    others = [replace(e, trace=replace(e.trace, seed=99)) for e in examples]
    assert sum(replay(example, 1) for example in others) < 0.7 * size
