"""Random quantised matrices, in the shapes that real formats give them."""

from dataclasses import replace

import torch

from serving.ops.quant.matrix import Encoding, QuantisedMatrix, Scales

# name: encoding, zero point (None: an offset), span, fine group, the coarse scales' type
FORMATS = {
    "q4_0": (Encoding.INT4, 8, 32, None, torch.float16),
    "q4_1": (Encoding.INT4, None, 32, None, torch.float16),
    "q5_0": (Encoding.INT5, 16, 32, None, torch.float16),
    "q5_1": (Encoding.INT5, None, 32, None, torch.float16),
    "q8_0": (Encoding.INT8, 128, 32, None, torch.float16),
    "q4_k": (Encoding.INT4, None, 256, 32, torch.float16),
    "q5_k": (Encoding.INT5, None, 256, 32, torch.float16),
    "q6_k": (Encoding.INT6, 32, 256, 16, torch.float16),
    "iq4_nl": (Encoding.NONLINEAR4, 0, 32, None, torch.float16),
    "iq4_xs": (Encoding.NONLINEAR4, 0, 256, 32, torch.float16),
    "mxfp4": (Encoding.FP4, 0, 32, None, torch.float32),
    "awq": (Encoding.INT4, None, 128, None, torch.float32),
    "act_order": (Encoding.INT4, 8, 64, None, torch.bfloat16),
    "int8_by_channel": (Encoding.INT8, None, 4096, None, torch.float32),
    "odd_zero_point": (Encoding.INT6, 7, 64, None, torch.float16),
    "fp8": (Encoding.FP8, 0, 128, None, torch.float32),
}


def random_matrix(name, outputs, inputs):
    """Return a matrix that uses every code, with weights of about 1."""
    encoding, zero, span, fine_group, dtype = FORMATS[name]
    spread = 128 if encoding is Encoding.NONLINEAR4 else 2 ** (encoding.bits - 1)

    def scales(size):
        coarse = torch.randn(outputs, -(-inputs // span)) * size
        if fine_group is None:
            return Scales(coarse.to(dtype), span)
        fine = torch.randint(-64, 64, (outputs, -(-inputs // fine_group)), dtype=torch.int8)
        return Scales((coarse / 32).to(dtype), span, fine, fine_group)

    codes = torch.randint(2**encoding.bits, (outputs, inputs), dtype=torch.uint8)
    if encoding is Encoding.FP8:
        codes[codes & 0x7F == 0x7F] = 0  # NaN
    offset = scales(1) if zero is None else None
    matrix = QuantisedMatrix(codes, encoding, scales(1 / spread), zero or 0, offset)
    if name == "act_order":
        order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0))
        return replace(matrix, order=order)
    return matrix


def rounded_inputs(x, order=None):
    """Round each block of a row to int8 and back, as the integer kernels do."""
    inputs = x.shape[1]
    order = torch.arange(inputs) if order is None else order
    order = torch.nn.functional.pad(order, (0, -len(order) % 32), value=-1)
    blocks = torch.nn.functional.pad(x, (0, 1))[:, order].unflatten(1, (-1, 32))
    largest = blocks.abs().amax(2, keepdim=True).clamp_min(1e-30)
    rounded = (blocks * (torch.tensor(127.0) / largest)).round() * (largest / 127)
    return rounded.flatten(1)[:, order.argsort()[-inputs:]]
