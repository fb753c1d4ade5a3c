"""The losses and the evaluators, as they would run on a GPU.

Tensors are only marked as being there, so this finds one on the wrong device, and nothing else.
"""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._pytree import tree_leaves, tree_map_only

from conf.schema import TrainConfig
from serving.models.draft.drafter import DrafterSpec
from tests.support.models import TWO_VOCABULARIES
from training.evaluation import count_accepted
from training.recipes.base import build_recipe, to_device

DEVICE_TYPES = (str, torch.device)
CUDA = torch.device("cuda")
CPU = torch.device("cpu")


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def is_on_gpu(tensor):
    return hasattr(tensor, "on_fake_gpu")


class FakeGpu(TorchFunctionMode):
    """Runs everything on the CPU, and marks the tensors that would be on the GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.device:
            return function(*args)
        kwargs = kwargs or {}
        if function in _device._device_constructors() and _device.CURRENT_DEVICE:
            kwargs = {"device": _device.CURRENT_DEVICE} | kwargs
        name = getattr(function, "__name__", "")
        inputs = tensors_in((args, kwargs))
        input_on_gpu = any(map(is_on_gpu, inputs))
        if function == torch.Tensor.device.__get__:
            return CUDA if input_on_gpu else CPU

        mixed = len({is_on_gpu(tensor) for tensor in inputs if tensor.ndim}) > 1
        indexes_gpu_tensor = name in ("__getitem__", "__setitem__") and is_on_gpu(args[0])
        assert not mixed or indexes_gpu_tensor, f"{name} mixes devices"
        assert not (input_on_gpu and name == "numpy"), "numpy needs the host"

        named = [
            str(each) for each in tree_leaves((args, kwargs)) if isinstance(each, DEVICE_TYPES)
        ]
        result_on_gpu = "cuda" in named or (input_on_gpu and "cpu" not in [name, *named])
        args, kwargs = tree_map_only(
            DEVICE_TYPES, lambda each: CPU if str(each) == "cuda" else each, (args, kwargs)
        )
        result = function(*args, **kwargs)
        if name in ("to", "cpu"):
            result = result.view_as(result)  # a new object, without the input's mark
        if result_on_gpu:
            for tensor in tensors_in(result):
                tensor.on_fake_gpu = True
        return result


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize("kind", ["head", "model"])
def test_no_tensor_is_left_on_the_wrong_device(kind, tiny, tiny_gpt2, replay, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    if kind == "head":
        drafter_spec = DrafterSpec(tiny)
        config = TrainConfig(vocabulary=96, adapters=2)
    else:
        drafter_spec = DrafterSpec(tiny, tiny_gpt2, TWO_VOCABULARIES)
        config = TrainConfig(lora_rank=2)
    host = build_recipe(drafter_spec, config)
    trainable, frozen = host.init_tensors(None, replay)
    frozen = host.refresh_frozen(frozen, replay)
    examples = replay.batch(40)

    def figures(recipe):
        tensors = to_device(trainable, recipe.device), to_device(frozen, recipe.device)
        with recipe.on_device():
            loss = recipe.loss(*tensors, [example.to(recipe.device) for example in examples])
        assert loss.device.type == recipe.device
        ranks = recipe.evaluator(host.weights(trainable, frozen))(examples[0], 2)
        _, probs = recipe.target_head_on_device.top_tokens(examples[0].features)
        return loss.item(), count_accepted(ranks), probs.numpy().sum()

    expected = figures(host)
    with FakeGpu():
        found = figures(build_recipe(drafter_spec, config, "cuda"))
        assert found == pytest.approx(expected, rel=0.05)
        with pytest.raises(AssertionError, match="mixes devices"):
            host.loss(to_device(trainable, "cuda"), to_device(frozen, "cuda"), examples)
