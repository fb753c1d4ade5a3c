"""The target's own MTP head drafts from the first request, and is tuned."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from conf.schema import Config, DraftConfig, TrainConfig
from pipeline.launch.model import drafter_spec_for
from serving.models.draft.drafter import DrafterWeights
from serving.models.draft.mtp import untrained_tensors
from serving.models.loader.loading import open_checkpoint
from tests.support.engines import CheckedLLM
from tests.support.families import FAMILIES, resaved, stored_tensors
from tests.support.models import save_tiny
from tests.support.training import HEAD_ONLY, distil, replay_of, traffic
from training.recipes.base import build_recipe

NORMS = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")


@pytest.fixture(params=["qwen3.5", "qwen3.5-moe"])
def target(request, tmp_path):
    """Its MTP head's layer is a copy of its last, which transformers can run."""
    source = save_tiny(tmp_path / "source", dtype=torch.float32, **FAMILIES[request.param])
    tensors = stored_tensors(source)
    for name in [name for name in tensors if ".layers.3." in name]:
        tensors[f"mtp.layers.0.{name.partition('.layers.3.')[2]}"] = tensors[name].clone()
    tensors |= {f"mtp.{name}.weight": torch.randn(64) * 0.2 for name in NORMS}
    tensors["mtp.fc.weight"] = torch.randn(64, 128) * 0.1
    return open_checkpoint(str(resaved(source, tmp_path / "target", tensors)))


@torch.no_grad()
def expected_logits(target, tokens):
    """Return the head's logits for two depths after all but the last two tokens."""
    model, stored = (
        AutoModelForCausalLM.from_pretrained(target.folder),
        stored_tensors(target.folder),
    )

    def norm(x, name):
        return torch.rms_norm(x, [64], 1 + stored[f"mtp.{name}.weight"], target.spec.eps)

    states = model.model(tokens[None, :-2]).last_hidden_state
    logits = []
    for _ in range(2):
        count = states.shape[1]
        embeddings = model.model.embed_tokens(tokens[None, 1 : count + 1])
        x = torch.cat([norm(embeddings, NORMS[0]), norm(states, NORMS[1])], 2)
        x = x @ stored["mtp.fc.weight"].T
        rotary = model.model.rotary_emb(x, torch.arange(count)[None])
        out = norm(model.model.layers[3](x, rotary)[:, -1:], "norm")
        logits.append(model.lm_head(out)[0, 0])
        states = torch.cat([states, out], 1)
    return logits


def test_it_is_served_tuned_and_exported(target, tmp_path):
    assert drafter_spec_for(Config(draft=DraftConfig(mtp=False)), target, None).head == "eagle3"
    drafter_spec = drafter_spec_for(Config(), target, None)
    llm = CheckedLLM(target, drafter_spec=drafter_spec, draft=HEAD_ONLY)
    make_proposal, served = llm.core.trained._top_tokens.of, {}

    def record(node, logits, *rest):
        served[tuple(node.text())] = torch.tensor(logits)
        return make_proposal(node, logits, *rest)

    llm.core.trained._top_tokens.of = record
    requests = traffic(16, 0, learn=True)
    expected = [llm.plain(request) for request in requests]
    replies, before = llm.counted(*requests)
    assert replies == expected

    replay, _ = replay_of(llm, hold_out=0.3)
    example = next(replay.held_out_examples())
    recipe = build_recipe(drafter_spec, TrainConfig(learning_rate=0.02), "cpu")
    tokens = example.tokens[: example.first + 3]
    logits = expected_logits(target, tokens)
    trained = [each[0] for each in recipe.unroll(untrained_tensors(target), [example], 2)]
    torch.testing.assert_close(trained, logits, atol=0.05, rtol=0)  # features are in bfloat16
    assert torch.cosine_similarity(served[tuple(tokens[:-1].tolist())], logits[0], 0) > 0.99

    tuned = distil(recipe, replay, 20)
    llm.swap(DrafterWeights.of(tuned, drafter_spec.fingerprint))
    replies, after = llm.counted(*requests)
    assert replies == expected
    assert after["accepted"] > before["accepted"] + 20

    recipe.export(tuned, tmp_path, None)
    merged = stored_tensors(target.folder) | load_file(tmp_path / "mtp.safetensors")
    again = untrained_tensors(
        open_checkpoint(str(resaved(target.folder, tmp_path / "again", merged)))
    )
    assert all(again[name].equal(tuned[name]) for name in tuned if name.startswith("model."))
