"""Replays drafters as another server would run them, and prices their draft tokens."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from conf.schema import TrainConfig
from datastore.registry.model_registry import Version
from serving.models.draft.drafter import DrafterSpec
from serving.models.external.checkpoint import ExternalCheckpoint
from serving.models.footprint import bits_per_weight
from training.data.example import Example
from training.export.planning import MAX_DRAFT_TOKENS, Chains, Replay
from training.export.servers import Server
from training.recipes.base import build_recipe, cast_floats
from training.recipes.eagle3 import Eagle3Recipe

# What a draft token costs beyond reading its weights, in plain passes of the target: for each
# of the target's layers' worth of launches, and for sampling it. Fitted to llama.cpp on a CPU.
LAYER_COST = 0.24
TOKEN_COST = 0.05
HEAD_BITS = 8.5
CONFIDENCE_TOP_K = 10  # llama.cpp takes a draft token's probability among this many


@dataclass(frozen=True)
class Contender:
    kind: DrafterSpec
    version: Version | None  # None for a small model that is not trained
    weights: dict[str, Tensor]


class Replayer:
    """Replays drafters on held-out replies. What the last call found is not worked out again."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, int | None], dict[str, Chains]] = {}  # then by trace id

    def replay(
        self, server: Server, contenders: Sequence[Contender], examples: Sequence[Example]
    ) -> dict[str, Replay]:
        """Return each contender's replay, by its kind."""
        earlier, self._known = self._known, {}
        replays = {}
        for contender in contenders:
            key = contender.kind.name, contender.version.number if contender.version else None
            known = earlier.get(key, {})
            if missing := [each for each in examples if each.trace.id not in known]:
                draft_chains = _chain_drafter(server, contender)
                known |= {each.trace.id: draft_chains(each) for each in missing}
            self._known[key] = {each.trace.id: known[each.trace.id] for each in examples}
            chains = [known[each.trace.id] for each in examples]
            replays[contender.kind.name] = Replay(chains, _token_cost(server, contender))
        return replays


def _chain_drafter(server: Server, contender: Contender) -> Callable[[Example], Chains]:
    """Make a function that drafts from every position of a reply. Only a head gives confidences."""
    recipe = build_recipe(contender.kind, TrainConfig())
    evaluate = recipe.evaluator(contender.weights or None)
    if not (server.stops_when_unsure and isinstance(recipe, Eagle3Recipe)):
        return lambda example: Chains(evaluate(example, MAX_DRAFT_TOKENS))
    tensors = cast_floats(contender.weights, torch.float32)

    @torch.no_grad()
    def draft_chains(example: Example) -> Chains:
        ranks = evaluate(example, MAX_DRAFT_TOKENS)
        by_depth = [
            logits.topk(min(CONFIDENCE_TOP_K, logits.shape[1])).values.softmax(1)[:, 0]
            for logits in recipe.unroll(tensors, [example], MAX_DRAFT_TOKENS)
        ]
        return Chains(ranks, torch.stack(by_depth, 1).numpy())

    return draft_chains


def _token_cost(server: Server, contender: Contender) -> float:
    """Estimate what a draft token costs in that server, from the drafter's size and depth."""
    target, small = contender.kind.target, contender.kind.small
    spec = target.spec
    if isinstance(target, ExternalCheckpoint):  # about what a dense model of its size has
        target_bits = 16.0 * (12 * spec.num_layers * spec.hidden_size + spec.vocab_size)
        target_bits *= spec.hidden_size
    else:
        target_bits = bits_per_weight(target, int8=False) * spec.active_weights()
    if small:
        bits, layers = server.drafter_bits * small.spec.active_weights(), small.spec.num_layers
    else:
        weights = sum(math.prod(tensor.shape) for tensor in contender.weights.values())
        bits, layers = max(server.drafter_bits, HEAD_BITS) * weights, 1
    return bits / target_bits + LAYER_COST * layers / spec.num_layers + TOKEN_COST
