import pytest
import torch

from serving.core.batch import Segment
from serving.ops.base import AttentionLayer
from tests.support.quantised import random_matrix


class Network:
    """Two small layers, which count how often their Python runs."""

    def __init__(self, backend, finish):
        make = backend.linears()
        self.cache = backend.cache([AttentionLayer(2, 1, 16, torch.rand(64, 16))] * 2, 4)
        self.qkv, self.out = make(random_matrix("q4_0", 64, 24)), make(torch.randn(24, 32) / 8)
        self.up, self.down = make(torch.randn(32, 24) / 8), make(random_matrix("q8_0", 24, 32))
        self.finish = finish
        self.calls = 0

    def __call__(self, x, metadata):
        self.calls += 1
        states = [x]
        for layer in range(2):
            x = self.out(self.cache.attend(layer, self.qkv(x), metadata), x)
            x = self.down(self.up(x), x)
            states.append(x)
        return self.finish(states)

    def python_runs(self):
        """Check `cache.run` against a direct call, and count the times that it ran the layers."""
        row_counts = (3, 1, 40, 2)
        for rows in row_counts:
            x = torch.randn(rows, 24)
            metadata = self.cache.build_metadata([Segment(range(4), 0, rows, rows)])
            assert self.cache.run(self, x, metadata).equal(self(x, metadata))
        return self.calls - len(row_counts)


@pytest.mark.parametrize(
    "finish",
    [
        lambda states: states[-1],
        lambda states: torch.cat([*states, states[1]], 1),
        lambda states: torch.cat([states[2][:, 5:], states[0][:, :-3]], 1),
    ],
)
def test_one_recording_serves_any_number_of_rows(kernels, finish):
    assert Network(kernels, finish).python_runs() == 1


@pytest.mark.parametrize(
    "finish",
    [
        lambda states: states[0] + states[2],
        lambda states: states[2].tanh(),
        lambda states: torch.nn.functional.gelu(states[2]),
        lambda states: torch.cat(states),
        lambda states: states[2][:, ::2],
    ],
)
def test_layers_with_no_kernel_run_from_python(kernels, finish):
    assert Network(kernels, finish).python_runs() == 1 + 4
