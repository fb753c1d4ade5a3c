import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from conf.errors import UserError
from conf.schema import EngineConfig
from serving.core.batch import ForwardBatch, Segment
from serving.models.causal_lm import CausalLM
from serving.models.loader.loading import open_checkpoint
from serving.ops.cpu.backend import instruction_sets
from serving.ops.select import select_backend, usable_cores
from tests.support.models import DEFAULT, save_tiny

FLOAT32 = next(name for name in instruction_sets() if name != "avx512bf16")


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **settings}}


SHORT = {"original_max_position_embeddings": 64}
VARIANTS = {
    "llama 2": {"dtype": torch.float16, "num_key_value_heads": 4},
    "llama 3": rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SHORT),
    "smollm2": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True, "dtype": torch.float32},
    "linear rope": rope("linear"),
    "dynamic rope": rope("dynamic"),
    "mistral": {"kind": "mistral", "sliding_window": 20, "head_dim": 32},
    "qwen2": {
        "kind": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 9,
        "max_window_layers": 1,
    },
    "qwen2 yarn": {"kind": "qwen2", **rope("yarn", **SHORT)},
    "qwen3": {"kind": "qwen3", "head_dim": 48, "tie_word_embeddings": True},
}


def forward(checkpoint, backend, tokens):
    config = EngineConfig(backend, threads=min(usable_cores(), 2))
    target = CausalLM(checkpoint, select_backend(config, checkpoint.spec.head_dim))
    count = len(tokens)
    segment = Segment(range(16), 0, count, count)
    return target.forward(ForwardBatch(tokens, [segment], range(count)), target.new_cache(16, 256))


@torch.no_grad()
def reference(checkpoint, tokens, dtype=torch.float32):
    model = AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=dtype)
    return model(torch.tensor([tokens]), output_hidden_states=True)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_architecture_agrees_with_transformers(tmp_path, variant):
    checkpoint = open_checkpoint(str(save_tiny(tmp_path, **VARIANTS[variant])))
    assert len({shard for shard, _ in checkpoint.files.values()}) > 1, (
        "the checkpoint should be sharded"
    )
    tokens = torch.randint(101, (90,)).tolist()
    expected = reference(checkpoint, tokens).logits[0]
    for backend in (FLOAT32, "torch"):
        assert (forward(checkpoint, backend, tokens)[0] - expected).abs().max() < 2e-3


@pytest.mark.long
def test_the_default_model_agrees_with_transformers():
    checkpoint = open_checkpoint(DEFAULT)
    text = "The tide came in over the flats, and the boats that had lain on their sides rose. " * 3
    tokens = AutoTokenizer.from_pretrained(checkpoint.folder).encode(text)
    expected = reference(checkpoint, tokens)
    logits, features = forward(checkpoint, FLOAT32, tokens)
    assert (logits - expected.logits[0]).abs().max() < 2e-3
    aux_states = torch.cat([expected.hidden_states[i][0] for i in (2, 16, 29)], 1)
    torch.testing.assert_close(features[:, : 3 * 960], aux_states, atol=2e-2, rtol=1e-3)
    fastest, _ = forward(checkpoint, "cpu", tokens)
    theirs = reference(checkpoint, tokens, torch.bfloat16).logits[0]
    errors = [(found - expected.logits[0]).abs().max() for found in (fastest, theirs)]
    assert errors[0] < min(errors[1], 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "architecture GPT2LMHeadModel is not supported"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised by hqq"),
        ({"hidden_act": "gelu"}, "silu"),
        (rope("proportional"), "rope scaling"),
        ({"intermediate_size": 99}, "config.json implies"),
        ({"num_hidden_layers": 4}, "lacks the tensor model.layers.3"),
    ],
)
def test_what_would_run_wrongly_is_refused(tiny, tmp_path, change, message):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | change), encoding="utf-8-sig")
    with pytest.raises(UserError, match=message):
        open_checkpoint(str(folder))


def test_a_truncated_shard_is_named(tiny, tmp_path):
    shard = shutil.copytree(tiny.folder, tmp_path / "model") / min(tiny.files.values())[0]
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(UserError, match=shard.name):
        open_checkpoint(str(shard.parent))


def test_the_fingerprint_follows_the_weights_and_not_their_files(tiny, tmp_path):
    shutil.copy(tiny.folder / "config.json", tmp_path)
    tensors = {
        k: v for name, _ in tiny.files.values() for k, v in load_file(tiny.folder / name).items()
    }
    save_file(tensors, tmp_path / "model.safetensors")
    assert open_checkpoint(str(tmp_path)).fingerprint == tiny.fingerprint
    name = "model.layers.1.self_attn.v_proj.weight"
    save_file(tensors | {name: tensors[name] * 1.05}, tmp_path / "model.safetensors")
    assert open_checkpoint(str(tmp_path)).fingerprint != tiny.fingerprint


def test_without_kernels_torch_serves_with_a_warning(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "serving.ops.cpu.backend", None)
    monkeypatch.delattr("serving.ops.cpu.backend", raising=False)
    assert select_backend(EngineConfig("cpu"), 64).name == "torch"
    assert "were not built" in caplog.text
    with pytest.raises(UserError, match="were not built"):
        select_backend(EngineConfig("avx2"), 64)
