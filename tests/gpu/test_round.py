"""A round of training on the device, and the swap that follows. On unittest, without DeepSpeed."""

import tempfile
import unittest

import torch

from conf.schema import DraftConfig, TrainConfig
from serving.models.draft.drafter import DrafterSpec
from serving.models.loader.loading import open_checkpoint
from serving.models.target_head import TargetHead
from tests.support.engines import CheckedLLM, ask, drafter_of
from tests.support.models import save_tiny
from training.data.replay_buffer import FeaturesInMemory, ReplayBuffer
from training.recipes.base import to_device
from training.recipes.eagle3 import Eagle3Recipe

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Round(unittest.TestCase):
    def test_a_trained_head_is_swapped_in_and_accepted_and_no_text_changes(self):
        folder = self.enterContext(tempfile.TemporaryDirectory())
        target = open_checkpoint(str(save_tiny(folder, initializer_range=0.004, gain=300)))
        llm = CheckedLLM(target, draft=DraftConfig(("head",), max_rows=4, tune=False))
        llm.run(*(ask([token, 1], 12, learn=True) for token in range(40)))
        features = FeaturesInMemory({trace.id: own.cpu() for trace, _, own in llm.traces})
        replay = ReplayBuffer(TargetHead(target).to(DEVICE), features, hold_out=0.1)
        for trace, _, _ in llm.traces:
            replay.add(trace)

        recipe = Eagle3Recipe(DrafterSpec(target), TrainConfig(vocabulary=101), DEVICE)
        trainable, frozen = recipe.init_tensors(None, replay)
        frozen = recipe.refresh_frozen(frozen, replay)
        weights = {
            name: each.requires_grad_() for name, each in to_device(trainable, DEVICE).items()
        }
        optimizer = torch.optim.AdamW(weights.values(), lr=0.01)
        for _ in range(40):
            batch = [example.to(DEVICE) for example in recipe.batch(frozen, replay, 64)]
            with recipe.on_device():
                recipe.loss(weights, to_device(frozen, DEVICE), batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        trained = {name: each.detach().cpu() for name, each in weights.items()}

        requests = [ask([50, 1], 12), ask([60, 1], 12, temperature=0.5, seed=3)]
        plain = [llm.plain(request) for request in requests]
        llm.swap(drafter_of(target, recipe.weights(trained, frozen)))
        replies, counts = llm.counted(*requests)
        self.assertEqual(replies, plain)
        self.assertGreaterEqual(counts["accepted"], 4)
