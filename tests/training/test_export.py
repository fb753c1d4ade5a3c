import json

import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from serving.models.loading import open_checkpoint
from tests.engines import random_head
from tests.models import save_tiny
from training.export import export_head

ROPE = {"rope_type": "linear", "factor": 4.0}


def test_the_folder_has_the_names_and_shapes_that_other_servers_load(tmp_path):
    """Spelled out here, as SGLang skips a name that it does not know without a word."""
    rope = {"rope_parameters": {**ROPE, "rope_theta": 500.0}}
    target = open_checkpoint(str(save_tiny(tmp_path / "target", "qwen3", head_dim=48, **rope)))
    export_head(head := random_head(target), target, out := tmp_path / "head")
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
    assert sorted(path.name for path in tmp_path.iterdir()) == ["head", "target"]
