"""The exchanges between ranks: over gloo on CPUs, and NCCL on GPUs. Nothing here is global."""

import struct
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

FOR_EVER = timedelta(days=3650)  # an idle rank waits for its next message, and Ray sees to the dead
LENGTH = struct.Struct("<I")
ENVELOPE = 2048  # bytes that a message's first exchange carries
LARGE = 1 << 18  # bytes, from which a sum is worth two exchanges that each move less


class RankGroup:
    """One rank's end of a group. Every rank must make the same calls in the same order."""

    def __init__(self, store: Any, rank: int, size: int, device: torch.device) -> None:
        self.rank, self.size = rank, size
        if size > 1:
            c10d: Any = distributed
            self._store = store  # torch would let go of one that is written in Python
            self._host = self._device = c10d.ProcessGroupGloo(store, rank, size, FOR_EVER)
            if device.type == "cuda":
                self._device = c10d.ProcessGroupNCCL(c10d.PrefixStore("nccl", store), rank, size)

    def all_gather(self, own: Tensor) -> Tensor:
        """[rank, ...] on every rank."""
        if self.size == 1:
            return own[None]
        parts = own.new_empty((self.size, *own.shape))
        self._device.allgather([list(parts)], [own.contiguous()]).wait()
        return parts

    def all_gather_columns(self, own: Tensor, widths: list[int]) -> Tensor:
        """Each rank's columns, side by side."""
        if self.size == 1:
            return own
        if not len(own):
            return own.new_empty((0, sum(widths)))
        parts = self.all_gather(functional.pad(own, (0, max(widths) - own.shape[1])))
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

    def all_reduce(self, own: Tensor) -> Tensor:
        """In rank order. An all-reduce picks its order by the size, so a batch would change it."""
        if self.size == 1:
            return own
        if self.size == 2 or own.nbytes < LARGE:
            return _in_order(self.all_gather(own))
        shares = functional.pad(own.flatten(), (0, -own.numel() % self.size)).view(self.size, -1)
        mine = torch.empty_like(shares)
        self._device.alltoall_base(mine, shares, [], []).wait()
        return self.all_gather(_in_order(mine)).flatten()[: own.numel()].view_as(own)

    def broadcast(self, tensor: Tensor) -> Tensor:
        """The first rank's, written over the others'."""
        if self.size > 1:
            self._device.broadcast(tensor := tensor.contiguous(), 0).wait()
        return tensor

    def send_message(self, message: bytes) -> None:
        """For the first rank."""
        letter = bytearray((LENGTH.pack(len(message)) + message).ljust(ENVELOPE))
        for part in torch.frombuffer(letter, dtype=torch.uint8).tensor_split([ENVELOPE]):
            if len(part):
                self._host.broadcast(part, 0).wait()

    def receive_message(self) -> bytes:
        """For the others."""
        letter = self._receive(ENVELOPE)
        end = LENGTH.size + LENGTH.unpack_from(letter)[0]
        if end > ENVELOPE:
            letter += self._receive(end - ENVELOPE)
        return bytes(letter[LENGTH.size : end])

    def _receive(self, size: int) -> bytearray:
        room = bytearray(size)
        self._host.broadcast(torch.frombuffer(room, dtype=torch.uint8), 0).wait()
        return room


def _in_order(parts: Tensor) -> Tensor:
    total = parts[0] + parts[1]
    for part in parts[2:]:
        total += part
    return total
