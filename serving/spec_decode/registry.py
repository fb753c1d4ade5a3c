"""Every source and policy, by its name in the config. A method is a choice of these, in conf/."""

from collections.abc import Callable
from typing import Any

from serving.spec_decode.baselines.neural import layer_skipping, self_draft
from serving.spec_decode.baselines.neural.draft_model_tree import TreeModel
from serving.spec_decode.baselines.neural.light_head import LightSource
from serving.spec_decode.baselines.neural.parallel_draft import AheadModel
from serving.spec_decode.baselines.policies import (
    adaptive_length,
    dynamic_trees,
    multi_proposer,
    sampled,
    staged,
    static_trees,
)
from serving.spec_decode.baselines.retrieval import corpus, prompt_lookup
from serving.spec_decode.baselines.retrieval.lookahead import Lookahead
from serving.spec_decode.baselines.retrieval.nearest_state import NearestState
from serving.spec_decode.context import Kit
from serving.spec_decode.merged_policy import Merged
from serving.spec_decode.policy import Policy
from serving.spec_decode.proposer import LearnedSource, Source
from serving.spec_decode.proposers.draft_model import ModelSource
from serving.spec_decode.proposers.eagle3_tree import TreeHead
from serving.spec_decode.proposers.suffix import HistorySource, RequestSource
from serving.spec_decode.proposers.token_table import TableSource


def _head(kit: Kit) -> LearnedSource[Any]:
    parts, config = (kit.target, kit.cache, kit.blueprint), kit.config
    if kit.blueprint.head != "eagle3":
        return LightSource(kit)
    if kit.target.backend.name != "cuda" or config.policy != "merged":
        return TreeHead(*parts, config)
    from serving.spec_decode.proposers.eagle3_chain import ChainHead  # needs triton

    return ChainHead(*parts, config.head_depth, config.max_rows)


SOURCES: dict[str, Callable[[Kit], Source]] = {
    "request": lambda kit: RequestSource(),
    "history": lambda kit: HistorySource(kit.config.history_tokens, kit.retention),
    "table": lambda kit: TableSource(kit.config.table_entries, kit.config.width),
    "head": _head,
    "model": lambda kit: ModelSource(kit.blueprint, kit.target.ranks, kit.cache.pool, kit.config),
    "model_tree": TreeModel,
    "model_ahead": AheadModel,
    "lookup": prompt_lookup.PromptLookup,
    "ngram": prompt_lookup.Ngrams,
    "automaton": prompt_lookup.LongestMatch,
    "lookahead": Lookahead,
    "corpus": corpus.CorpusSource,
    "code": corpus.CodeSource,
    "nearest": NearestState,
    "searched_skips": layer_skipping.SearchedSkips,
    "planned_skips": layer_skipping.PlannedSkips,
    "early_exit": layer_skipping.EarlyExit,
    "quantised": self_draft.Quantised,
}

POLICIES: dict[str, Callable[[Kit], Policy]] = {
    "merged": Merged,
    "levels": dynamic_trees.Levels,
    "beam": dynamic_trees.Beam,
    "gainful": dynamic_trees.Gainful,
    "slots": dynamic_trees.Slots,
    "best_first": dynamic_trees.BestFirst,
    "rollouts": dynamic_trees.Rollouts,
    "fixed": static_trees.Fixed,
    "fitted": static_trees.Fitted,
    "confident": adaptive_length.Confident,
    "beam_mass": adaptive_length.BeamMass,
    "predicted_risk": adaptive_length.PredictedRisk,
    "predicted_length": adaptive_length.PredictedLength,
    "first": multi_proposer.First,
    "hierarchy": multi_proposer.Hierarchy,
    "fused": multi_proposer.Fused,
    "staged": staged.Staged,
    "extended": staged.Extended,
    "sampled": sampled.Sampled,
}
