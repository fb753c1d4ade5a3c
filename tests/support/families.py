"""The settings of a tiny model of each family for `save_tiny`, and ways to run one."""

import json
import random

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from conf.schema import EngineConfig
from serving.core.batch import ForwardBatch, Segment
from serving.models.causal_lm import CausalLM
from serving.ops.select import select_backend

TOKENS = random.Random(0).choices(range(101), k=45)

EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 64}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
NO_PADDING = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
GRANITE = {
    "embedding_multiplier": 3.0,
    "logits_scaling": 2.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.125,
}
LOCAL, GLOBAL = "sliding_attention", "full_attention"
GEMMA = {"head_dim": 32, "sliding_window": 20, "intermediate_size": 96, "tie_word_embeddings": True}
GEMMA_4 = GEMMA | {
    "kind": "gemma4_text",
    "num_hidden_layers": 4,
    "layer_types": [LOCAL, GLOBAL, LOCAL, GLOBAL],
    "global_head_dim": 64,
    "final_logit_softcapping": 3.0,
    "vocab_size_per_layer_input": 101,
}
HYBRID = {
    "head_dim": 32,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + [GLOBAL],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "intermediate_size": 96,
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.5, 2.0, 2.5],
    "long_factor": [2.0, 3.0, 4.0, 5.0],
}

FAMILIES = {
    "mixtral": {"kind": "mixtral", **EXPERTS},
    "qwen3-moe": {"kind": "qwen3_moe", "norm_topk_prob": True, **QWEN_EXPERTS},
    "granite": {"kind": "granite", "intermediate_size": 96, **GRANITE},
    "granite-moe": {"kind": "granitemoe", "tie_word_embeddings": True, **GRANITE, **EXPERTS},
    "gpt-oss": {
        "kind": "gpt_oss",
        "head_dim": 32,
        "sliding_window": 20,
        "initializer_range": 0.3,  # so that the activation clamps
        **EXPERTS,
    },
    "smollm3": {"kind": "smollm3", "num_hidden_layers": 4, "intermediate_size": 96, **NO_PADDING},
    "phi": {
        "kind": "phi3",
        "intermediate_size": 96,
        "rope_parameters": LONG_ROPE,
        "original_max_position_embeddings": 192,
        **NO_PADDING,
    },
    "gemma3": GEMMA
    | {
        "kind": "gemma3_text",
        "num_hidden_layers": 6,
        "query_pre_attn_scalar": 32,
        "rope_parameters": {
            GLOBAL: {"rope_type": "linear", "factor": 4.0, "rope_theta": 900.0},
            LOCAL: {"rope_type": "default", "rope_theta": 10000.0},
        },
    },
    "gemma4-small": GEMMA_4
    | {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma4-moe": GEMMA_4
    | {
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 3,
        "moe_intermediate_size": 64,
    },
    "qwen3.5": {"kind": "qwen3_5_text", "tie_word_embeddings": True, **HYBRID},
    "qwen3.5-moe": {
        "kind": "qwen3_5_moe_text",
        "shared_expert_intermediate_size": 96,
        **HYBRID,
        **QWEN_EXPERTS,
        "linear_value_head_dim": 16,
    },
}


def forward(target):
    segment = Segment(range(4), 0, len(TOKENS), len(TOKENS))
    batch = ForwardBatch(TOKENS, [segment], range(len(TOKENS)))
    return target.forward(batch, target.new_cache(4, 64))


def on(backend, checkpoint):
    threads = 1 if backend == "torch" else 2  # torch's would spin on a worker's one core
    return CausalLM(checkpoint, select_backend(EngineConfig(backend, threads=threads), 16))


@torch.no_grad()
def expected_logits(folder, loader=AutoModelForCausalLM):
    model = loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return model(torch.tensor([TOKENS])).logits[0]


def assert_close(found, expected):
    assert (found - expected).abs().max() < 1e-3 * expected.abs().max()


def stored_tensors(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def resaved(source, folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = json.loads((source / "config.json").read_text()) | config
    (folder / "config.json").write_text(json.dumps(settings))
    return folder
