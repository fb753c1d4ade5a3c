import os

import pytest
import torch

from serving.models.loading import open_checkpoint
from tests.models import SMALL, save_tiny

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return open_checkpoint(str(save_tiny(tmp_path_factory.mktemp("tiny"))))


@pytest.fixture(scope="session")
def tiny_gpt2(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("gpt2"), "gpt2", torch.float32)
    return open_checkpoint(str(folder), drafter=True)


@pytest.fixture(scope="session")
def smol():
    return open_checkpoint(SMALL)


@pytest.fixture(scope="session")
def tiny_chat(tmp_path_factory, smol):
    """The folder of a tiny model with a real tokenizer and chat template."""
    return save_tiny(tmp_path_factory.mktemp("tiny-chat"), tokenizer=smol.folder)
