import numpy as np
from numpy.typing import NDArray

def likeliest(logits: NDArray[np.floating], negligible: float, count: int, /) -> dict[int, float]:
    """As `likeliest_in_numpy` in host.py, for one contiguous row of float32."""

def draw(
    scores: NDArray[np.floating], greedy: int, threshold: float, temperature: float, key: int, /
) -> int:
    """As `draw_in_numpy` in host.py, for one contiguous row of float32."""
