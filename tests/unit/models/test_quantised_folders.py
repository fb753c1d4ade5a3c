"""Quantised safetensors folders, against their libraries' dequantisation."""

import copy
import pickle

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from conf.errors import UserError
from serving.models.loader.quantised.folders import read_scheme
from tests.support.quantised_folders import awq, compressed, fp8, gptq, with_act_order

MODULE = "model.layers.0.mlp.up_proj"
PACKED, INT, FLOAT = "pack-quantized", "int-quantized", "float-quantized"
W4A16 = compressed(PACKED, num_bits=4, group_size=32)
FORMATS = {
    "w4a16": W4A16,
    "w4a16-asymmetric": compressed(PACKED, num_bits=4, group_size=64, symmetric=False),
    "w4a16-channel": compressed(PACKED, num_bits=4, strategy="channel", symmetric=False),
    "w4a16-tensor": compressed(PACKED, num_bits=4, strategy="tensor", symmetric=False),
    "w4a16-act-order": with_act_order(W4A16),
    "w4a8": compressed(INT, num_bits=4, group_size=32),
    "w8a16": compressed(PACKED, torch.float16, group_size=32, symmetric=False),
    "w8a8": compressed(INT, torch.float32, strategy="channel"),
    "w8a8-asymmetric": compressed(INT, strategy="channel", symmetric=False),
    "w8a8-tensor": compressed("naive-quantized", strategy="tensor"),
    "float-tensor": compressed(FLOAT, type="float", strategy="tensor"),
    "float-channel": compressed(FLOAT, torch.float32, type="float", strategy="channel"),
    "float-block": compressed(FLOAT, type="float", strategy="block", block_structure=[128, 128]),
    "awq": awq(64),
    "gptq": gptq(4, 32),
    "gptq-channel": gptq(4, -1, desc_act=True),
    "gptq-asymmetric": gptq(4, 128, sym=False, desc_act=True),
    "gptq-8": gptq(8, 32, sym=False),
    "gptq-v2": gptq(4, 64, sym=False, desc_act=True, version="gptq_v2"),
    "fp8-tensor": fp8(None, "weight_scale"),
    "fp8-tensor-inv": fp8(None),
    "fp8-block": fp8((32, 64)),
    "fp8-block-e8m0": fp8((32, 64), scale_fmt="ue8m0"),
}
SHAPE = 160, 192  # 128 divides neither


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def random_weight(shape=SHAPE):
    return torch.randn(shape) * torch.rand(shape[0], 1) + 0.2


@pytest.fixture
def read(tmp_path):
    """Save a module's tensors, check their headers, and read them."""

    def read(config, tensors, module=MODULE, shape=SHAPE):
        stored = {f"{module}.{name}": tensor.contiguous() for name, tensor in tensors.items()}
        save_file(stored, tmp_path / "weights")
        with safe_open(tmp_path / "weights", "pt") as file:
            slices = {name: file.get_slice(name) for name in stored}
            headers = {name: (part.get_dtype(), part.get_shape()) for name, part in slices.items()}
        scheme = pickle.loads(pickle.dumps(read_scheme(config)))
        assert scheme.is_quantised(module, headers)
        assert not scheme.is_quantised("ignored", {"ignored.weight", *headers})
        scheme.check(module, shape, headers)
        return scheme.read(module, shape, stored.__getitem__)

    return read


@pytest.mark.parametrize("name", FORMATS)
def test_the_weights_are_the_librarys(read, name):
    weight = random_weight()
    tensors, expected = FORMATS[name].write(weight)
    assert (expected - weight).norm() < 0.3 * weight.norm()
    assert torch.equal(read(FORMATS[name].config, tensors).float(), expected)


@pytest.mark.parametrize("name", ["w4a16-channel", "w8a8", "gptq-asymmetric", "float-block"])
def test_a_shape_need_not_fill_its_words_or_blocks(read, name):
    tensors, expected = FORMATS[name].write(random_weight((37, 139)))
    assert torch.equal(read(FORMATS[name].config, tensors, shape=(37, 139)).float(), expected)


def test_nothing_is_kept_wider_than_it_need_be(read):
    tensors, expected = FORMATS["gptq"].write(random_weight())
    matrix = read(FORMATS["gptq"].config, tensors | {"scales": tensors["scales"].float()})
    assert torch.equal(matrix.float(), expected)
    assert (matrix.scale.coarse.dtype, matrix.offset, matrix.order) == (torch.float16, None, None)


def test_an_early_gptq_folder_has_no_g_idx_or_format(read):
    tensors, expected = FORMATS["gptq"].write(random_weight())
    del tensors["g_idx"]
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "dynamic": None}
    assert torch.equal(read(config, tensors).float(), expected)


def test_each_module_takes_the_most_specific_config_group(read):
    targets = {"w4a16": "Linear", "w8a8": "re:.*mlp", "float-tensor": MODULE, "w4a8": "Embedding"}
    config = W4A16.config | {"format": "mixed-precision", "config_groups": {}}
    for name, target in targets.items():
        own = FORMATS[name].config
        changes = {"targets": [target], "format": own["format"]}
        config["config_groups"][name] = own["config_groups"]["group_0"] | changes
    modules = ["lm_head", "model.layers.0.mlp.down_proj", MODULE, "model.embed_tokens"]
    for name, module in zip(targets, modules, strict=True):
        tensors, expected = FORMATS[name].write(random_weight())
        assert torch.equal(read(config, tensors, module).float(), expected)


def test_gptq_overrides_apply_to_the_modules_that_they_match(read):
    rules = {"-:.*q_proj": {}, r"+:.*\.mlp\.": {"bits": 8}, ".*up_proj": {"group_size": 64}}
    config = FORMATS["gptq"].config | {"dynamic": rules}
    for name, module in ("gptq-8", MODULE), ("gptq", "lm_head"):
        tensors, expected = FORMATS[name].write(random_weight())
        assert torch.equal(read(config, tensors, module).float(), expected)


def with_weights(**changes):
    config = copy.deepcopy(W4A16.config)
    config["config_groups"]["group_0"]["weights"] |= changes
    return config


def with_transform(location):
    transform = {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": location}]}
    return W4A16.config | {"transform_config": {"config_groups": {"R": transform}}}


GPTQ, AWQ, FP8 = (FORMATS[name].config for name in ("gptq", "awq", "fp8-block"))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("gptq", "must be an object"),
        ({"bits": 4}, "an unnamed method"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes are not supported"),
        (GPTQ | {"bits": 3}, "bits in config.json is 3, but only 4 or 8"),
        (GPTQ | {"bits": None}, "bits in config.json is missing"),
        (GPTQ | {"group_size": 16}, "multiple of 32"),
        (GPTQ | {"group_size": "128"}, "group_size .* type int"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"rotation": "hadamard"}, "rotated"),
        (GPTQ | {"dynamic": {"(": {}}}, "no regular expression"),
        (GPTQ | {"dynamic": {".*": {"bits": 2}}}, "dynamic.* is 2"),
        (AWQ | {"version": "gemv"}, "gemv"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (FP8 | {"fmt": "e5m2"}, "e5m2"),
        (FP8 | {"weight_block_size": [128]}, "weight_block_size"),
        (FP8 | {"weight_scale_semantics": "inverse"}, "GPTQModel's FP8"),
        (W4A16.config | {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        (W4A16.config | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (with_weights(num_bits=2), "group_0.weights.num_bits"),
        (with_weights(strategy="tensor_group"), "tensor_group"),
        (with_transform("input"), "transform_config.*location"),
    ],
)
def test_a_config_that_would_be_misread_is_refused(config, message):
    with pytest.raises(UserError, match=message) as caught:
        read_scheme(config)
    assert "\n" not in str(caught.value)


def test_a_rotation_that_is_folded_into_the_weights_is_accepted():
    assert read_scheme(with_transform("weight_input")) == read_scheme(W4A16.config)


@pytest.mark.parametrize(
    "name", ["w4a16-asymmetric", "w4a16-act-order", "w8a8", "awq", "gptq-v2", "fp8-block"]
)
def test_a_tensor_of_the_wrong_shape_or_type_is_named(read, name):
    tensors, _ = FORMATS[name].write(random_weight())
    for key in tensors.keys() - {"weight_shape"}:
        for wrong in tensors[key][1:], tensors[key].float().double():
            with pytest.raises(UserError, match=f"{MODULE}.{key} has"):
                read(FORMATS[name].config, tensors | {key: wrong})


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("w4a16", "weight_scale"),
        ("w4a16-asymmetric", "weight_zero_point"),
        ("w4a16-act-order", "weight_g_idx"),
        ("awq", "qzeros"),
        ("gptq-v2", "g_idx"),
        ("fp8-block", "weight"),
    ],
)
def test_a_missing_tensor_is_named(read, name, key):
    tensors, _ = FORMATS[name].write(random_weight())
    del tensors[key]
    with pytest.raises(UserError, match=f"lacks the tensor {MODULE}.{key}"):
        read(FORMATS[name].config, tensors)


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("gptq-v2", "g_idx", 99, "g_idx of"),
        ("awq", "scales", torch.nan, "not finite"),
        ("w4a8", "weight", -9, "4 bits"),
    ],
)
def test_an_impossible_value_is_refused(read, name, key, value, message):
    tensors, _ = FORMATS[name].write(random_weight())
    tensors[key][0] = value
    with pytest.raises(UserError, match=message):
        read(FORMATS[name].config, tensors)
