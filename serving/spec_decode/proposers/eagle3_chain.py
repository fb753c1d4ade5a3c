"""Runs the EAGLE-3 head on a GPU before the host knows what was accepted, so a step waits once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from serving.core.batch import Segment
from serving.core.noise import seed_key
from serving.core.sequence import SequenceState
from serving.core.tree import Node, Tree
from serving.ops.cuda.backend import CudaBackend
from serving.ops.cuda.noise import perturb
from serving.ops.cuda.transfer import Download
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.proposer import MAX_CHILDREN, MIN_PROB, Proposal
from serving.spec_decode.proposers.eagle3 import Eagle3Proposer, Head


@dataclass(frozen=True)
class Chain:
    """One sequence's view of a batch of drafted chains."""

    index: int
    length: int  # the sequence's tokens before the pass
    new_tokens: Download  # [sequence]: how many the pass gave it
    tokens: Download  # [sequence, depth, child]; the child that the chain follows comes first
    probs: Download


class Eagle3ChainProposer(Eagle3Proposer):
    """Has the device find each accepted path itself, and draft one chain from the end of it.

    The chain has a few alternatives at each depth. The next step's `propose` only reads it.
    """

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx, scratch_slots=ctx.config.max_rows + ctx.config.head_depth)
        assert isinstance(ctx.target.backend, CudaBackend)
        self._backend = ctx.target.backend
        self._chains: dict[SequenceState, Chain] = {}

    def release(self, seq: SequenceState) -> None:
        super().release(seq)
        self._chains.pop(seq, None)

    def propose(self, nodes: Sequence[Node]) -> list[Proposal | None]:
        return [self._proposal(node) for node in nodes]

    def anticipate(self, first_rows: Mapping[Tree, int], drawn: Tensor, features: Tensor) -> None:
        head = self._head
        assert head is not None
        seqs = [tree.seq for tree in first_rows]
        self._store(head, self._missing_rows(head, seqs))

        paths = self._accepted_paths(first_rows, drawn)
        longest = paths.shape[1]
        new_tokens = 1 + (paths[:, 1:] != paths[:, :-1]).sum(1)
        # Every path is run at the longest length. The rows past the end of a shorter one are junk,
        # and are overwritten before they are read.
        rows = paths.flatten()
        states = self._fuse(head, features.index_select(0, rows))
        qkv, states = head.qkv(self._embed(head, drawn.gather(0, rows)), states)
        attended = self._kv.attend(0, qkv, self._kv.build_metadata(_segments(seqs, 0, longest)))
        last = torch.arange(len(seqs), device=self._backend.device) * longest + new_tokens - 1
        states, attended = states.index_select(0, last), attended.index_select(0, last)

        tokens, probs = self._draft_chains(head, seqs, states, attended, new_tokens, longest)
        results = [self._backend.download(each) for each in (new_tokens, tokens, probs)]
        self._chains = {seq: Chain(i, len(seq.tokens), *results) for i, seq in enumerate(seqs)}

    def _accepted_paths(self, first_rows: Mapping[Tree, int], drawn: Tensor) -> Tensor:
        """Find the rows that verification will visit, as [sequence, depth].

        A path that ends early repeats its last row.
        """
        upload = self._backend.upload
        edges = []
        for tree, first in first_rows.items():
            for row in range(1, len(tree.rows)):
                edges += [first + tree.parents[row], first + row, tree.rows[row].token]
        parent, child, token = upload(edges).view(-1, 3).unbind(1)
        # Each row leads to its accepted child, or else to itself. Rejected edges go to a spare row.
        spare_row = len(drawn)
        is_accepted = drawn.gather(0, parent) == token
        next_row = torch.arange(spare_row + 1, device=drawn.device)
        next_row.scatter_(0, torch.where(is_accepted, parent, spare_row), child)
        paths = [upload(list(first_rows.values()))]
        for _ in range(max(node.depth for tree in first_rows for node in tree.rows)):
            paths.append(next_row.gather(0, paths[-1]))
        return torch.stack(paths, 1)

    def _draft_chains(
        self,
        head: Head,
        seqs: Sequence[SequenceState],
        states: Tensor,
        attended: Tensor,
        new_tokens: Tensor,
        longest: int,
    ) -> tuple[Tensor, Tensor]:
        """Draft from each path's last row. Return tokens and probabilities, as `Chain` has them."""
        backend = self._backend
        adapters = self._adapters(head, seqs)
        seeds = backend.upload([seed_key(seq.sampling.seed) for seq in seqs])
        temperature = backend.send(torch.tensor([seq.sampling.temperature for seq in seqs]))
        positions = backend.upload([len(seq.tokens) for seq in seqs]) + new_tokens
        tokens: list[Tensor] = []
        probs: list[Tensor] = []
        for depth in range(self._depth):
            if depth > 0:
                metadata = self._kv.build_metadata(_segments(seqs, longest + depth - 1, 1))
                metadata.rewind(longest - new_tokens)
                qkv, states = head.qkv(self._embed(head, tokens[-1][:, 0]), states)
                attended = self._kv.attend(0, qkv, metadata)
            states = head.after_attention(states, attended, adapters)
            logits = head.logits(states)
            scores = perturb(logits, seeds, positions + depth, temperature, head.token_ids)
            best = scores.topk(min(MAX_CHILDREN, len(head.token_ids))).indices
            tokens.append(head.token_ids.take(best))
            probs.append(logits.softmax(1).gather(1, best))
        return torch.stack(tokens, 1), torch.stack(probs, 1)

    def _proposal(self, node: Node) -> Proposal | None:
        chain = self._chains.get(node.seq)
        if chain is None or node.depth >= self._depth:
            return None
        if chain.length + chain.new_tokens.array[chain.index] != len(node.seq.tokens):
            return None  # stale: there has been a step without the head since
        tokens = chain.tokens.array[chain.index].tolist()
        if node.branch != tuple(children[0] for children in tokens[: node.depth]):
            return None
        probs = chain.probs.array[chain.index, node.depth].tolist()
        pairs = zip(tokens[node.depth], probs, strict=True)
        likely = {token: prob for token, prob in pairs if prob > MIN_PROB}
        # At the root, an empty proposal counts as a miss.
        return Proposal(likely, node.depth) if likely or node.depth == 0 else None


def _segments(seqs: Sequence[SequenceState], offset: int, count: int) -> list[Segment]:
    """Lay out `count` rows for each sequence, from `offset` past its newest token."""
    segments = []
    for seq in seqs:
        start = len(seq.tokens) + offset
        segments.append(Segment(seq.pages, start, count, trunk=start + count, first=1))
    return segments
