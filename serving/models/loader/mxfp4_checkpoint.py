"""Reads gpt-oss's folder, whose experts are in MXFP4 and whose other weights are floats."""

from dataclasses import dataclass

import torch

from conf.errors import UserError
from serving.models.loader.checkpoint import Checkpoint
from serving.models.loader.quantised.scheme import Headers
from serving.models.views import View
from serving.ops.quant.matrix import BLOCK, Matrix, mxfp4_matrix

PARTS = ("_blocks", "_scales")


@dataclass(frozen=True)
class Mxfp4Checkpoint(Checkpoint):
    @property
    def is_quantised(self) -> bool:
        return True

    def _read_source(self, view: View) -> Matrix:
        if view.name in self.files or view.index is None:
            return super()._read_source(view)
        expert = (slice(view.index, view.index + 1),)
        blocks, exponents = (self._stored(view.name + part, expert)[0] for part in PARTS)
        return mxfp4_matrix(torch.stack([blocks & 15, blocks >> 4], 3).flatten(1), exponents)


def check_mxfp4(view: View, headers: Headers) -> None:
    """Check the codes and the scales that stand for a stack of experts."""
    experts, inputs, outputs = view.shape
    scales = (experts, outputs, inputs // BLOCK)
    for part, shape in zip(PARTS, [(*scales, BLOCK // 2), scales], strict=True):
        if headers.get(view.name + part) != ("U8", shape):
            raise UserError(f"{view.name}{part} must be bytes of shape {list(shape)}")
