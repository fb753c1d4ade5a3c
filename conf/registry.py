"""The parts that a drafting method is made of, by their names in the config.

Each is given by its import path, so that only the parts that a method uses are ever imported.
docs/extending.md shows how to add one.
"""

from dataclasses import dataclass

_PROPOSERS = "serving.spec_decode.proposers"
_NATIVE = "serving.spec_decode.native"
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
    "lookup": f"{_BASELINES}.retrieval.prompt_lookup:PromptLookupProposer",
    "ngram": f"{_BASELINES}.retrieval.prompt_lookup:AnpdProposer",
    "automaton": f"{_BASELINES}.retrieval.prompt_lookup:SamDecodingProposer",
    "lookahead": f"{_BASELINES}.retrieval.lookahead:LookaheadProposer",
    "corpus": f"{_BASELINES}.retrieval.corpus:RestProposer",
    "code": f"{_BASELINES}.retrieval.corpus:CodeSwiftProposer",
    "nearest": f"{_BASELINES}.retrieval.dresd:DresdProposer",
    "searched_skips": f"{_BASELINES}.neural.layer_skipping:SwiftProposer",
    "planned_skips": f"{_BASELINES}.neural.layer_skipping:ClaspProposer",
    "early_exit": f"{_BASELINES}.neural.layer_skipping:DelProposer",
    "quantised": f"{_BASELINES}.neural.self_draft:QuantSpecProposer",
}

# Those that run the target's own layers, and write to its KV cache.
SELF_DRAFTING = ("searched_skips", "planned_skips", "early_exit", "quantised")

# The choices of draft.policy. Each is called with a ProposerContext.
POLICIES = {
    "merged": "serving.spec_decode.merged_policy:MergedPolicy",
    "levels": f"{_BASELINES}.policies.dynamic_trees:Eagle2Policy",
    "beam": f"{_BASELINES}.policies.dynamic_trees:BeamSearchPolicy",
    "gainful": f"{_BASELINES}.policies.dynamic_trees:OptTreePolicy",
    "slots": f"{_BASELINES}.policies.dynamic_trees:DySpecPolicy",
    "best_first": f"{_BASELINES}.policies.dynamic_trees:SpecExecPolicy",
    "rollouts": f"{_BASELINES}.policies.dynamic_trees:AdedPolicy",
    "fixed": f"{_BASELINES}.policies.static_trees:StaticTreePolicy",
    "fitted": f"{_BASELINES}.policies.static_trees:SequoiaPolicy",
    "confident": f"{_BASELINES}.policies.adaptive_length:SwiftPolicy",
    "beam_mass": f"{_BASELINES}.policies.adaptive_length:DynamicDepthPolicy",
    "predicted_risk": f"{_BASELINES}.policies.learned_length:SpecDecPlusPlusPolicy",
    "predicted_length": f"{_BASELINES}.policies.learned_length:AdaEaglePolicy",
    "first": f"{_BASELINES}.policies.multi_proposer:FallbackPolicy",
    "hierarchy": f"{_BASELINES}.policies.multi_proposer:HierarchyDraftingPolicy",
    "fused": f"{_BASELINES}.policies.multi_proposer:RasdPolicy",
    "staged": f"{_BASELINES}.policies.staged:StagedSpeculationPolicy",
    "extended": f"{_BASELINES}.policies.staged:OuroborosPolicy",
    "sampled": f"{_BASELINES}.policies.sampled:SampledTreePolicy",
}

# Parts that also exist in C, with the same results. The twin is used if it has been compiled.
NATIVE_TWINS = {
    PROPOSERS["request"]: f"{_NATIVE}.proposers:NativeRequestProposer",
    PROPOSERS["history"]: f"{_NATIVE}.proposers:NativeHistoryProposer",
    PROPOSERS["table"]: f"{_NATIVE}.proposers:NativeTableProposer",
    POLICIES["merged"]: f"{_NATIVE}.policy:NativeMergedPolicy",
}

# The trained heads that keep no KV cache. Each is a LightHead.
LIGHT_HEADS = {
    "medusa": f"{_BASELINES}.light_heads.networks:MedusaHead",
    "hydra": f"{_BASELINES}.light_heads.networks:HydraHead",
    "mlp": f"{_BASELINES}.light_heads.networks:MlpSpeculatorHead",
    "redrafter": f"{_BASELINES}.light_heads.networks:ReDrafterHead",
    "block": f"{_BASELINES}.light_heads.networks:DFlashHead",
}


@dataclass(frozen=True)
class DrafterKind:
    """The code behind one kind of trained drafter."""

    shapes: str  # gives the shapes that a version's tensors must have
    proposer: str  # drafts with it
    recipe: str  # trains, evaluates and exports it


DRAFTER_KINDS = {
    "eagle3": DrafterKind(
        shapes="serving.models.draft.eagle3:expected_shapes",
        proposer="serving.spec_decode.factory:build_eagle3_proposer",
        recipe="training.recipes.eagle3:Eagle3Recipe",
    ),
    "mtp": DrafterKind(
        shapes="serving.models.draft.mtp:expected_shapes",
        proposer="serving.spec_decode.factory:build_eagle3_proposer",
        recipe="training.recipes.mtp:MtpRecipe",
    ),
    "draft_model": DrafterKind(
        shapes="serving.models.draft.draft_model:expected_shapes",
        proposer=PROPOSERS["model"],
        recipe="training.recipes.draft_model:DraftModelRecipe",
    ),
    "sibling": DrafterKind(
        shapes="serving.models.draft.sibling.model:expected_shapes",
        proposer=f"{_PROPOSERS}.staged.sibling:SiblingProposer",
        recipe="training.recipes.sibling:SiblingRecipe",
    ),
    "light_head": DrafterKind(
        shapes=f"{_BASELINES}.light_heads.networks:expected_shapes",
        proposer=f"{_BASELINES}.light_heads.proposer:LightHeadProposer",
        recipe="training.recipes.light_head:LightHeadRecipe",
    ),
}

# The choices of draft.head, each with its kind. With draft.model, the kind is "draft_model".
HEADS = {"eagle3": "eagle3", "mtp": "mtp", **dict.fromkeys(LIGHT_HEADS, "light_head")}
