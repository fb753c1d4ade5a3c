"""A tiny network that learns one number as the engine runs."""

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float32]

HIDDEN, RATE = 32, 0.03


def unit(vector: Vector) -> Vector:
    """Clipped, as a few of a model's features are a hundred times the size of the others."""
    clipped = np.clip(vector / (np.median(np.abs(vector)) + 1e-9), -4, 4)
    return clipped / np.float32(np.linalg.norm(clipped) + 1e-9)


class Regressor:
    """One hidden layer, by plain gradient descent. It starts by giving 0."""

    def __init__(self, inputs: int) -> None:
        self._first = np.random.default_rng(0).standard_normal((HIDDEN, inputs), np.float32)
        self._second, self._bias = np.zeros(HIDDEN, np.float32), 0.0

    def __call__(self, x: Vector) -> float:
        return float(self._second @ np.tanh(self._first @ x)) + self._bias

    def descend(self, x: Vector, slope: float) -> None:
        """`slope` is the loss's, with respect to the output."""
        hidden = np.tanh(self._first @ x)
        self._first -= np.outer(RATE * slope * self._second * (1 - hidden**2), x)
        self._second -= RATE * slope * hidden / 4
        self._bias -= RATE * slope
