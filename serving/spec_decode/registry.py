"""Every source and policy, by its name in the config. A method is a choice of these, in conf/."""

from collections.abc import Callable
from typing import Any

from serving.spec_decode.baselines.light_heads.proposer import LightHeadProposer
from serving.spec_decode.baselines.neural import layer_skipping, self_draft
from serving.spec_decode.baselines.neural.draft_model_tree import DraftModelTreeProposer
from serving.spec_decode.baselines.neural.parallel_draft import ParallelDraftProposer
from serving.spec_decode.baselines.policies import (
    adaptive_length,
    dynamic_trees,
    multi_proposer,
    sampled,
    staged,
    static_trees,
)
from serving.spec_decode.baselines.policies.tree_builder import Policy
from serving.spec_decode.baselines.retrieval import corpus, prompt_lookup
from serving.spec_decode.baselines.retrieval.lookahead import Lookahead
from serving.spec_decode.baselines.retrieval.nearest_state import NearestState
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.merged_policy import MergedPolicy
from serving.spec_decode.proposer import Proposer, TrainedProposer
from serving.spec_decode.proposers.draft_model import DraftModelProposer
from serving.spec_decode.proposers.eagle3_tree import Eagle3TreeProposer
from serving.spec_decode.proposers.suffix import HistorySuffixProposer, RequestSuffixProposer
from serving.spec_decode.proposers.token_table import TokenTableProposer


def _head(ctx: ProposerContext) -> TrainedProposer[Any]:
    parts, config = (ctx.target, ctx.cache, ctx.drafter_spec), ctx.config
    if ctx.drafter_spec.head != "eagle3":
        return LightHeadProposer(ctx)
    if ctx.target.backend.name != "cuda" or config.policy != "merged":
        return Eagle3TreeProposer(*parts, config)
    from serving.spec_decode.proposers.eagle3_chain import Eagle3ChainProposer  # needs triton

    return Eagle3ChainProposer(*parts, config.head_depth, config.max_rows)


PROPOSERS: dict[str, Callable[[ProposerContext], Proposer]] = {
    "request": lambda ctx: RequestSuffixProposer(),
    "history": lambda ctx: HistorySuffixProposer(ctx.config.history_tokens, ctx.retention),
    "table": lambda ctx: TokenTableProposer(ctx.config.table_entries, ctx.config.width),
    "head": _head,
    "model": lambda ctx: DraftModelProposer(
        ctx.drafter_spec, ctx.target.executor, ctx.cache.block_manager, ctx.config
    ),
    "model_tree": DraftModelTreeProposer,
    "model_ahead": ParallelDraftProposer,
    "lookup": prompt_lookup.PromptLookup,
    "ngram": prompt_lookup.Ngrams,
    "automaton": prompt_lookup.LongestMatch,
    "lookahead": Lookahead,
    "corpus": corpus.CorpusProposer,
    "code": corpus.CodeProposer,
    "nearest": NearestState,
    "searched_skips": layer_skipping.SearchedSkips,
    "planned_skips": layer_skipping.PlannedSkips,
    "early_exit": layer_skipping.EarlyExit,
    "quantised": self_draft.Quantised,
}

POLICIES: dict[str, Callable[[ProposerContext], Policy]] = {
    "merged": MergedPolicy,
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
