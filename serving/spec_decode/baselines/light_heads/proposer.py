"""Drafts with a trained head that keeps no KV cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from serving.core.tree import Node
from serving.models.draft.drafter import DrafterWeights
from serving.spec_decode.baselines.light_heads.networks import DEPTH, LightHead, light_head_class
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.proposer import Proposal, TrainedProposer
from serving.spec_decode.proposers.top_tokens import TopTokens


class LightHeadProposer(TrainedProposer[LightHead | None]):
    """Runs the `LightHead` that `draft.head` names, with one batched step for each depth."""

    name = "head"

    def __init__(self, ctx: ProposerContext) -> None:
        self._ctx = ctx
        self._top_tokens = TopTokens(ctx.config)
        self._head: LightHead | None = None
        self._carries: dict[Node | None, Tensor] = {}  # after each node of this step

    @property
    def ready(self) -> bool:
        return self._head is not None

    def prepare(self, drafter: DrafterWeights | None) -> LightHead | None:
        if drafter is None:
            return None
        drafter_spec, target = self._ctx.drafter_spec, self._ctx.target
        device = target.backend.device
        tensors = {name: tensor.to(device) for name, tensor in drafter_spec.open(drafter).items()}
        head_class = light_head_class(drafter_spec.head)
        return head_class(tensors, target.spec, target.backend.linears(int8=True))

    def swap(self, prepared: LightHead | None, version: int | None) -> None:
        self._head = prepared
        self.version = version

    def propose(self, nodes: Sequence[Node]) -> list[Proposal | None]:
        assert self._head is not None
        if nodes[0].depth == 0:
            self._carries.clear()
        proposals: dict[Node, Proposal | None] = {}
        for depth in range(DEPTH):
            level = [node for node in nodes if node.depth == depth]
            if depth > 0:
                level = [node for node in level if node.parent in self._carries]
            if level:
                proposals.update(zip(level, self._step(self._head, level), strict=True))
        return [proposals.get(node) for node in nodes]

    def _step(self, head: LightHead, level: list[Node]) -> list[Proposal | None]:
        """Run nodes of one depth."""
        depth = level[0].depth
        if depth == 0:
            carries = head.start(self._target_states(level, head.window))
        else:
            carries = torch.stack([self._carries[node.parent] for node in level])
        embeddings = self._ctx.target.embed([node.token for node in level])
        carries, states = head.step(carries, embeddings, depth)
        self._carries.update(zip(level, carries, strict=True))
        token_ids = head.token_ids.cpu().numpy()
        return self._top_tokens(level, level, head.logits(states), states, token_ids)

    def _target_states(self, roots: list[Node], window: int) -> Tensor:
        """Return the target's last hidden states before each root, as [root, window, hidden].

        A text that is shorter than the window repeats its first state.
        """
        spans = []
        for root in roots:
            for offset in range(-window, 0):
                position = max(root.seq.computed + offset, 0)
                spans.append((root.seq, position, position + 1))
        states = self._ctx.target.spec.last_hidden_state(self._ctx.cache.features(*spans))
        return states.float().unflatten(0, (len(roots), window))
