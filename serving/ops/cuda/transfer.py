"""Copies between the host and the device that never wait for the device."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to the device through pinned memory. From any other, a copy waits for queued work."""
    if device.type != "cuda":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)


class Download:
    """An asynchronous copy to the host, which can be read once the back end is synchronised."""

    def __init__(self, tensor: Tensor) -> None:
        self._host = tensor.to("cpu", non_blocking=True, copy=True)
        self.arrived = False

    @property
    def array(self) -> NDArray[Any]:
        assert self.arrived, "read before the back end was synchronised"
        return self._host.numpy()
