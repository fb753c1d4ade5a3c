"""One representation that holds any supported quantised format without loss.

Loaders convert a file's tensor to a `QuantisedMatrix`, and back ends pack that for their kernels.
So neither knows the other's layouts.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from math import gcd

import torch
from torch import Tensor

BLOCK = 32  # inputs that the kernels take at a time

# The levels of GGUF's IQ4_NL and IQ4_XS, which are part of those formats.
NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # twice E2M1's values


class Encoding(Enum):
    """What a weight's code stands for. The integer encodings are unsigned, less a zero point."""

    INT4 = 0
    INT5 = 1
    INT6 = 2
    INT8 = 3
    NONLINEAR4 = 4  # an index into NONLINEAR_LEVELS
    FP8 = 5  # the bits of a float8_e4m3fn
    FP4 = 6  # an index into FP4_LEVELS, as MXFP4 has

    @property
    def bits(self) -> int:
        return int(self.name[-1])


LEVEL_TABLES = {Encoding.NONLINEAR4: NONLINEAR_LEVELS, Encoding.FP4: FP4_LEVELS}


@dataclass(frozen=True)
class Scales:
    """A number for each group of an output's inputs: `coarse`, times `fine` if there is one.

    The two levels are how GGUF's K-quants keep their scales small. The last group may be short.
    """

    coarse: Tensor  # of any float type: [outputs, spans]
    span: int  # inputs that share a coarse scale: a multiple of BLOCK
    fine: Tensor | None = None  # int8: [outputs, groups]
    fine_group: int = BLOCK  # inputs that share a fine scale: BLOCK, or half of it

    @property
    def group(self) -> int:
        """The number of inputs that share a value."""
        return self.span if self.fine is None else self.fine_group

    def values(self, group: int, inputs: int) -> Tensor:
        """Return float32 [outputs, groups], for a group size that divides `self.group`."""
        groups = -(-inputs // group)
        values = self.coarse.float().repeat_interleave(self.span // group, 1)[:, :groups]
        if self.fine is None:
            return values
        return values * self.fine.repeat_interleave(self.fine_group // group, 1)[:, :groups]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Scales":
        fine = None if self.fine is None else change(self.fine)
        return replace(self, coarse=change(self.coarse), fine=fine)

    def columns(self, start: int, stop: int) -> "Scales":
        """Select the scales of inputs `start` to `stop`. `start` is a multiple of BLOCK."""
        span = gcd(self.span, start)
        coarse = self.coarse.repeat_interleave(self.span // span, 1)
        coarse = coarse[:, start // span : -(-stop // span)]
        if self.fine is None:
            return Scales(coarse, span)
        fine = self.fine[:, start // self.fine_group : -(-stop // self.fine_group)]
        return Scales(coarse, span, fine, self.fine_group)


@dataclass(frozen=True)
class QuantisedMatrix:
    """An [outputs, inputs] matrix whose weights are `scale * level(code) + offset`.

    Codes take a byte each here, so a loader should hold only one such matrix at a time.
    """

    codes: Tensor  # uint8: [outputs, columns]
    encoding: Encoding
    scale: Scales
    zero: int = 0  # an integer encoding's level is its code less this
    offset: Scales | None = None  # with the scale's span, and both levels if the scale has them
    # GPTQ's act-order: the input that each column multiplies, or -1 for a column of padding.
    order: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        outputs, columns = self.codes.shape
        return outputs, columns if self.order is None else int((self.order >= 0).sum())

    def __len__(self) -> int:
        return len(self.codes)

    def levels(self) -> Tensor:
        """Return what each code stands for, in float32."""
        if self.encoding is Encoding.FP8:
            return self.codes.view(torch.float8_e4m3fn).float()
        if table := LEVEL_TABLES.get(self.encoding):
            return torch.tensor(table, device=self.codes.device).float()[self.codes.int()]
        return self.codes.float() - self.zero

    def float(self) -> Tensor:
        """Dequantise to float32."""
        columns = self.codes.shape[1]
        weights = self.levels() * self.scale.values(1, columns)
        if self.offset:
            weights += self.offset.values(1, columns)
        if self.order is None:
            return weights
        padding = columns - self.shape[1]
        return weights[:, self.order.argsort()[padding:]]

    def rows(self, index: slice | Tensor) -> "QuantisedMatrix":
        """Select outputs, or reorder them."""
        return replace(
            self,
            codes=self.codes[index],
            scale=self.scale.map(lambda tensor: tensor[index]),
            offset=self.offset.map(lambda tensor: tensor[index]) if self.offset else None,
        )

    def columns(self, start: int, stop: int) -> "QuantisedMatrix":
        """Select inputs `start` to `stop`, as a row-parallel layer does."""
        if self.order is not None or start % BLOCK:
            return self._scattered_columns(start, stop)
        return replace(
            self,
            codes=self.codes[:, start:stop],
            scale=self.scale.columns(start, stop),
            offset=self.offset.columns(start, stop) if self.offset else None,
        )

    def _scattered_columns(self, start: int, stop: int) -> "QuantisedMatrix":
        """Select inputs that are not whole blocks, padding what is left of each group to blocks."""
        width, group = self.codes.shape[1], self.scale.group
        order = torch.arange(width) if self.order is None else self.order
        wanted = ((order >= start) & (order < stop)).nonzero()[:, 0]
        _, group_sizes = (wanted // group).unique_consecutive(return_counts=True)
        padded = [
            torch.nn.functional.pad(columns, (0, -len(columns) % BLOCK), value=-1)
            for columns in wanted.split(group_sizes.tolist())
        ]
        columns = torch.cat(padded)
        block_groups = columns[::BLOCK] // group

        def by_block(scales: Scales) -> Scales:
            return Scales(scales.values(group, width)[:, block_groups], BLOCK)

        return replace(
            self,
            codes=self.codes[:, columns],
            scale=by_block(self.scale),
            offset=by_block(self.offset) if self.offset else None,
            order=torch.where(columns < 0, -1, order[columns] - start),
        )


def mxfp4_matrix(codes: Tensor, exponents: Tensor) -> QuantisedMatrix:
    """Make a matrix from E2M1 codes, and a biased power of two for each block."""
    return QuantisedMatrix(codes, Encoding.FP4, Scales((exponents.float() - 128).exp2(), BLOCK))


Matrix = Tensor | QuantisedMatrix
