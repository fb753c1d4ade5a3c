"""Writes a head as the EAGLE-3 folder that vLLM and SGLang load."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig

from serving.models.checkpoint import Checkpoint
from serving.models.head import token_ids


def export_head(tensors: Mapping[str, Tensor], target: Checkpoint, out: Path) -> None:
    """`out` appears whole or not at all. Both servers borrow the target's embedding."""
    in_draft = torch.zeros(target.spec.vocabulary, dtype=torch.bool)
    in_draft[token_ids(tensors)] = True
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        (folder := Path(scratch, "head")).mkdir()
        save_file({**tensors, "t2d": in_draft}, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(_config(tensors, target), indent=2) + "\n")
        folder.rename(out)


def _config(tensors: Mapping[str, Tensor], target: Checkpoint) -> dict[str, Any]:
    """With no tap ids: the two servers number them differently, and both default to ours."""
    spec = target.spec
    theirs = AutoConfig.for_model(**json.loads((target.folder / "config.json").read_bytes()))
    rope = dict(theirs.rope_parameters)
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "tie_word_embeddings": False,
        "vocab_size": spec.vocabulary,
        "draft_vocab_size": len(tensors["d2t"]),
        "hidden_size": spec.width,
        "intermediate_size": len(tensors["midlayer.mlp.up_proj.weight"]),
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.kv_heads,
        "head_dim": spec.head_dim,
        "hidden_act": "silu",
        "attention_bias": False,
        "rms_norm_eps": spec.eps,
        "rope_theta": rope.pop("rope_theta"),
        "rope_scaling": None if rope["rope_type"] == "default" else rope,
        "max_position_embeddings": spec.context,
        "torch_dtype": str(tensors["fc.weight"].dtype).removeprefix("torch."),
        "bos_token_id": theirs.bos_token_id,
        "eos_token_id": theirs.eos_token_id,
    }
