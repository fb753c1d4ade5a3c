"""The losses and the replays as they would run on a GPU. Tensors are only marked as being there, so
this finds one that was left on the wrong side, and nothing else."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._pytree import tree_leaves, tree_map_only

from conf.schema import TrainConfig
from serving.models.draft.drafter import DrafterSpec
from tests.support.models import TWO_VOCABULARIES
from training.recipes.base import build_recipe, to_device

DEVICE = (str, torch.device)
CUDA, CPU = torch.device("cuda"), torch.device("cpu")


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class PretendGpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.device:
            return function(*args)
        if function in _device._device_constructors() and _device.CURRENT_DEVICE:
            kwargs = {"device": _device.CURRENT_DEVICE} | (kwargs or {})
        given, name = (args, kwargs or {}), getattr(function, "__name__", "")
        sides = {hasattr(tensor, "there") for tensor in tensors_in(given) if tensor.ndim}
        there = any(hasattr(tensor, "there") for tensor in tensors_in(given))
        if function == torch.Tensor.device.__get__:
            return CUDA if there else CPU
        indexed = name in ("__getitem__", "__setitem__") and hasattr(args[0], "there")
        assert len(sides) < 2 or indexed, f"{name} mixes devices"
        assert not (there and name == "numpy"), "numpy needs the host"
        named = [str(leaf) for leaf in tree_leaves(given) if isinstance(leaf, DEVICE)]
        there = "cuda" in named or (there and "cpu" not in [name, *named])
        args, kwargs = tree_map_only(DEVICE, lambda s: CPU if str(s) == "cuda" else s, given)
        result = function(*args, **kwargs)
        if name in ("to", "cpu"):
            result = result.view_as(result)
        for tensor in tensors_in(result) if there else ():
            tensor.there = True
        return result


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize("kind", ["head", "model"])
def test_no_tensor_is_left_on_the_wrong_device(kind, tiny, tiny_gpt2, served, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    drafter_spec = (
        DrafterSpec(tiny) if kind == "head" else DrafterSpec(tiny, tiny_gpt2, TWO_VOCABULARIES)
    )
    config = TrainConfig(vocabulary=96, lora_rank=2, adapters=2 * (kind == "head"))
    host, replay = build_recipe(drafter_spec, config), served[1]
    trained, fixed = host.init_tensors(None, replay)
    fixed, examples = host.refresh_frozen(fixed, replay), replay.batch(40)

    def figures(recipe):
        state = to_device(trained, recipe.device), to_device(fixed, recipe.device)
        with recipe.on_device():
            loss = recipe.loss(*state, [example.to(recipe.device) for example in examples])
        assert loss.device.type == recipe.device
        accepted = recipe.evaluator(host.weights(trained, fixed))(examples[0], 2)
        labels = recipe.target_head_on_device.top_tokens(examples[0].features)[1]
        return loss.item(), accepted, labels.numpy().sum()

    expected = figures(host)
    with PretendGpu():
        assert figures(build_recipe(drafter_spec, config, "cuda")) == pytest.approx(
            expected, rel=0.05
        )
        with pytest.raises(AssertionError, match="mixes devices"):
            host.loss(to_device(trained, "cuda"), to_device(fixed, "cuda"), examples)
