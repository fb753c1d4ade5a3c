"""Every source and policy, by its name in the config. A method is a choice of these, in conf/."""

from collections.abc import Callable
from typing import Any

from serving.drafters import corpus, itself, lookup, skipping
from serving.drafters.head_tree import TreeHead
from serving.drafters.kit import Kit
from serving.drafters.light import LightSource
from serving.drafters.lookahead import Lookahead
from serving.drafters.model import ModelSource
from serving.drafters.model_tree import TreeModel
from serving.drafters.nearest import NearestState
from serving.drafters.overlap import AheadModel
from serving.drafters.policies import combined, lengths, sampled, shapes, staged, trees
from serving.drafters.policies.base import Policy
from serving.drafters.policies.merged import Merged
from serving.drafters.source import LearnedSource, Source
from serving.drafters.suffix import HistorySource, RequestSource
from serving.drafters.table import TableSource


def _head(kit: Kit) -> LearnedSource[Any]:
    parts, config = (kit.target, kit.cache, kit.blueprint), kit.config
    if kit.blueprint.head != "eagle3":
        return LightSource(kit)
    if kit.target.backend.name != "cuda" or config.policy != "merged":
        return TreeHead(*parts, config)
    from serving.drafters.head_chain import ChainHead  # needs triton

    return ChainHead(*parts, config.head_depth, config.max_rows)


SOURCES: dict[str, Callable[[Kit], Source]] = {
    "request": lambda kit: RequestSource(),
    "history": lambda kit: HistorySource(kit.config.history_tokens, kit.retention),
    "table": lambda kit: TableSource(kit.config.table_entries, kit.config.width),
    "head": _head,
    "model": lambda kit: ModelSource(kit.blueprint, kit.target.ranks, kit.cache.pool, kit.config),
    "model_tree": TreeModel,
    "model_ahead": AheadModel,
    "lookup": lookup.PromptLookup,
    "ngram": lookup.Ngrams,
    "automaton": lookup.LongestMatch,
    "lookahead": Lookahead,
    "corpus": corpus.CorpusSource,
    "code": corpus.CodeSource,
    "nearest": NearestState,
    "searched_skips": skipping.SearchedSkips,
    "planned_skips": skipping.PlannedSkips,
    "early_exit": skipping.EarlyExit,
    "quantised": itself.Quantised,
}

POLICIES: dict[str, Callable[[Kit], Policy]] = {
    "merged": Merged,
    "levels": trees.Levels,
    "beam": trees.Beam,
    "gainful": trees.Gainful,
    "slots": trees.Slots,
    "best_first": trees.BestFirst,
    "rollouts": trees.Rollouts,
    "fixed": shapes.Fixed,
    "fitted": shapes.Fitted,
    "confident": lengths.Confident,
    "beam_mass": lengths.BeamMass,
    "predicted_risk": lengths.PredictedRisk,
    "predicted_length": lengths.PredictedLength,
    "first": combined.First,
    "hierarchy": combined.Hierarchy,
    "fused": combined.Fused,
    "staged": staged.Staged,
    "extended": staged.Extended,
    "sampled": sampled.Sampled,
}
