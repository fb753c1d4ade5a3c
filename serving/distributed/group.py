"""Collectives between ranks, with no global process group.

They go through shared memory between the CPUs of one host, over gloo between hosts, and over NCCL
between GPUs. All add in rank order, and so give the same bits.
"""

import struct
import uuid
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

if TYPE_CHECKING:
    from serving.distributed.shared_memory import SharedMemory

NO_TIMEOUT = timedelta(days=3650)  # an idle rank waits for its next call; Ray detects dead ones
SHARED_FOLDER = Path("/dev/shm")
LENGTH = struct.Struct("<I")
FIRST_CHUNK = 2048  # bytes in a message's first broadcast; only a longer one needs a second
TWO_SHOT_BYTES = 1 << 18  # from here, a reduce-scatter and an all-gather beat one all-gather


class RankGroup:
    """One rank's end of a group. Every rank must make the same calls in the same order."""

    def __init__(
        self, store: Any, rank: int, size: int, device: torch.device, *, share_memory: bool = True
    ) -> None:
        self.rank = rank
        self.size = size
        self._shared: SharedMemory | None = None
        if size > 1:
            c10d: Any = distributed
            self._store = store  # torch keeps no reference to a store written in Python
            self._host = self._device = c10d.ProcessGroupGloo(store, rank, size, NO_TIMEOUT)
            if device.type == "cuda":
                self._device = c10d.ProcessGroupNCCL(c10d.PrefixStore("nccl", store), rank, size)
            elif share_memory:
                self._shared = self._open_shared_memory()

    @property
    def shares_memory(self) -> bool:
        return self._shared is not None

    def check(self) -> None:
        """Raise if a collective has failed inside a recorded pass, where it could not say so."""
        if self._shared:
            self._shared.check()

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
        if self._shared:
            return self._shared.all_gather_columns(own, widths)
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
        if self._shared:
            return self._shared.all_reduce(own)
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
        framed = (LENGTH.pack(len(message)) + message).ljust(FIRST_CHUNK)
        for part in (framed[:FIRST_CHUNK], framed[FIRST_CHUNK:]):
            if part:
                self._broadcast_bytes(len(part), part)

    def receive_message(self) -> bytes:
        """Wait for the first rank's next message."""
        framed = self._broadcast_bytes(FIRST_CHUNK)
        end = LENGTH.size + LENGTH.unpack_from(framed)[0]
        if end > FIRST_CHUNK:
            framed += self._broadcast_bytes(end - FIRST_CHUNK)
        return framed[LENGTH.size : end]

    def _broadcast_bytes(self, size: int, content: bytes = b"") -> bytes:
        """Return the first rank's `content`, which has this size."""
        buffer = bytearray(content.ljust(size + -size % 4))
        floats = torch.frombuffer(buffer, dtype=torch.float32)[None]  # which are only ever copied
        if self._shared:
            widths = [floats.shape[1], *[0] * (self.size - 1)]
            floats = self._shared.all_gather_columns(floats[:, : widths[self.rank]], widths)
        else:
            self._host.broadcast(floats, 0).wait()
        return floats.numpy().tobytes()[:size]

    def _open_shared_memory(self) -> "SharedMemory | None":
        """Map a file that the first rank makes, if every rank finds it from the same network."""
        own_name = f"draftloop-{uuid.uuid4().hex}".encode()
        path = SHARED_FOLDER / self._broadcast_bytes(len(own_name), own_name).decode()
        shared = _map(path, self.rank, self.size) if self.rank == 0 else None
        try:
            self.all_gather(torch.zeros(1))  # the others wait until it is made
            if self.rank > 0:
                shared = _map(path, self.rank, self.size)
            network = Path("/proc/self/ns/net").stat().st_ino if shared else 0
            networks = set(self.all_gather(torch.tensor([network])).flatten().tolist())
        finally:
            if self.rank == 0:
                path.unlink(missing_ok=True)
        return shared if networks == {network} else None


def _map(path: Path, rank: int, size: int) -> "SharedMemory | None":
    """Open the ranks' file, which the first one makes. Return None if this rank cannot."""
    try:
        from serving.distributed.shared_memory import SharedMemory, create_file

        if rank == 0:
            create_file(path, size)
        return SharedMemory(path, rank, size)
    except (ImportError, OSError, ValueError):
        return None


def _sum_in_order(parts: Tensor) -> Tensor:
    total = parts[0] + parts[1]
    for part in parts[2:]:
        total += part
    return total
