"""Runs the EAGLE-3 head on a draft tree's nodes, one depth at a time."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from serving.core.sequence import SequenceState
from serving.core.tree import Node
from serving.ops.base import AttentionMetadata
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.cost_model import Work
from serving.spec_decode.proposer import Proposal
from serving.spec_decode.proposers.draft_slots import DraftSlots
from serving.spec_decode.proposers.eagle3 import Eagle3Proposer, Head, HeadInput
from serving.spec_decode.proposers.top_tokens import TopTokens, scratch_slots

NODES_PER_DEPTH = 3  # of one sequence, under the default policy
# The head runs past the root only if the chosen nodes' weight times uncertainty adds up to this.
WORTH_A_PASS = 0.25


class Eagle3TreeProposer(Eagle3Proposer):
    """Continues any node whose parent it has run, whichever proposer that node came from."""

    def __init__(self, ctx: ProposerContext) -> None:
        config = ctx.config
        if config.policy == "merged":
            slots = NODES_PER_DEPTH * (config.head_depth - 1)
        else:
            slots = scratch_slots(config)
        super().__init__(ctx, slots)
        self._ctx = ctx
        self._slots = DraftSlots(slots, first=1)
        self._top_tokens = TopTokens(config)
        self._states: dict[Node | None, Tensor] = {}  # the head's output at this step's nodes

    def release(self, seq: SequenceState) -> None:
        super().release(seq)
        self._slots.release(seq)

    def select(self, nodes: Sequence[Node], uncertainty: Callable[[Node], float]) -> Sequence[Node]:
        """Choose every root. Deeper, choose each sequence's likeliest nodes, unless the cheaper
        proposers are so sure of what follows them that a pass of the head would not pay."""
        depth = nodes[0].depth
        if depth == 0:
            return nodes
        if depth >= self._depth:
            return []
        by_seq: dict[SequenceState, list[Node]] = {}
        for node in sorted(self._continuable(nodes), key=lambda node: -node.weight):
            by_seq.setdefault(node.seq, []).append(node)
        chosen = [node for own in by_seq.values() for node in own[:NODES_PER_DEPTH]]
        expected_gain = sum(node.weight * uncertainty(node) for node in chosen)
        return chosen if expected_gain >= WORTH_A_PASS else []

    def propose(self, nodes: Sequence[Node]) -> list[Proposal | None]:
        head = self._head
        assert head is not None
        started_at = self._ctx.clock()
        if nodes[0].depth == 0:
            self._states.clear()
            run = list(nodes)
            rows = self._missing_rows(head, [node.seq for node in nodes])
            for node in nodes:
                self._slots.open(node.seq, node.seq.pages, len(node.seq.tokens))
            row_seqs = [
                node.seq
                for node, segment in zip(nodes, rows.segments, strict=True)
                for _ in range(segment.count)
            ]
            last_rows = [end - 1 for end in accumulate(each.count for each in rows.segments)]
            outputs = self._run(head, rows, row_seqs)[last_rows]
        else:
            run, segments = self._slots.place(self._continuable(nodes))
            if not run:
                return [None] * len(nodes)
            embeddings = self._embed(head, [node.token for node in run])
            states = torch.stack([self._states[node.parent] for node in run])
            rows = HeadInput(embeddings, states, segments)
            outputs = self._run(head, rows, [node.seq for node in run]).clone()
        hidden = self._target.spec.hidden_size
        states, logits = outputs[:, :hidden], outputs[:, hidden:]
        self._states.update(zip(run, states, strict=True))
        proposals = self._top_tokens(nodes, run, logits, states, head.token_ids.cpu().numpy())
        self.time_pass(self._ctx.clock() - started_at, self._ctx.costs.seconds(Work(len(run))))
        return proposals

    def _continuable(self, nodes: Sequence[Node]) -> list[Node]:
        return [node for node in nodes if node.parent in self._states]

    def _run(self, head: Head, rows: HeadInput, seqs: Sequence[SequenceState]) -> Tensor:
        """Return each row's new state and logits, side by side. `seqs` has each row's sequence."""
        adapters = self._adapters(head, seqs)
        hidden = self._target.spec.hidden_size

        def layer(inputs: Tensor, metadata: AttentionMetadata) -> Tensor:
            embeddings, states = inputs[:, :hidden].contiguous(), inputs[:, hidden:].contiguous()
            qkv, states = head.qkv(embeddings, states)
            attended = self._kv.attend(0, qkv, metadata)
            states = head.after_attention(states, attended, adapters)
            return torch.cat([states, head.logits(states)], 1)

        inputs = torch.cat([rows.embeddings, rows.states], 1)
        metadata = self._kv.build_metadata(rows.segments)
        if adapters is not None:  # they differ from pass to pass, so no recording would do
            return layer(inputs, metadata)
        return self._kv.run(layer, inputs, metadata)
