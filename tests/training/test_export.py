import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from conf.errors import UserError
from serving.models.drafter import Blueprint
from serving.models.loading import open_checkpoint
from tests.engines import random_head
from tests.models import save_tiny
from tests.training.lessons import distil, head_course
from training.head_folder import read_head, write_head

ROPE = {"rope_type": "linear", "factor": 4.0}


def test_the_folder_has_the_names_and_shapes_that_other_servers_load(tmp_path):
    """Spelled out here, as SGLang skips a name that it does not know without a word."""
    rope = {"rope_parameters": {**ROPE, "rope_theta": 500.0}}
    target = open_checkpoint(str(save_tiny(tmp_path / "target", "qwen3", head_dim=48, **rope)))
    (out := tmp_path / "head").mkdir()
    write_head(head := random_head(target), target, out)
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
    written, read = json.loads((out / "config.json").read_text()), AutoConfig.from_pretrained(out)
    assert (written["rope_theta"], written["rope_scaling"]) == (500, ROPE)
    assert (read.model_type, read.architectures) == ("llama", ["LlamaForCausalLMEagle3"])
    assert (read.draft_vocab_size, read.intermediate_size, read.head_dim) == (50, 96, 48)


def test_a_published_head_is_a_starting_point_and_keeps_its_own_output_layer(
    tiny, trained, tmp_path
):
    _, replay, _, head = trained
    course, blueprint = head_course(tiny, vocabulary=20), Blueprint(tiny, start=tmp_path)
    write_head(head, tiny, tmp_path)
    ours = distil(course, replay, 0, read_head(blueprint))
    assert len(ours["d2t"]) == 20, "the target's own rows can follow the traffic"
    torch.testing.assert_close(ours["fc.weight"], head["fc.weight"])

    theirs = {name.replace("midlayer", "layers.0"): t for name, t in random_head(tiny).items()}
    save_file(theirs | {"embed_tokens.weight": torch.ones(101, 64)}, tmp_path / "model.safetensors")
    tuned = distil(course, replay, 3, read_head(blueprint))
    assert torch.equal(tuned["lm_head.weight"], theirs["lm_head.weight"].bfloat16())
    blueprint.check(tuned)

    save_file(theirs | {"fc.weight": torch.ones(64, 96)}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"fc.weight has shape \(64, 96\)"):
        read_head(blueprint)
    (tmp_path / "config.json").write_text('{"norm_before_residual": true}')
    with pytest.raises(UserError, match="sets norm_before_residual"):
        read_head(blueprint)
