"""Drafts with a head that keeps no cache."""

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
    name = "head"

    def __init__(self, ctx: ProposerContext) -> None:
        self._ctx, self._top_tokens = ctx, TopTokens(ctx.config)
        self._head: LightHead | None = None
        self._carries: dict[Node | None, Tensor] = {}  # of this step

    @property
    def ready(self) -> bool:
        return self._head is not None

    def prepare(self, drafter: DrafterWeights | None) -> LightHead | None:
        if drafter is None:
            return None
        drafter_spec, target = self._ctx.drafter_spec, self._ctx.target
        tensors = {
            name: t.to(target.backend.device) for name, t in drafter_spec.open(drafter).items()
        }
        return light_head_class(drafter_spec.head)(
            tensors, target.spec, target.backend.linears(int8=True)
        )

    def swap(self, prepared: LightHead | None, version: int | None) -> None:
        self._head, self.version = prepared, version

    def propose(self, nodes: Sequence[Node]) -> list[Proposal | None]:
        head = self._head
        assert head is not None
        if nodes[0].depth == 0:
            self._carries.clear()
        found: dict[Node, Proposal | None] = {}
        for depth in sorted({node.depth for node in nodes if node.depth < DEPTH}):
            run = [
                n for n in nodes if n.depth == depth and (not depth or n.parent in self._carries)
            ]
            if run:
                embeddings = self._ctx.target.embed([node.token for node in run])
                carries, states = head.step(self._carried(head, run), embeddings, depth)
                self._carries.update(zip(run, carries, strict=True))
                ids = head.token_ids.cpu().numpy()
                found |= zip(
                    run, self._top_tokens(run, run, head.logits(states), states, ids), strict=True
                )
        return [found.get(node) for node in nodes]

    def _carried(self, head: LightHead, nodes: list[Node]) -> Tensor:
        if nodes[0].depth:
            return torch.stack([self._carries[node.parent] for node in nodes])
        places = [
            (n.seq, max(n.seq.computed + i, 0)) for n in nodes for i in range(-head.window, 0)
        ]
        features = self._ctx.cache.features(*((seq, at, at + 1) for seq, at in places))
        states = self._ctx.target.spec.last_hidden_state(features).float()
        return head.start(states.unflatten(0, (len(nodes), -1)))
