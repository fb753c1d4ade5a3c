"""Whole models in quantised folders, against the same weights in floats."""

import json
import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file

from conf.errors import UserError
from serving.models.loader.loading import open_checkpoint
from serving.models.loader.sharded_weights import ShardedWeights
from serving.ops.quant.matrix import QuantisedMatrix
from tests.support.models import save_tiny
from tests.support.quantised_folders import awq, compressed, fp8, gptq, save_quantised

FORMATS = {
    "w4a16": compressed("pack-quantized", num_bits=4, group_size=32),
    "awq": awq(32),
    "gptq with act-order": gptq(4, 32, sym=False, desc_act=True),
    "fp8": fp8(None, "weight_scale"),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("source"), "qwen2", intermediate_size=96)


def opened(source, folder, format):
    save_quantised(source, folder / "quantised", folder / "floats", FORMATS[format])
    return open_checkpoint(str(folder / "quantised")), open_checkpoint(str(folder / "floats"))


@pytest.mark.parametrize("format", FORMATS)
def test_each_rank_reads_its_part_of_the_dequantised_model(source, tmp_path, format):
    quantised, floats = opened(source, tmp_path, format)
    quantised = pickle.loads(pickle.dumps(quantised))
    assert quantised.files.keys() == floats.files.keys()
    assert quantised.config() == floats.config()
    for rank in range(2):
        ours, theirs = (ShardedWeights(whole, rank, 2) for whole in (quantised, floats))
        for name in floats.files:
            matrix = ours.matrix(name)
            assert isinstance(matrix, QuantisedMatrix) == name.endswith("_proj.weight")
            torch.testing.assert_close(matrix.float(), theirs.tensor(name).float())


def test_the_fingerprint_follows_the_scales_and_a_wrong_folder_is_refused(source, tmp_path):
    quantised, _ = opened(source, tmp_path, "awq")
    folder, name = quantised.folder, "model.layers.1.mlp.up_proj.scales"
    with pytest.raises(UserError, match="weights=int8 is for a 16-bit model"):
        quantised.with_precision("int8")
    tensors = {key: t.clone() for key, t in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {name: tensors[name] * 2}, folder / "model.safetensors")
    assert open_checkpoint(str(folder)).fingerprint != quantised.fingerprint
    del tensors[name]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(UserError, match=f"lacks the tensor {name}"):
        open_checkpoint(str(folder))
    (folder / "config.json").write_text(json.dumps(quantised.config()))
    with pytest.raises(UserError, match=r"lacks the tensor .*_proj\.weight"):
        open_checkpoint(str(folder))
