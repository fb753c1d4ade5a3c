"""What sets the two recurrent heads apart. test_presets.py trains and serves them."""

import torch

from serving.ops.reference import TorchLinear
from serving.spec_decode.baselines.light_heads.networks import DEPTH, light_head_class


def states(kind, spec, *, changed=None, target=0, first_token=0):
    """At each depth. The last two arguments are seeds."""

    def noise(seed, *shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed))

    shapes = light_head_class(kind).shapes(spec, 5)
    tensors = {name: noise(i, *shape) / 6 for i, (name, shape) in enumerate(shapes.items())}
    if changed:
        tensors[f"{changed}.weight"] *= 0
    head = light_head_class(kind)(tensors | {"d2t": torch.zeros(5).long()}, spec, TorchLinear)
    carry, found = head.start(noise(100 + target, 1, 1, spec.hidden_size)), []
    for depth in range(DEPTH):
        token = noise(200 + depth if depth else 300 + first_token, 1, spec.hidden_size)
        carry, state = head.step(carry, token, depth)
        found.append(state)
    return found


def moved(kind, spec, **change):
    pairs = zip(states(kind, spec), states(kind, spec, **change), strict=True)
    return [not torch.equal(*pair) for pair in pairs]


def test_the_mlp_speculator_has_weights_for_each_depth_and_only_its_state_remembers(tiny):
    spec = tiny.spec
    assert moved("mlp", spec, changed="token.2") == [False, False, True, True]
    assert moved("mlp", spec, first_token=1) == moved("mlp", spec, target=1) == [True] * 4
    cut = states("mlp", spec, changed="state.2")
    other = states("mlp", spec, changed="state.2", target=1, first_token=1)
    assert [torch.equal(*pair) for pair in zip(cut, other, strict=True)] == [0, 0, 1, 1]


def test_redrafter_has_one_cell_for_all_depths_and_sees_the_target_beside_it(tiny):
    spec = tiny.spec
    assert moved("redrafter", spec, changed="cell") == [False, True, True, True]
    assert moved("redrafter", spec, first_token=1) == [True] * 4
    cut = states("redrafter", spec, changed="cell")
    assert torch.equal(cut[1], cut[3])
    assert not torch.equal(cut[3], states("redrafter", spec, changed="cell", target=1)[3])
