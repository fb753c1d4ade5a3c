"""The parts that a drafting method is made of, by their names in the config.

Each is given by its import path, so that only the parts that a method uses are ever imported.
"""

from dataclasses import dataclass

_PROPOSERS = "serving.spec_decode.proposers"
_BASELINES = "serving.spec_decode.baselines"

# The choices of draft.sources. Each is called with a ProposerContext.
PROPOSERS = {
    "request": f"{_PROPOSERS}.suffix:RequestSuffixProposer",
    "history": f"{_PROPOSERS}.suffix:HistorySuffixProposer",
    "table": f"{_PROPOSERS}.token_table:TokenTableProposer",
    "head": "serving.spec_decode.factory:build_head_proposer",
    "model": f"{_PROPOSERS}.draft_model:DraftModelProposer",
    "model_tree": f"{_BASELINES}.neural.draft_model_tree:DraftModelTreeProposer",
    "model_ahead": f"{_BASELINES}.neural.parallel_draft:ParallelDraftProposer",
    "lookup": f"{_BASELINES}.retrieval.prompt_lookup:PromptLookup",
    "ngram": f"{_BASELINES}.retrieval.prompt_lookup:Ngrams",
    "automaton": f"{_BASELINES}.retrieval.prompt_lookup:LongestMatch",
    "lookahead": f"{_BASELINES}.retrieval.lookahead:Lookahead",
    "corpus": f"{_BASELINES}.retrieval.corpus:CorpusProposer",
    "code": f"{_BASELINES}.retrieval.corpus:CodeProposer",
    "nearest": f"{_BASELINES}.retrieval.nearest_state:NearestState",
    "searched_skips": f"{_BASELINES}.neural.layer_skipping:SearchedSkips",
    "planned_skips": f"{_BASELINES}.neural.layer_skipping:PlannedSkips",
    "early_exit": f"{_BASELINES}.neural.layer_skipping:EarlyExit",
    "quantised": f"{_BASELINES}.neural.self_draft:Quantised",
}

# The choices of draft.policy. Each is called with a ProposerContext.
POLICIES = {
    "merged": "serving.spec_decode.merged_policy:MergedPolicy",
    "levels": f"{_BASELINES}.policies.dynamic_trees:Levels",
    "beam": f"{_BASELINES}.policies.dynamic_trees:Beam",
    "gainful": f"{_BASELINES}.policies.dynamic_trees:Gainful",
    "slots": f"{_BASELINES}.policies.dynamic_trees:Slots",
    "best_first": f"{_BASELINES}.policies.dynamic_trees:BestFirst",
    "rollouts": f"{_BASELINES}.policies.dynamic_trees:Rollouts",
    "fixed": f"{_BASELINES}.policies.static_trees:Fixed",
    "fitted": f"{_BASELINES}.policies.static_trees:Fitted",
    "confident": f"{_BASELINES}.policies.adaptive_length:Confident",
    "beam_mass": f"{_BASELINES}.policies.adaptive_length:BeamMass",
    "predicted_risk": f"{_BASELINES}.policies.adaptive_length:PredictedRisk",
    "predicted_length": f"{_BASELINES}.policies.adaptive_length:PredictedLength",
    "first": f"{_BASELINES}.policies.multi_proposer:First",
    "hierarchy": f"{_BASELINES}.policies.multi_proposer:Hierarchy",
    "fused": f"{_BASELINES}.policies.multi_proposer:Fused",
    "staged": f"{_BASELINES}.policies.staged:Staged",
    "extended": f"{_BASELINES}.policies.staged:Extended",
    "sampled": f"{_BASELINES}.policies.sampled:Sampled",
}


@dataclass(frozen=True)
class DrafterKind:
    """The code behind one kind of trained drafter."""

    shapes: str  # gives the shapes that a version's tensors must have
    proposer: str  # drafts with it
    recipe: str  # trains, evaluates and exports it


# `DrafterSpec.kind` chooses among these.
DRAFTER_KINDS = {
    "eagle3": DrafterKind(
        shapes="serving.models.draft.eagle3:expected_shapes",
        proposer="serving.spec_decode.factory:build_eagle3_proposer",
        recipe="training.recipes.eagle3:Eagle3Recipe",
    ),
    "draft_model": DrafterKind(
        shapes="serving.models.draft.draft_model:expected_shapes",
        proposer=PROPOSERS["model"],
        recipe="training.recipes.draft_model:DraftModelRecipe",
    ),
    "light_head": DrafterKind(
        shapes=f"{_BASELINES}.light_heads.networks:expected_shapes",
        proposer=f"{_BASELINES}.light_heads.proposer:LightHeadProposer",
        recipe="training.recipes.light_head:LightHeadRecipe",
    ),
}
