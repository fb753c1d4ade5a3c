"""Finds each of a family's tensors in a GGUF file, under the name that llama.cpp gives it."""

import re
from dataclasses import replace

from serving.models.loader.gguf.stored_tensor import StoredTensor

MODULES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
}
# Where there are two names, the family decides which is used.
LAYER_MODULES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm": "post_ffw_norm",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "qkv")},
    **{f"self_attn.{part}": f"attn_{part}" for part in ("q_norm", "k_norm", "sinks")},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    "mlp.gate_up_proj": "ffn_up",
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mtp_fc": "nextn.eh_proj",
    "mtp_embedding_norm": "nextn.enorm",
    "mtp_hidden_norm": "nextn.hnorm",
    "mtp_norm": "nextn.shared_head_norm",
    "layer_scalar": "layer_output_scale",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
}
LAYER_PARAMETERS = {  # these have no `.weight`
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}
LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)\.(weight|bias)")
EXPERT = re.compile(r"mlp\.experts\.(\d+)\.(\w+)_proj")


def stored_names(name: str) -> list[str]:
    """List the names that a tensor may have in a file. An expert's is that of all the experts'."""
    layer = LAYER.fullmatch(name)
    if layer is None:
        module = name.removesuffix(".weight")
        return [f"{MODULES.get(module, module)}.weight"]
    index, module, kind = layer.groups()
    if module in LAYER_PARAMETERS:
        return [f"blk.{index}.{LAYER_PARAMETERS[module]}"]
    modules = LAYER_MODULES.get(module, module).split()
    if expert := EXPERT.fullmatch(module):
        modules = [f"ffn_{expert[2]}_exps", *(["ffn_gate_up_exps"] if expert[2] != "down" else [])]
    return [f"blk.{index}.{each}.{kind}" for each in modules]


def split_merged(
    tensors: dict[str, StoredTensor], heads: int, value_dim: int
) -> dict[str, StoredTensor]:
    """Split the projections of a recurrent layer that some converters store one above the other."""
    merges = {"ssm_beta_alpha": ("ssm_beta", "ssm_alpha", heads)}
    merges["attn_qkv_gate"] = ("attn_qkv", "attn_gate", heads * value_dim)
    result = dict(tensors)
    for name, stored in tensors.items():
        module = name.removesuffix(".weight").rpartition(".")[2]
        if module in merges and stored.shape[0] > merges[module][2]:
            first, second, last_rows = merges[module]
            rows = stored.shape[0] - last_rows
            result[name.replace(module, first)] = stored.rows(0, rows)
            result[name.replace(module, second)] = stored.rows(rows, last_rows)
    return result


def find(name: str, tensors: dict[str, StoredTensor], experts: int) -> StoredTensor | None:
    """Find a tensor, which for an expert is a part of a stored one."""
    stored = next((tensors[each] for each in stored_names(name) if each in tensors), None)
    expert = EXPERT.search(name)
    if stored is None or expert is None or stored.shape[0] != experts or len(stored.shape) < 2:
        return stored
    own = stored.rows(int(expert[1]), 1)
    own = replace(own, shape=own.shape[1:])
    if "gate_up" not in stored.name:
        return own
    half = own.shape[0] // 2
    return own.rows(half if expert[2] == "up" else 0, half)
