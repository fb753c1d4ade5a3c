"""On a GPU: runs the head before the host knows what was accepted, so a step waits only once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from serving.core.batch import Segment
from serving.core.noise import seed_key
from serving.core.sequence import SequenceState
from serving.core.tree import Node, Tree
from serving.ops.cuda.backend import CudaBackend, Download
from serving.ops.cuda.noise import perturb
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.proposer import MAX_CHILDREN, Proposal
from serving.spec_decode.proposers.eagle3 import Eagle3Proposer


@dataclass(frozen=True)
class Chain:
    """One job's place in a batch of drafts."""

    index: int
    length: int  # the job's tokens before the pass
    gained: Download  # [job]
    tokens: Download  # [job, depth, child], the one that the chain follows first
    probs: Download


class Eagle3ChainProposer(Eagle3Proposer):
    """The device finds each job's accepted branch itself, and drafts one chain from its end, with
    a few alternatives at each depth. The next step's `propose` only reads the result."""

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
        head, backend = self._head, self._backend
        assert head is not None
        seqs = [tree.seq for tree in first_rows]
        _, qkv, segments = self._missing_rows(head, seqs)
        self._kv.store(0, qkv, self._kv.build_metadata(segments))

        path = self._accepted(first_rows, drawn)
        longest = path.shape[1]
        gained = 1 + (path[:, 1:] != path[:, :-1]).sum(1)
        # Rows past the end of a shorter branch are junk, and are overwritten before they are read.
        states = self._fuse(head, features.index_select(0, path.flatten()))
        qkv = head.qkv(self._target.embed(drawn.gather(0, path.flatten())), states)
        attended = self._kv.attend(0, qkv, self._kv.build_metadata(_runs(seqs, 0, longest)))
        last = torch.arange(len(seqs), device=backend.device) * longest + gained - 1
        adapters = self._adapters(head, seqs)
        states = head.after_attention(
            states.index_select(0, last), attended.index_select(0, last), adapters
        )

        seeds = backend.upload([seed_key(seq.sampling.seed) for seq in seqs])
        temperature = backend.send(torch.tensor([seq.sampling.temperature for seq in seqs]))
        position = backend.upload([len(seq.tokens) for seq in seqs]) + gained
        tokens: list[Tensor] = []
        probs: list[Tensor] = []
        for depth in range(self._depth):
            if depth:
                metadata = self._kv.build_metadata(_runs(seqs, longest + depth - 1, 1))
                metadata.rewind(longest - gained)
                qkv = head.qkv(self._target.embed(tokens[-1][:, 0]), states)
                states = head.after_attention(states, self._kv.attend(0, qkv, metadata), adapters)
            logits = head.logits(states)
            ranks = perturb(logits, seeds, position + depth, temperature, head.token_ids)
            best = ranks.topk(min(MAX_CHILDREN, len(head.token_ids))).indices
            tokens.append(head.token_ids.take(best))
            probs.append(logits.softmax(1).gather(1, best))
        results = map(backend.download, (gained, torch.stack(tokens, 1), torch.stack(probs, 1)))
        shared = tuple(results)
        self._chains = {seq: Chain(i, len(seq.tokens), *shared) for i, seq in enumerate(seqs)}

    def _accepted(self, first_rows: Mapping[Tree, int], drawn: Tensor) -> Tensor:
        """[job, depth]: the rows that verification will visit, with the last one repeated."""
        upload, rows = self._backend.upload, len(drawn)
        edges = [
            number
            for tree, first in first_rows.items()
            for row in range(1, len(tree.rows))
            for number in (first + tree.parents[row], first + row, tree.rows[row].token)
        ]
        parent, child, token = upload(edges).view(-1, 3).unbind(1)
        following = torch.arange(rows + 1, device=drawn.device)  # the spare one takes the misses
        following.scatter_(0, torch.where(drawn.gather(0, parent) == token, parent, rows), child)
        path = [upload(list(first_rows.values()))]
        for _ in range(max(node.depth for tree in first_rows for node in tree.rows)):
            path.append(following.gather(0, path[-1]))
        return torch.stack(path, 1)

    def _proposal(self, node: Node) -> Proposal | None:
        chain = self._chains.get(node.seq)
        if not chain or node.depth >= self._depth:
            return None
        if chain.length + chain.gained.array[chain.index] != len(node.seq.tokens):
            return None  # the head has sat out a step since
        tokens = chain.tokens.array[chain.index].tolist()
        if any(token != best for token, (best, *_) in zip(node.branch, tokens, strict=False)):
            return None
        probs = chain.probs.array[chain.index, node.depth].tolist()
        found = {t: c for t, c in zip(tokens[node.depth], probs, strict=True) if c > 0.002}
        return Proposal(found, node.depth) if found or not node.depth else None


def _runs(seqs: Sequence[SequenceState], offset: int, count: int) -> list[Segment]:
    """`count` rows for each job, from `offset` past its newest token."""
    starts = [len(seq.tokens) + offset for seq in seqs]
    return [
        Segment(seq.pages, start, count, start + count, first=1)
        for seq, start in zip(seqs, starts, strict=True)
    ]
