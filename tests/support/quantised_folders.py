"""Writes matrices in the formats of quantised folders, with the weights that each should give.

compressed-tensors quantises and dequantises its own formats, and AWQ through its converter.
transformers does so for FP8. GPTQ's libraries do not install beside ours, so it is written here.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
from compressed_tensors import BaseCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.entrypoints.convert import AutoAWQConverter
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize


@dataclass(frozen=True)
class Format:
    config: dict
    write: Callable  # a weight -> its tensors, by the last part of their names, and its dequantised


def ranges(weight, height, width):
    """Return the least and the greatest weight of each tile."""
    pool = partial(torch.nn.functional.max_pool2d, kernel_size=(height, width), ceil_mode=True)
    return -pool(-weight[None])[0], pool(weight[None])[0]


def decompress(layout, tensors, scheme):
    """Dequantise in float32, which the library does if the scales have that type."""
    tensors = tensors | {"weight_scale": tensors["weight_scale"].float()}
    return BaseCompressor.get_value_from_registry(layout).decompress(tensors, scheme)["weight"]


def compressed(layout, scale_type=torch.bfloat16, **arguments):
    args = QuantizationArgs(**arguments)
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    config = QuantizationConfig(
        config_groups={"group_0": scheme},
        format=layout,
        ignore=["lm_head"],
        quantization_status="compressed",
    )

    def write(weight):
        tile = args.block_structure or (1, args.group_size or weight.shape[1])
        low, high = weight.aminmax() if args.strategy == "tensor" else ranges(weight, *tile)
        scale, zero = calculate_qparams(low, high, args)
        state = {"weight": weight, "weight_scale": scale.to(scale_type), "weight_zero_point": zero}
        tensors = BaseCompressor.get_value_from_registry(layout).compress(state, scheme)
        return tensors, decompress(layout, tensors, scheme)

    return Format(json.loads(config.model_dump_json()), write)


def with_act_order(plain):
    """Add the `weight_g_idx` that compressed-tensors wrote before it dropped act-order."""
    config = json.loads(json.dumps(plain.config))
    weights = config["config_groups"]["group_0"]["weights"]
    weights["actorder"] = "group"

    def write(weight):
        order = torch.randperm(weight.shape[1])
        tensors, expected = plain.write(weight[:, order])
        shifts, inverse = torch.arange(0, 32, 4), order.argsort()
        codes = (tensors["weight_packed"][..., None] >> shifts & 15).flatten(1)[:, inverse]
        tensors["weight_packed"] = pack_to_int32((codes - 8).to(torch.int8), 4)
        tensors["weight_g_idx"] = (inverse // weights["group_size"]).int()
        return tensors, expected[:, inverse]

    return Format(config, write)


def round_to_nearest(weight, bits, group_size, symmetric):
    """Return the codes, and each group's float16 scale and zero point."""
    low, high = ranges(weight, 1, group_size)
    args = QuantizationArgs(num_bits=bits, symmetric=symmetric, group_size=group_size)
    scales, zeros = calculate_qparams(low, high, args)
    scales, zeros = scales.half(), zeros.int() + 2 ** (bits - 1)
    if not symmetric:
        zeros[0, 0], zeros[-1, -1] = 0, 2**bits - 1
    groups = torch.arange(weight.shape[1]) // group_size
    codes = (weight / scales[:, groups]).round().int() + zeros[:, groups]
    return codes.clamp(0, 2**bits - 1), scales, zeros


def pack_rows(codes, bits):
    return pack_to_int32((codes - 2 ** (bits - 1)).to(torch.int8), bits)


def gptq(bits, group_size, sym=True, desc_act=False, version="gptq"):
    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym}

    def write(weight):
        inputs = weight.shape[1]
        size = inputs if group_size == -1 else group_size
        order = torch.randperm(inputs) if desc_act else torch.arange(inputs)
        codes, scales, zeros = round_to_nearest(weight[:, order], bits, size, sym)
        codes, groups = codes[:, order.argsort()], order.argsort() // size
        ones = pack_rows(torch.ones_like(zeros.T), bits)
        tensors = {
            "qweight": pack_rows(codes, bits).T,
            "qzeros": pack_rows(zeros.T, bits) - (ones if version == "gptq" else 0),
            "scales": scales.T,
            "g_idx": groups.int(),
        }
        return tensors, scales.float()[:, groups] * (codes - zeros[:, groups])

    return Format(config | {"desc_act": desc_act, "checkpoint_format": version}, write)


def awq(group_size):
    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "zero_point": True}

    def pack(codes):
        interleaved = codes.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]]
        return pack_rows(interleaved.flatten(1), 4)

    def write(weight):
        codes, scales, zeros = round_to_nearest(weight, 4, group_size, symmetric=False)
        tensors = {"qweight": pack(codes), "qzeros": pack(zeros), "scales": scales.T}
        converter = AutoAWQConverter.from_autoawq_config(config)
        converted = converter.process({f"m.{name}": tensor for name, tensor in tensors.items()})
        converted = {name.removeprefix("m."): tensor for name, tensor in converted.items()}
        (scheme,) = converter.update_config(None).config_groups.values()
        return tensors, decompress("pack-quantized", converted, scheme)

    return Format(config | {"version": "GEMM"}, write)


def fp8(block, scale_name="weight_scale_inv", scale_fmt="float"):
    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    quantiser = SimpleNamespace(quantization_config=config)

    def write(weight):
        codes, scales = Fp8Quantize(quantiser).convert({"m.weight": weight}).values()
        inputs = {"weight": codes, "weight_scale_inv": scales.float()}
        expected = Fp8Dequantize(quantiser).convert(inputs)["weight"]
        return {"weight": codes, scale_name: scales if block else scales[0, 0]}, expected

    return Format(json.loads(config.to_json_string(use_diff=False)), write)


def save_quantised(source, folder, dequantised, format):
    """Quantise the layers' matrices of the model in `source`, and save it twice.

    `folder` gets it as it is quantised, and `dequantised` the same weights in float32.
    """
    stored, floats = {}, {}
    for shard in sorted(source.glob("*.safetensors")):
        for name, weight in load_file(shard).items():
            if name.endswith("_proj.weight"):
                tensors, floats[name] = format.write(weight.float())
                stored |= {name.removesuffix("weight") + key: tensors[key] for key in tensors}
            else:
                stored[name] = floats[name] = weight
    config = json.loads((source / "config.json").read_text())
    quantised_config = config | {"quantization_config": format.config}
    for path, tensors, settings in (
        (folder, stored, quantised_config),
        (dequantised, floats, config),
    ):
        path.mkdir()
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_file(tensors, path / "model.safetensors")
        (path / "config.json").write_text(json.dumps(settings))
