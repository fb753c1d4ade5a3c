"""Helps each kind of drafter say which tensors a version must have."""

from collections.abc import Mapping

from torch import Tensor

Shapes = dict[str, tuple[int, ...]]


def count_rows(tensors: Mapping[str, Tensor], ending: str) -> int:
    """Return the first dimension of a tensor whose name has this ending, or 0 if there is none.

    This reads the sizes that are a version's own choice, such as its vocabulary or its LoRA rank.
    """
    for name, tensor in tensors.items():
        if name.endswith(ending) and tensor.ndim:
            return tensor.shape[0]
    return 0
