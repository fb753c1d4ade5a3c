"""Runs the EAGLE-3 head on a GPU before the host knows what was accepted, so a step waits once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from serving.core.batch import Segment
from serving.core.noise import seed_key
from serving.core.sequence import SequenceState
from serving.core.tree import Node, Tree
from serving.ops.base import AttentionMetadata
from serving.ops.cuda.backend import CudaBackend
from serving.ops.cuda.metadata import CudaAttentionMetadata
from serving.ops.cuda.noise import perturb
from serving.ops.cuda.transfer import Download
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.proposer import MAX_CHILDREN, MIN_PROB, Proposal
from serving.spec_decode.proposers.eagle3 import Eagle3Proposer, Head

PATHS, CHAINS = range(2)  # the kinds of CUDA graph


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
        self._hidden_size = ctx.target.spec.hidden_size
        self._chains: dict[SequenceState, Chain] = {}

    def swap(self, prepared: Head | None, version: int | None) -> None:
        super().swap(prepared, version)
        if prepared:  # of its own, as a graph cannot ask other ranks for the target's
            self._draft_embeddings = self._embed(prepared, prepared.token_ids).to(
                self._target.backend.dtype
            )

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
        inputs = torch.cat([self._embed(head, drawn.gather(0, rows)), states], 1)
        metadata = self._kv.build_metadata(_segments(seqs, 0, longest))
        attended = self._kv.run(partial(self._attend, head), inputs, metadata, PATHS)
        last = torch.arange(len(seqs), device=self._backend.device) * longest + new_tokens - 1
        last_rows = attended.index_select(0, last)

        tokens, probs = self._draft_chains(head, seqs, last_rows, new_tokens, longest)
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

    def _attend(self, head: Head, inputs: Tensor, metadata: AttentionMetadata) -> Tensor:
        """Run the layer as far as its attention. Return the states beside that result."""
        qkv, states = head.qkv(*_columns(inputs, self._hidden_size))
        return torch.cat([states, self._kv.attend(0, qkv, metadata)], 1)

    def _draft_chains(
        self,
        head: Head,
        seqs: Sequence[SequenceState],
        last_rows: Tensor,
        new_tokens: Tensor,
        longest: int,
    ) -> tuple[Tensor, Tensor]:
        """Draft from each path's last row. Return tokens and probabilities, as `Chain` has them."""
        backend = self._backend
        seeds = backend.upload([seed_key(seq.sampling.seed) for seq in seqs])
        positions = backend.upload([len(seq.tokens) for seq in seqs]) + new_tokens
        temperature = backend.send(torch.tensor([seq.sampling.temperature for seq in seqs]))
        # A graph has one input, so the integers travel as the bits of floats.
        keys = torch.stack([seeds, positions], 1).view(torch.float32)
        inputs = torch.cat([keys, temperature[:, None].float(), last_rows], 1)

        # Laid out at the chains' end, so that the page tables reach that far.
        metadata = self._kv.build_metadata(_segments(seqs, longest + self._depth - 2, 1))
        metadata.rewind(longest - new_tokens + self._depth - 1)
        adapters = self._adapters(head, seqs)
        chains = partial(self._run_chains, head, adapters)
        if adapters is None:
            outputs = self._kv.run(chains, inputs, metadata, CHAINS)
        else:  # they differ from step to step, so no graph would do
            outputs = chains(inputs, metadata)
        tokens, probs = outputs.unflatten(1, (self._depth, 2, -1)).unbind(2)
        return tokens.long(), probs.contiguous()

    def _run_chains(
        self, head: Head, adapters: Tensor | None, inputs: Tensor, metadata: CudaAttentionMetadata
    ) -> Tensor:
        """Run every depth on the device. Return the tokens and probabilities of each."""
        keys, temperature, states, attended = _columns(inputs, 4, 1, self._hidden_size)
        seeds, positions = (each.contiguous() for each in keys.view(torch.int64).unbind(1))
        outputs = []
        for depth in range(self._depth):
            states = head.after_attention(states, attended, adapters)
            logits = head.logits(states)
            scores = perturb(logits, seeds, positions + depth, temperature, head.token_ids)
            best = scores.topk(min(MAX_CHILDREN, len(head.token_ids))).indices
            outputs += [head.token_ids.take(best).float(), logits.softmax(1).gather(1, best)]
            if depth + 1 < self._depth:
                metadata.advance()
                embeddings = self._draft_embeddings.index_select(0, best[:, 0]).float()
                qkv, states = head.qkv(embeddings, states)
                attended = self._kv.attend(0, qkv, metadata)
        return torch.cat(outputs, 1)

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


def _columns(matrix: Tensor, *widths: int) -> list[Tensor]:
    """Split off blocks of columns of these widths, and then the rest, each as a new matrix."""
    blocks = matrix.split([*widths, matrix.shape[1] - sum(widths)], 1)
    return [block.clone(memory_format=torch.contiguous_format) for block in blocks]
