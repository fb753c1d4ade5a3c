"""A head that was trained elsewhere runs as its own config says."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention, Qwen3RotaryEmbedding

from conf.errors import UserError
from conf.schema import Config, TrainConfig
from datastore.traces.features import FeatureStore
from pipeline.launch.model import drafter_spec_for
from serving.models.draft.drafter import BadDrafterError
from serving.models.draft.eagle3_config import HeadConfig
from serving.models.draft.eagle3_published import read_head
from serving.models.target_head import TargetHead
from tests.support.engines import CheckedLLM, random_head
from tests.support.training import HEAD_ONLY, distil, eagle3_recipe, replay_of, traffic
from training.recipes.eagle3_folder import write_head
from training.recipes.eagle3_unroll import unroll

EPS = 0.01
LAYER = {
    "model_type": "qwen3",
    "hidden_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "rms_norm_eps": EPS,
    "rope_theta": 30.0,
}
FLAGS = [
    {"norm_before_residual": True, "norm_before_fc": True},
    {"fc_norm": True, "norm_output": True},
]


def publish(target, folder, flags, **more):
    """Write a head in the layout of `speculators`, with all that can differ from the target."""
    size = target.spec.head_dim
    shapes = {
        "embed_tokens": (101, 64),
        "midlayer.self_attn.q_proj": (2 * size, 128),
        "midlayer.self_attn.k_proj": (size, 128),
        "midlayer.self_attn.v_proj": (size, 128),
        "midlayer.self_attn.o_proj": (64, 2 * size),
        "midlayer.self_attn.q_norm": (size,),
        "midlayer.self_attn.k_norm": (size,),
        "input_norm": (192,),
        **({f"fc_norm.{index}": (64,) for index in range(3)} if "fc_norm" in flags else {}),
    }
    torch.manual_seed(0)
    tensors = random_head(target) | {
        f"{name}.weight": torch.randn(shape) / 8 if len(shape) == 2 else torch.rand(shape) + 0.5
        for name, shape in shapes.items()
    }
    stored = {name.replace("midlayer", "layers.0"): each for name, each in tensors.items()}
    save_file(stored, folder / "model.safetensors")
    layer = LAYER | {"head_dim": size}
    config = {"transformer_layer_config": layer, **flags, **more}
    (folder / "config.json").write_text(json.dumps(config))
    return {name.removesuffix(".weight"): each.float() for name, each in tensors.items()}, layer


def spec_of(target, folder):
    return drafter_spec_for(Config(train=TrainConfig(start=str(folder))), target, None)


def chain_logits(weights, layer, flags, aux_states, tokens):
    """Draft two depths after the last state, with transformers' attention."""

    def norm(x, name):
        return torch.rms_norm(x, x.shape[-1:], weights[name], EPS)

    config = AutoConfig.for_model(**layer, attn_implementation="sdpa")
    attention = Qwen3Attention(config, 0)
    for name, module in attention.named_children():
        module.weight.data = weights[f"midlayer.self_attn.{name}"]
    if "fc_norm" in flags:
        parts = enumerate(aux_states.chunk(3, 1))
        aux_states = torch.cat([norm(part, f"fc_norm.{index}") for index, part in parts], 1)
    else:
        aux_states = norm(aux_states, "input_norm")
    states = aux_states @ weights["fc"].T
    for _ in range(2):
        embeddings = norm(
            weights["embed_tokens"][tokens[: len(states)]], "midlayer.input_layernorm"
        )
        normed = norm(states, "midlayer.hidden_norm")
        rotary = Qwen3RotaryEmbedding(config)(states, torch.arange(len(states))[None])
        attended, _ = attention(torch.cat([embeddings, normed], 1)[None], rotary, None)
        x = attended[0, -1] + (normed if "norm_before_residual" in flags else states)[-1]
        y = norm(x, "midlayer.post_attention_layernorm")
        gate, up = (weights[f"midlayer.mlp.{part}_proj"] @ y for part in ("gate", "up"))
        x = x + weights["midlayer.mlp.down_proj"] @ (gate * gate.sigmoid() * up)
        yield weights["lm_head"] @ norm(x, "norm")
        states = torch.cat([states, (norm(x, "norm") if "norm_output" in flags else x)[None]])


@pytest.mark.parametrize("flags", FLAGS)
def test_it_is_served_from_the_start_and_trained_by_its_own_equations(tiny, tmp_path, flags):
    weights, layer = publish(tiny, tmp_path, flags, eagle_aux_hidden_state_layer_ids=[1, 0, 1])
    drafter_spec = spec_of(tiny, tmp_path)
    target = drafter_spec.target
    llm = CheckedLLM(target, drafter_spec=drafter_spec, draft=HEAD_ONLY)
    proposer, served = llm.core.trained, {}
    make_proposal = proposer._top_tokens.of

    def record(node, logits, *rest):
        served[tuple(node.text())] = torch.tensor(logits)
        return make_proposal(node, logits, *rest)

    proposer._top_tokens.of = record
    requests = traffic(12, 0, learn=True)
    assert llm.run(*requests) == [llm.plain(request) for request in requests]

    replay, _ = replay_of(llm, hold_out=0.5)
    example = next(replay.held_out_examples())
    end = example.first + 1
    aux_states = target.spec.aux_hidden_states(example.features[:end]).float()
    expected = list(chain_logits(weights, layer, flags, aux_states, example.tokens[1:]))
    head = read_head(drafter_spec)
    trained = [each[0] for each in unroll(head, TargetHead(target), [example], 2)]
    torch.testing.assert_close(trained, expected, atol=1e-3, rtol=1e-3)
    first = served[tuple(example.tokens[: end + 1].tolist())]
    assert torch.cosine_similarity(first, expected[0], 0) > 0.995, "it is served in 8 bits"

    tuned = distil(eagle3_recipe(target), replay, 2, head)
    assert tuned.keys() == head.keys()
    (out := tmp_path / "export").mkdir()
    write_head(tuned, target, out)
    again = spec_of(tiny, out)
    assert again.target.spec.aux_layers == (1, 0, 1)
    assert HeadConfig.of(read_head(again), tiny.spec) == HeadConfig.of(head, tiny.spec)
    with pytest.raises(BadDrafterError, match="config is damaged"):
        drafter_spec.check(head | {"config": head["config"][:9]})


def test_features_and_versions_of_other_layers_are_kept_apart(tiny, tmp_path):
    publish(tiny, tmp_path, FLAGS[0], eagle_config={"eagle_aux_hidden_state_layer_ids": [0, -1, 0]})
    drafter_spec = spec_of(tiny, tmp_path)
    assert drafter_spec.fingerprint == f"{tiny.fingerprint}-aux-1-0-1"
    usual = FeatureStore(tmp_path / "features", 10**6)
    usual.put("a", torch.ones(1))
    chosen = FeatureStore(tmp_path / "features", 10**6, drafter_spec.target.spec.features_suffix)
    assert chosen.get("a") is None
    chosen.keep_only([])
    assert not usual.has("a"), "an erasure reaches every kind"

    publish(tiny, tmp_path, FLAGS[0], eagle_aux_hidden_state_layer_ids=[0, 1, 99])
    with pytest.raises(UserError, match=r"reads the layers \[0, 1, 99\]"):
        spec_of(tiny, tmp_path)
