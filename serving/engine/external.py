"""Builds an engine around a target that is run elsewhere. It takes in text, and never drafts."""

from dataclasses import replace

import torch

from conf.schema import DraftConfig, EngineConfig, is_http_url
from serving.models.external.target import ExternalLM, FeatureSource
from serving.models.external.transformers_source import TransformersSource
from serving.models.external.vllm_source import VllmSource
from serving.models.loader.checkpoint import Checkpoint
from serving.ops.base import Backend
from serving.ops.select import usable_cores
from serving.spec_decode.cost_model import CostModel


def external_target(checkpoint: Checkpoint, backend: Backend, features: str) -> ExternalLM:
    """`features` is the config key."""
    torch.set_num_threads(usable_cores())  # torch does the work here, not our kernels
    source: FeatureSource
    if is_http_url(features):
        source = VllmSource(features, checkpoint.spec)
    else:
        source = TransformersSource(checkpoint, backend.device)
    return ExternalLM(checkpoint, backend, source)


def without_drafts(engine: EngineConfig, draft: DraftConfig) -> tuple[EngineConfig, DraftConfig]:
    return replace(engine, prefix_cache=False), replace(draft, max_rows=1)


def assumed_costs() -> CostModel:
    """Return the cost curve that the gate judges by: a GPU's, where a few more rows cost little."""
    return CostModel([1, 8, 1024], [0.1, 0.115, 2.0])
