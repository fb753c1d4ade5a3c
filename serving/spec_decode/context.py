"""What every proposer and policy is built from."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from conf.schema import DraftConfig
from serving.kv_cache.target_cache import TargetCache
from serving.models.causal_lm import CausalLM
from serving.models.draft.drafter import DrafterSpec
from serving.spec_decode.cost_model import Clock, CostModel
from serving.tokenizer.detokenizer import Decode

Corpus = NDArray[np.int32]  # the tokens of some files, with -1 before each and after the last


@dataclass(frozen=True)
class ProposerContext:
    config: DraftConfig
    target: CausalLM
    cache: TargetCache
    costs: CostModel
    drafter_spec: DrafterSpec
    decode: Decode
    corpora: Sequence[Corpus]
    retention: float  # the seconds for which a reply may be kept
    clock: Clock = time.perf_counter
