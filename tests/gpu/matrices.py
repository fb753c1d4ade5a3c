"""Random quantised matrices, each laid out as a file format's is."""

from typing import NamedTuple

import torch

from serving.ops.quant.matrix import Encoding, QuantisedMatrix, Scales


class Format(NamedTuple):
    encoding: Encoding
    span: int
    zero: int = 0
    fine_group: int | None = None
    has_offset: bool = False
    has_order: bool = False
    dtype: torch.dtype = torch.float16


FORMATS = {
    "Q4_0": Format(Encoding.INT4, 32, zero=8),
    "Q5_1": Format(Encoding.INT5, 32, has_offset=True),
    "Q8_0": Format(Encoding.INT8, 32, zero=128),
    "Q4_K": Format(Encoding.INT4, 256, fine_group=32, has_offset=True),
    "Q5_K": Format(Encoding.INT5, 256, fine_group=32, has_offset=True),
    "Q6_K": Format(Encoding.INT6, 256, zero=32, fine_group=16),
    "IQ4_XS": Format(Encoding.NONLINEAR4, 256, fine_group=32),
    "MXFP4": Format(Encoding.FP4, 32, dtype=torch.float32),
    "FP8": Format(Encoding.FP8, 128, dtype=torch.float32),
    "act-order": Format(Encoding.INT4, 96, 8, None, True, has_order=True, dtype=torch.bfloat16),
}
LARGEST_LEVELS = {Encoding.FP8: 448, Encoding.NONLINEAR4: 127}


def random_matrix(name, outputs, inputs):
    format = FORMATS[name]
    largest = LARGEST_LEVELS.get(format.encoding, 2**format.encoding.bits)
    codes = torch.randint(2**format.encoding.bits, (outputs, inputs), dtype=torch.uint8)
    if format.encoding is Encoding.FP8:
        codes[codes & 0x7F == 0x7F] = 0  # NaN

    def scales():
        coarse = (torch.randn(outputs, -(-inputs // format.span)) * 0.3 / largest).to(format.dtype)
        if not format.fine_group:
            return Scales(coarse, format.span)
        fine = torch.randint(-32, 32, (outputs, -(-inputs // format.fine_group)), dtype=torch.int8)
        return Scales(coarse / 32, format.span, fine, format.fine_group)

    offset = scales() if format.has_offset else None
    order = torch.randperm(inputs) if format.has_order else None
    return QuantisedMatrix(codes, format.encoding, scales(), format.zero, offset, order)
