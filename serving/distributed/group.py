"""Collectives between ranks, over gloo on CPUs and NCCL on GPUs, with no global process group."""

import struct
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

NO_TIMEOUT = timedelta(days=3650)  # an idle rank waits for its next call; Ray detects dead ones
LENGTH = struct.Struct("<I")
FIRST_CHUNK = 2048  # bytes in a message's first broadcast; only a longer one needs a second
TWO_SHOT_BYTES = 1 << 18  # from here, a reduce-scatter and an all-gather beat one all-gather


class RankGroup:
    """One rank's end of a group. Every rank must make the same calls in the same order."""

    def __init__(self, store: Any, rank: int, size: int, device: torch.device) -> None:
        self.rank = rank
        self.size = size
        if size > 1:
            c10d: Any = distributed
            self._store = store  # torch keeps no reference to a store written in Python
            self._host = self._device = c10d.ProcessGroupGloo(store, rank, size, NO_TIMEOUT)
            if device.type == "cuda":
                self._device = c10d.ProcessGroupNCCL(c10d.PrefixStore("nccl", store), rank, size)

    def all_gather(self, own: Tensor) -> Tensor:
        """Stack every rank's tensor along a new first dimension."""
        if self.size == 1:
            return own[None]
        parts = own.new_empty((self.size, *own.shape))
        self._device.allgather([list(parts)], [own.contiguous()]).wait()
        return parts

    def all_gather_columns(self, own: Tensor, widths: list[int]) -> Tensor:
        """Join the ranks' matrices side by side. `widths` gives each one's number of columns."""
        if self.size == 1:
            return own
        if not len(own):
            return own.new_empty((0, sum(widths)))
        parts = self.all_gather(functional.pad(own, (0, max(widths) - own.shape[1])))
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

    def all_reduce(self, own: Tensor) -> Tensor:
        """Sum the ranks' tensors, in rank order.

        A library's all-reduce picks its order by the tensor's size, which is not batch-invariant.
        """
        if self.size == 1:
            return own
        if self.size == 2 or own.nbytes < TWO_SHOT_BYTES:
            return _sum_in_order(self.all_gather(own))
        chunks = functional.pad(own.flatten(), (0, -own.numel() % self.size)).view(self.size, -1)
        received = torch.empty_like(chunks)
        self._device.alltoall_base(received, chunks, [], []).wait()
        return self.all_gather(_sum_in_order(received)).flatten()[: own.numel()].view_as(own)

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Return the first rank's tensor on every rank. The others' may be overwritten."""
        if self.size > 1:
            tensor = tensor.contiguous()
            self._device.broadcast(tensor, 0).wait()
        return tensor

    def send_message(self, message: bytes) -> None:
        """Broadcast bytes from the first rank."""
        framed = bytearray((LENGTH.pack(len(message)) + message).ljust(FIRST_CHUNK))
        for part in torch.frombuffer(framed, dtype=torch.uint8).tensor_split([FIRST_CHUNK]):
            if len(part):
                self._host.broadcast(part, 0).wait()

    def receive_message(self) -> bytes:
        """Wait for the first rank's next message."""
        framed = self._receive(FIRST_CHUNK)
        end = LENGTH.size + LENGTH.unpack_from(framed)[0]
        if end > FIRST_CHUNK:
            framed += self._receive(end - FIRST_CHUNK)
        return bytes(framed[LENGTH.size : end])

    def _receive(self, size: int) -> bytearray:
        buffer = bytearray(size)
        self._host.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0).wait()
        return buffer


def _sum_in_order(parts: Tensor) -> Tensor:
    total = parts[0] + parts[1]
    for part in parts[2:]:
        total += part
    return total
