"""Reading GGUF files, and rounding to 4 bits. The `gguf` package is the oracle."""

import pickle
import random
import shutil
import struct
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoConfig

from conf.errors import UserError
from serving.models.hf_config import read_rotary
from serving.models.loader.gguf.blocks import FLOAT_TYPES, QUANTISED_TYPES
from serving.models.loader.gguf.header import read_header
from serving.models.loader.loading import open_checkpoint
from serving.models.loader.sharded_weights import ShardedWeights
from serving.ops.quant.matrix import Encoding, QuantisedMatrix
from serving.ops.quant.rounding import round_to_int4, round_to_int8
from tests.support.gguf_files import encode, write_gguf
from tests.support.models import save_tiny

TYPES = [*FLOAT_TYPES, *QUANTISED_TYPES]
YARN = {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4.0}
DOWN = "model.layers.0.mlp.down_proj.weight"


def bits(weights):
    return np.asarray(weights, np.float32).view(np.int32)


def converted(source, folder, **options):
    return open_checkpoint(str(write_gguf(folder / "model.gguf", source, ["F32"], **options)))


def test_every_type_equals_the_librarys_dequantisation(tiny, tmp_path):
    rng = np.random.default_rng(0)
    matrices = {name: rng.standard_normal((5, 768), np.float32) for name in TYPES}
    path = write_gguf(tmp_path / "all.gguf", replace(tiny, files={}), TYPES, tensors=matrices)
    ours = read_header(path).tensors
    tensors = gguf.GGUFReader(path).tensors
    assert [tensor.tensor_type.name for tensor in tensors] == TYPES
    for tensor in tensors:
        expected = gguf.dequantize(tensor.data, tensor.tensor_type)
        for rows in ([0, 1, 2, 3, 4], [4, 2], [3]):
            matrix = ours[tensor.name].read(torch.tensor(rows))
            assert isinstance(matrix, QuantisedMatrix) == (tensor.name in QUANTISED_TYPES)
            assert np.array_equal(bits(matrix.float()), bits(expected[rows])), tensor.name


@pytest.mark.parametrize(
    "settings",
    [
        {"attention_bias": True, "mlp_bias": True},
        {"kind": "qwen2", "tie_word_embeddings": True},
        {"kind": "qwen3", "head_dim": 48},
    ],
)
def test_a_lossless_file_is_the_model_that_it_was_converted_from(tmp_path, settings):
    source = open_checkpoint(str(save_tiny(tmp_path, **settings)))
    checkpoint = converted(source, tmp_path)
    assert checkpoint.spec == replace(source.spec, eps=float(np.float32(source.spec.eps)))
    assert checkpoint.fingerprint == source.fingerprint
    assert checkpoint.files.keys() == source.files.keys()
    for name in source.files:
        assert checkpoint.tensor(name).equal(source.tensor(name).float()), name


def test_rope_scaling_is_transformers(tiny, tmp_path):
    def frequencies(**rope):
        config = AutoConfig.for_model(**tiny.config() | {"rope_parameters": rope})
        return read_rotary(config, tiny.spec.head_dim)

    for kind in ("linear", "yarn"):
        keys = {"type": kind, "factor": 4.0, "original_context_length": 64}
        metadata = {f"llama.rope.scaling.{key}": value for key, value in keys.items()}
        original = {"original_max_position_embeddings": 64} if kind == "yarn" else {}
        expected = frequencies(rope_type=kind, factor=4.0, rope_theta=1e4, **original)
        assert converted(tiny, tmp_path, metadata=metadata).spec.rotary == expected
        assert expected != tiny.spec.rotary

    llama3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0}
    llama3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    expected = frequencies(**llama3).frequencies
    factors = np.divide(tiny.spec.rotary.frequencies, expected, dtype=np.float32)
    checkpoint = converted(tiny, tmp_path, tensors={"rope_freqs.weight": factors})
    assert checkpoint.spec.rotary.frequencies == pytest.approx(expected)
    assert checkpoint.config()["rope_parameters"] == llama3
    checkpoint = converted(tiny, tmp_path, tensors={"rope_freqs.weight": factors[::-1].copy()})
    with pytest.raises(UserError, match="rope factors"):
        checkpoint.config()


@pytest.mark.parametrize("model", ["tiny_gguf", "tiny_int4"])
def test_the_ranks_parts_make_up_each_matrix(request, model):
    whole = request.getfixturevalue(model)
    shards = [ShardedWeights(whole, rank, 2) for rank in range(2)]
    for name, tensor in whole.spec.tensors().items():
        if tensor.sharded_by:
            parts = [shard.matrix(name) for shard in shards]
            assert all(isinstance(part, QuantisedMatrix) for part in parts)
            joined = torch.cat([part.float() for part in parts], tensor.axis)
            assert joined.equal(whole.matrix(name).float()), name


def test_a_node_without_the_file_reads_it_remotely(tiny_gguf, tmp_path):
    path = shutil.copy(tiny_gguf.path, tmp_path)
    remote = replace(
        open_checkpoint(path), remote_reader=lambda _, name, part: tiny_gguf.read(name, part)
    )
    (tmp_path / tiny_gguf.path.name).unlink()
    assert remote.matrix(DOWN).codes.equal(tiny_gguf.matrix(DOWN).codes)
    assert pickle.loads(pickle.dumps(tiny_gguf)) == tiny_gguf


def test_split_files_are_one_model_and_a_missing_one_is_named(tiny, tmp_path):
    write_gguf(tmp_path / "m-F32.gguf", tiny, ["F32"], split_max_tensors=12)
    write_gguf(tmp_path / "m-BF16.gguf", tiny, ["BF16"], tensors={"output.weight": None})
    first, second, third = sorted(tmp_path.glob("m-F32*"))
    for model in (first, third, f"{tmp_path}:f32"):
        assert open_checkpoint(str(model)).fingerprint == tiny.fingerprint
    assert open_checkpoint(f"{tmp_path}:BF16").spec.tied
    for model, message in [
        (tmp_path, "several GGUF models.* m-BF16, m-F32"),
        (f"{tmp_path}:F16", "no GGUF file for F16"),
        (tmp_path / "other.gguf", "other.gguf: No such file"),
        (second.rename(tmp_path / "part.gguf"), "part.gguf is split 2 of 3"),
        (first, f"{second.name} is missing"),
    ]:
        with pytest.raises(UserError, match=message):
            open_checkpoint(str(model))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"metadata": {"general.architecture": "mamba"}}, "architecture 'mamba'"),
        ({"metadata": {"llama.expert_count": 8}}, "lacks the metadata llama.expert_used_count"),
        ({"metadata": {"llama.block_count": None}}, "lacks the metadata llama.block_count"),
        ({"metadata": {"llama.block_count": 2**30}}, "llama.block_count is 1073741824"),
        ({"metadata": {"llama.attention.head_count": [4, 4, 2]}}, "head_count is not of type int"),
        ({"metadata": {"llama.feed_forward_length": 96}}, "ffn_gate.weight has shape"),
        ({"metadata": {"llama.rope.dimension_count": 8}}, "only part of each head"),
        ({"metadata": {"llama.rope.scaling.type": "longrope"}}, "rope scaling 'longrope'"),
        ({"metadata": YARN | {"llama.rope.scaling.yarn_beta_fast": -1.0}}, "beta_fast is -1"),
        ({"tensors": {"blk.1.attn_v.weight": None}}, "lacks the tensor blk.1.attn_v.weight"),
        ({"tensors": {"output.bias": np.ones(101, np.float32)}}, "has the tensor 'output.bias'"),
        ({"endianess": gguf.GGUFEndian.BIG}, "big-endian"),
    ],
)
def test_what_would_run_wrongly_is_refused(tiny, tmp_path, change, message):
    with pytest.raises(UserError, match=f"model.gguf.*{message}"):
        converted(tiny, tmp_path, **change)


def test_damage_gets_one_line_that_names_the_file(tiny_gguf, tmp_path):
    data, path = tiny_gguf.path.read_bytes(), tmp_path / "damaged.gguf"

    def refusal(content):
        path.write_bytes(content)
        with pytest.raises(UserError, match=r"^[^\n]*damaged.gguf[^\n]*$") as error:
            open_checkpoint(str(path))
        return str(error.value)

    def patched(offset, patch):
        return data[:offset] + patch + data[offset + len(patch) :]

    header_size = min(tensor.offset for tensor in tiny_gguf.tensors.values())
    for content in (b"", b"<!doctype html>"):
        assert "not a GGUF file" in refusal(content)
    for size in (6, 30, header_size // 2, header_size, len(data) - 40):
        assert "cut short" in refusal(data[:size])
    type_offset = data.index(b"blk.1.ffn_up.weight") + len("blk.1.ffn_up.weight") + 20
    for number, name in [(10, "Q2_K"), (200, "200")]:
        message = refusal(patched(type_offset, struct.pack("<I", number)))
        assert f"'blk.1.ffn_up.weight' has the tensor type {name}," in message
    assert "does not follow" in refusal(patched(type_offset + 4, bytes(8)))
    count_offset = data.index(b"general.tags") + len("general.tags") + 8
    assert "cut short" in refusal(patched(count_offset, struct.pack("<Q", 2**60)))
    assert "not finite" in refusal(patched(tiny_gguf.tensors[DOWN].offset, b"\xff" * 256))

    rng = random.Random(0)
    for offset in rng.sample(range(header_size), 40):
        path.write_bytes(patched(offset, bytes([rng.choice([0, 1, 128, 255])])))
        try:
            open_checkpoint(str(path))  # a name, or padding, may change without harm
        except UserError as error:
            assert "damaged.gguf" in str(error) and "\n" not in str(error)


@pytest.mark.parametrize(("rounding", "kind"), [(round_to_int4, "Q4_0"), (round_to_int8, "Q8_0")])
def test_rounding_is_ggufs(rounding, kind):
    weights = torch.randn(1100, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
    weights[3, 32:] = 0
    weights[:, 104:] = 0
    data = encode(weights.float().numpy(), kind)
    expected = gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
    assert np.array_equal(rounding(weights[:, :104]).float(), expected[:, :104])


def test_int4_rounds_only_what_is_served_and_only_a_float_model(tiny, tiny_gguf):
    rounded = tiny.with_precision("int4")
    assert rounded.fingerprint == rounded.digest() == tiny.fingerprint
    assert rounded.tensor(DOWN).equal(tiny.tensor(DOWN))
    assert rounded.matrix(DOWN).encoding is Encoding.INT4
    assert rounded.matrix("lm_head.weight").encoding is Encoding.INT8
    assert tiny.with_precision("int8") is tiny
    for weights in ("int4", "int8"):
        with pytest.raises(UserError, match=f"weights={weights} is for a 16-bit model"):
            tiny_gguf.with_precision(weights)
