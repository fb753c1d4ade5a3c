"""What sets the two recurrent heads apart. test_presets.py trains and serves every head."""

import torch

from serving.ops.reference.layers import TorchLinear
from serving.spec_decode.baselines.light_heads.networks import DEPTH, light_head_class

VOCAB_SIZE = 5


def random_tensor(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def states(kind, spec, *, zeroed=None, target_seed=0, first_token_seed=0):
    """Return a random head's state at each depth. `zeroed` names a layer to set to zero."""
    head_class = light_head_class(kind)
    shapes = head_class.shapes(spec, VOCAB_SIZE)
    tensors = {name: random_tensor(i, *shape) / 6 for i, (name, shape) in enumerate(shapes.items())}
    tensors["d2t"] = torch.zeros(VOCAB_SIZE).long()
    if zeroed:
        tensors[f"{zeroed}.weight"].zero_()
    head = head_class(tensors, spec, TorchLinear)
    carry = head.start(random_tensor(100 + target_seed, 1, 1, spec.hidden_size))
    by_depth = []
    for depth in range(DEPTH):
        seed = 200 + depth if depth else 300 + first_token_seed
        carry, state = head.step(carry, random_tensor(seed, 1, spec.hidden_size), depth)
        by_depth.append(state)
    return by_depth


def differing_depths(these, those):
    return [depth for depth in range(DEPTH) if not torch.equal(these[depth], those[depth])]


def affected_depths(kind, spec, **change):
    return differing_depths(states(kind, spec), states(kind, spec, **change))


def test_the_mlp_speculator_has_weights_for_each_depth_and_only_its_state_remembers(tiny):
    spec = tiny.spec
    assert affected_depths("mlp", spec, zeroed="token.2") == [2, 3]
    assert affected_depths("mlp", spec, first_token_seed=1) == [0, 1, 2, 3]
    assert affected_depths("mlp", spec, target_seed=1) == [0, 1, 2, 3]
    cut = states("mlp", spec, zeroed="state.2")
    other_start = states("mlp", spec, zeroed="state.2", target_seed=1, first_token_seed=1)
    assert differing_depths(cut, other_start) == [0, 1]


def test_redrafter_has_one_cell_for_all_depths_and_sees_the_target_beside_it(tiny):
    spec = tiny.spec
    assert affected_depths("redrafter", spec, zeroed="cell") == [1, 2, 3]
    assert affected_depths("redrafter", spec, first_token_seed=1) == [0, 1, 2, 3]
    cut = states("redrafter", spec, zeroed="cell")
    assert torch.equal(cut[1], cut[3])
    assert 3 in differing_depths(cut, states("redrafter", spec, zeroed="cell", target_seed=1))
