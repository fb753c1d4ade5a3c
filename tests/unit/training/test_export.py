import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from conf.errors import UserError
from serving.models.draft.drafter import DrafterSpec
from serving.models.draft.eagle3_published import read_head
from serving.models.loader.loading import open_checkpoint
from serving.models.target_head import TargetHead
from tests.support.engines import random_head
from tests.support.models import save_tiny
from tests.support.training import distil, eagle3_recipe
from training.recipes.eagle3_folder import write_head
from training.recipes.eagle3_unroll import unroll

ROPE = {"rope_type": "linear", "factor": 4.0}


def test_the_folder_has_the_names_and_shapes_that_other_servers_load(tmp_path):
    """Spelled out here, as SGLang skips a name that it does not know without a word."""
    rope = {"rope_parameters": {**ROPE, "rope_theta": 500.0}}
    target = open_checkpoint(str(save_tiny(tmp_path / "target", "qwen3", head_dim=48, **rope)))
    out = tmp_path / "head"
    out.mkdir()
    head = random_head(target)
    write_head(head, target, out)
    tensors = load_file(out / "model.safetensors")
    assert {name: list(tensor.shape) for name, tensor in tensors.items()} == {
        "fc.weight": [64, 192],
        "midlayer.self_attn.q_proj.weight": [192, 128],
        "midlayer.self_attn.k_proj.weight": [96, 128],
        "midlayer.self_attn.v_proj.weight": [96, 128],
        "midlayer.self_attn.o_proj.weight": [64, 192],
        "midlayer.mlp.gate_proj.weight": [96, 64],
        "midlayer.mlp.up_proj.weight": [96, 64],
        "midlayer.mlp.down_proj.weight": [64, 96],
        "midlayer.input_layernorm.weight": [64],
        "midlayer.hidden_norm.weight": [64],
        "midlayer.post_attention_layernorm.weight": [64],
        "norm.weight": [64],
        "lm_head.weight": [50, 64],
        "d2t": [50],
        "t2d": [101],
    }
    assert all(torch.equal(tensors[name], tensor) for name, tensor in head.items())
    assert tensors["t2d"].nonzero()[:, 0].tolist() == list(range(0, 100, 2))
    written = json.loads((out / "config.json").read_text())
    read = AutoConfig.from_pretrained(out)
    assert (written["rope_theta"], written["rope_scaling"]) == (500, ROPE)
    assert (read.model_type, read.architectures) == ("llama", ["LlamaForCausalLMEagle3"])
    assert (read.draft_vocab_size, read.intermediate_size, read.head_dim) == (50, 96, 48)


def test_a_published_head_is_a_starting_point_and_keeps_its_own_output_layer(
    tiny, replay, trained_head, tmp_path
):
    recipe = eagle3_recipe(tiny, vocabulary=20)
    drafter_spec = DrafterSpec(tiny, start=tmp_path)
    write_head(trained_head, tiny, tmp_path)
    ours = distil(recipe, replay, 0, read_head(drafter_spec))
    assert len(ours["d2t"]) == 20, "the target's own output layer can follow the traffic"
    torch.testing.assert_close(ours["fc.weight"], trained_head["fc.weight"])

    theirs = {name.replace("midlayer", "layers.0"): t for name, t in random_head(tiny).items()}
    save_file(theirs | {"embed_tokens.weight": torch.ones(101, 64)}, tmp_path / "model.safetensors")
    tuned = distil(recipe, replay, 3, read_head(drafter_spec))
    assert torch.equal(tuned["lm_head.weight"], theirs["lm_head.weight"].bfloat16())
    drafter_spec.check(tuned)

    save_file(theirs | {"fc.weight": torch.ones(64, 96)}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"fc.weight has shape \(64, 96\)"):
        read_head(drafter_spec)
    (tmp_path / "config.json").write_text('{"fc_norm": true}')
    with pytest.raises(UserError, match=r"sets fc_norm, and fc_norm\.0\.weight is missing"):
        read_head(drafter_spec)


def test_speculators_converts_the_folder_and_drafts_the_same(tiny, replay, tmp_path):
    """Runs only where that package is installed: it pins an older transformers than ours."""
    converter = pytest.importorskip("speculators.convert.eagle.eagle3_converter").Eagle3Converter()
    from speculators.models.eagle3.core import Eagle3DraftModel, create_float_mask

    head = random_head(tiny)
    example = next(replay.held_out_examples())
    write_head(head, tiny, tmp_path)
    converter.convert(tmp_path, tmp_path / "theirs", str(tiny.folder), validate=False)
    theirs = Eagle3DraftModel.from_pretrained(tmp_path / "theirs").float()
    logits = []
    theirs._load_verifier_weights(overwrite_embed_tokens=True)  # it would leave them unset
    theirs._create_mask_fn = create_float_mask
    theirs._attn_impl = theirs.layers[0].self_attn.config._attn_implementation = "eager"
    theirs.lm_head.register_forward_hook(lambda module, inputs, out: logits.append(out[0]))
    tokens = example.tokens[None, 1:-1]
    aux_states = tiny.spec.aux_hidden_states(example.features[:-1])
    with torch.no_grad():
        theirs(aux_states[None].float(), tokens, tokens * 0, ttt_steps=1)
    (ours,) = unroll(head, TargetHead(tiny), [example], 1)
    assert torch.equal(theirs.d2t, head["d2t"])
    torch.testing.assert_close(logits[0][example.first :], ours, atol=1e-3, rtol=1e-3)
