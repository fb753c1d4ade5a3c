"""A trained head, written for release 0.1. It imports none of that release's other modules."""

import torch
from torch.nn import functional

from serving.models.light_heads import DEPTH, LightHead


class Gated(LightHead):
    """Mixes the last two target states with each token, through a gate for each depth."""

    window = 2

    @staticmethod
    def layers(width):
        gates = {f"gate.{depth}": (width, width) for depth in range(DEPTH)}
        return gates | {"mix": (width, 3 * width)}

    @classmethod
    def shapes(cls, spec, vocabulary):
        return super().shapes(spec, vocabulary) | {"offset": (1, spec.width)}

    def _step(self, carry, token, depth):
        state = self._layer["mix"](torch.cat([carry, token], 1)) + self._tensors["offset"].float()
        state = state + functional.silu(self._layer[f"gate.{depth}"](state))
        return torch.cat([carry[:, self._spec.width :], state], 1), state
