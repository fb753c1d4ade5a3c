"""GGUF files of the families whose tensors llama.cpp's converter stacks, splits or reorders."""

import re

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from serving.models.loader.loading import open_checkpoint
from tests.support.families import FAMILIES, assert_close, forward, on
from tests.support.gguf_files import write_tensors
from tests.support.models import save_tiny

ARCHITECTURES = {
    "granite-moe": "GRANITE_MOE",
    "gemma3": "GEMMA3",
    "qwen3.5-moe": "QWEN35MOE",
}


def metadata_of(name, config):
    own = {
        "granite-moe": lambda: {
            "attention.scale": config.attention_multiplier,
            "embedding_scale": config.embedding_multiplier,
            "residual_scale": config.residual_multiplier,
            "logit_scale": config.logits_scaling,
            "rope.freq_base": 10000.0,
        },
        "gemma3": lambda: {
            "attention.key_length": 32,
            "attention.sliding_window": config.sliding_window,
            "rope.freq_base": 900.0,
            "rope.scaling.factor": 4.0,
        },
        "qwen3.5-moe": lambda: {
            "attention.key_length": 32,
            "rope.dimension_count": 8,
            "expert_feed_forward_length": 64,
            "expert_shared_feed_forward_length": 96,
            "ssm.conv_kernel": 4,
            "ssm.state_size": 16,
            "ssm.group_count": 2,
            "ssm.time_step_rank": 4,
            "ssm.inner_size": 64,
        },
    }
    experts = {"expert_count": 6, "expert_used_count": 3} if "moe" in name else {}
    return own[name]() | experts | {
        "embedding_length": 64,
        "feed_forward_length": getattr(config, "intermediate_size", 64),
        "block_count": config.num_hidden_layers,
        "context_length": 256,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
    }  # fmt: skip


def in_turn(weights, axis=0):
    """Reorder two key heads' two value heads each, so that the key heads take turns."""
    return weights.unflatten(axis, (2, 2, -1)).transpose(axis, axis + 1).flatten(axis, axis + 2)


def converted(name, key, weights):
    """Yield what the converter makes of one tensor, under names that the `gguf` package maps."""
    key = key.replace("block_sparse_moe.experts", "mlp.experts")
    if name == "granite-moe" and re.search("[qk]_proj", key):
        weights = weights.unflatten(0, (-1, 2, 8)).transpose(1, 2).flatten(0, 2)
    if name != "granite-moe" and key.endswith("norm.weight") and "linear_attn" not in key:
        weights = weights + 1
    if re.search("in_proj_qkv|conv1d", key):
        weights = torch.cat([weights[:64], in_turn(weights[64:])])
    elif re.search("in_proj_[zab]|A_log|dt_bias", key):
        weights = in_turn(-weights.exp() if "A_log" in key else weights)
    elif "linear_attn.out_proj" in key:
        weights = in_turn(weights, 1)
    if key.endswith("gate_up_proj"):
        for part, half in zip(("gate", "up"), weights.chunk(2, 1), strict=True):
            yield key.replace("gate_up", part) + ".weight", half
    elif key.endswith("experts.down_proj"):
        yield f"{key}.weight", weights
    else:
        key = key.replace("dt_bias", "dt_proj.bias").replace("block_sparse_moe.router", "mlp.gate")
        yield key, weights.squeeze()


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_file_gives_the_logits_of_the_folder_that_it_was_converted_from(tmp_path, name):
    folder = save_tiny(tmp_path / "folder", dtype=torch.float32, **FAMILIES[name])
    model = AutoModelForCausalLM.from_pretrained(folder)
    architecture = gguf.MODEL_ARCH[ARCHITECTURES[name]]
    family, names = gguf.MODEL_ARCH_NAMES[architecture], gguf.get_tensor_name_map(architecture, 6)
    tensors = {
        names.get_name(new_key, (".weight", ".bias")): np.ascontiguousarray(new.detach())
        for key, weights in model.named_parameters()
        for new_key, new in converted(name, key, weights)
    }
    metadata = {f"{family}.{key}": value for key, value in metadata_of(name, model.config).items()}
    expected = forward(on("cpu", open_checkpoint(str(folder))))[0]
    floats = write_tensors(tmp_path / "f32.gguf", family, metadata, tensors, ["F32"])
    assert_close(forward(on("cpu", open_checkpoint(str(floats))))[0], expected)
    rounded = write_tensors(tmp_path / "q8.gguf", family, metadata, tensors, ["Q8_0"])
    found = forward(on("cpu", open_checkpoint(str(rounded))))[0]
    assert (found - expected).norm(dim=1).median() < 0.2 * expected.norm(dim=1).median()
