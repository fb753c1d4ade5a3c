"""Records the kernels that a stack of layers calls, and replays them in one native call.

This is the CPU's counterpart of a CUDA graph, except that one recording serves any number of rows.
The layers run once on a `Placeholder`, so a model family needs no code for it. Layers that use
anything but kernels, `torch.cat` and slices of columns, such as collectives, run from Python.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from ctypes import Structure, addressof
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, cast

import torch
from torch import Tensor

from serving.ops.cpu import _kernels, native
from serving.ops.cpu.native import NULL, address

NO_BUFFER, INPUT, OUTPUT, WORKSPACE = range(4)  # as `enum Buffer` in csrc/ops.h
CACHE_LINE_FLOATS = 16


class UnrecordableError(Exception):
    """A layer did something with a placeholder that has no kernel."""


@dataclass(frozen=True, slots=True)
class Op:
    """A kernel and its layer, which map [rows, inputs] to [rows, outputs]."""

    kernel: int
    layer: Structure
    inputs: int
    outputs: int  # 0: it has no output
    memory: object = None  # what the layer's addresses point into
    weights: tuple[int, int] = NULL, 0  # the address and size of those that it starts on

    def __call__(self, x: Tensor, residual: Tensor | None = None, batch: int = NULL) -> Tensor:
        """Run the kernel, or record it if `x` is a placeholder."""
        if isinstance(x, Placeholder):
            return x.record(self, residual)
        rows = x.shape[0]
        out = x.new_empty((rows, self.outputs))
        _kernels.run(
            self.kernel,
            addressof(self.layer),
            address(x, rows, self.inputs),
            address(residual, rows, self.outputs),
            out.data_ptr() if self.outputs else NULL,
            rows,
            batch,
        )
        return out


class Step(NamedTuple):
    op: Op
    x: "Placeholder"
    residual: "Placeholder | None"
    out: "Placeholder | None"


class Placeholder:
    """Stands for a float32 matrix of any number of rows, while a pass is recorded."""

    def __init__(self, steps: list[Step], width: int) -> None:
        self.steps = steps
        self.width = width

    def record(self, op: Op, residual: object) -> Any:
        """Record a call of `op` on this matrix, and return a placeholder for its result."""
        if not isinstance(residual, Placeholder | None):
            raise UnrecordableError
        if self.width != op.inputs or (residual and residual.width != op.outputs):
            raise ValueError(f"a layer of {op.inputs} by {op.outputs} was given other widths")
        out = Placeholder(self.steps, op.outputs) if op.outputs else None
        self.steps.append(Step(op, self, residual, out))
        return out

    @classmethod
    def __torch_function__(
        cls, function: object, types: object, args: Sequence[Any] = (), kwargs: object = None
    ) -> "Placeholder":
        if function is not torch.cat or tuple(args[1:]) != (1,):
            raise UnrecordableError
        parts = args[0]
        if not all(isinstance(part, Placeholder) for part in parts):
            raise UnrecordableError
        out = Placeholder(parts[0].steps, sum(part.width for part in parts))
        column = 0
        for part in parts:
            layer = native.CopyColumns(part.width, out.width, 0, column, part.width)
            op = Op(native.COPY_COLUMNS, layer, part.width, out.width)
            out.steps.append(Step(op, part, None, out))
            column += part.width
        return out

    def __getitem__(self, index: object) -> "Placeholder":
        match index:
            case slice() as rows, slice(step=None) as columns if rows == slice(None):
                start, stop, _ = columns.indices(self.width)
                layer = native.CopyColumns(self.width, stop - start, start, 0, stop - start)
                return self.record(Op(native.COPY_COLUMNS, layer, self.width, stop - start), None)
        raise UnrecordableError

    def contiguous(self) -> "Placeholder":
        return self

    def _refuse(self, *_: object) -> NoReturn:
        raise UnrecordableError

    __getattr__ = __add__ = __sub__ = __mul__ = __rmul__ = __truediv__ = _refuse


class Program:
    """A recorded pass. It has one workspace, so it runs on one thread at a time."""

    def __init__(self, layers: Callable[[Tensor], Tensor], inputs: int) -> None:
        """Record `layers` for an input of this width, or raise UnrecordableError."""
        steps: list[Step] = []
        x = Placeholder(steps, inputs)
        out: object = layers(cast(Tensor, x))
        if not isinstance(out, Placeholder) or out is x:
            raise UnrecordableError
        self._inputs, self._outputs = inputs, out.width
        operands, self._workspace_width = _plan_memory(steps, x, out)
        self._workspace = torch.empty(0)
        self._instructions = (native.Instruction * len(steps))()
        next_weights = NULL, 0
        for index, (op, *matrices) in reversed(list(enumerate(steps))):
            places = [operands[matrix] for matrix in matrices]
            self._instructions[index] = native.Instruction(
                op.kernel, addressof(op.layer), *places, *next_weights
            )
            if op.weights[1]:
                next_weights = op.weights
        self._ops = [step.op for step in steps]  # which keep their layers' memory alive
        steps.clear()  # its placeholders refer to it, and that cycle would outlive the model

    def __call__(self, x: Tensor, batch: int) -> Tensor:
        rows = x.shape[0]
        if self._workspace.numel() < rows * self._workspace_width:
            self._workspace = x.new_empty(rows * self._workspace_width)
        out = x.new_empty((rows, self._outputs))
        _kernels.replay(
            addressof(self._instructions),
            len(self._instructions),
            address(x, rows, self._inputs),
            out.data_ptr(),
            self._workspace.data_ptr(),
            rows,
            batch,
        )
        return out


def _plan_memory(
    steps: Sequence[Step], x: Placeholder, out: Placeholder
) -> tuple[dict[object, native.Operand], int]:
    """Place each matrix, and return the places and the floats that the workspace needs for a row.

    A matrix takes the place of a dead one of its width, which is likely to be in cache.
    """
    last_use = {matrix: index for index, (_, *used) in enumerate(steps) for matrix in used}
    operands: dict[object, native.Operand] = {
        None: native.Operand(NO_BUFFER),
        x: native.Operand(INPUT),
        out: native.Operand(OUTPUT),
    }
    free: dict[int, list[native.Operand]] = defaultdict(list)
    width = 0
    for index, step in enumerate(steps):
        if step.out and step.out not in operands:
            if not free[step.out.width]:
                free[step.out.width].append(native.Operand(WORKSPACE, width))
                width += -(-step.out.width // CACHE_LINE_FLOATS) * CACHE_LINE_FLOATS
            operands[step.out] = free[step.out.width].pop()
        for matrix in dict.fromkeys([step.x, step.residual, step.out]):
            if matrix and last_use[matrix] == index and operands[matrix].buffer == WORKSPACE:
                free[matrix.width].append(operands[matrix])
    return operands, width
