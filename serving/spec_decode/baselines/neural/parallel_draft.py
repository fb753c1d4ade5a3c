"""Drafts on a second thread while the target verifies (PEARL, DuoDecoding)."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from torch import Tensor

from conf.schema import EngineConfig
from serving.core.batch import ForwardBatch, Segment
from serving.core.noise import SamplingNoise
from serving.core.sequence import SequenceState
from serving.core.tree import Node
from serving.distributed.executor import TensorParallelExecutor
from serving.ops.select import select_backend
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.proposer import Proposal
from serving.spec_decode.proposers.draft_model import (
    DraftModelProposer,
    DraftSequence,
    LoadedDraftModel,
)
from serving.spec_decode.proposers.token_trie import (
    CANDIDATE_PIECES,
    CONTINUATION_PROB,
    PieceProbs,
    top_pieces,
)

LEAST = 2  # pieces in a sequence, however quick the target is
RIVAL = 0.4  # of the likeliest first piece's chance, from which another gets a sequence too


@dataclass
class Bet:
    """That the target accepts all that it was offered, and then says how a sequence starts."""

    draft_seq: DraftSequence
    length: int  # of the job's tokens when it was made
    offered: list[int]
    sequences: list[list[int]] = field(default_factory=list)  # of pieces
    parents: list[int] = field(default_factory=list)


class ParallelDraftProposer(DraftModelProposer):
    """After a bet is won, the rest of its sequence is offered at once (post-verify). After one is
    lost nothing is, so the target checks only the first token of the next (pre-verify). Drafting
    lasts as long as the target's pass, up to `depth` pieces in all."""

    def __init__(self, ctx: ProposerContext) -> None:
        backend, config = ctx.target.backend, replace(ctx.config, layer_groups=(1,))
        if config.device == "cpu" and backend.device.type != "cpu":
            assert ctx.drafter_spec.small is not None
            backend = select_backend(EngineConfig("cpu"), ctx.drafter_spec.small.spec.head_dim)
        super().__init__(replace(ctx, config=config), TensorParallelExecutor(backend))
        self._draft_slots, self._thread = (
            2 * config.depth + LEAST * config.width,
            ThreadPoolExecutor(1),
        )
        self._draft_positions = 2 * config.depth + LEAST
        self._bets: dict[SequenceState, Bet] = {}
        self._work: Future[None] | None = None
        self._hurry = threading.Event()

    def swap(self, prepared: LoadedDraftModel, version: int | None) -> None:
        self._settle()
        super().swap(prepared, version)

    def erase(self, tenant: str) -> None:
        self._settle()
        super().erase(tenant)

    def release(self, seq: SequenceState) -> None:
        if seq in self._draft_seqs:
            self._settle()
        self._bets.pop(seq, None)
        super().release(seq)

    def propose(self, nodes: Sequence[Node]) -> list[Proposal | None]:
        if nodes[0].depth == 0:
            self._settle()
            won = {node.seq: self._winnings(node.seq) for node in nodes}
            self._bets = {
                seq: Bet(self._draft_seqs[seq], len(seq.tokens), offered)
                for seq, offered in won.items()
                if self._draft_positions <= self._context // 2 and self._catch_up(seq)
            }
            self._work = self._thread.submit(self._draft_ahead, dict(self._bets))
        return [self._proposal(node) for node in nodes]

    def _proposal(self, node: Node) -> Proposal | None:
        offered = bet.offered if (bet := self._bets.get(node.seq)) else []
        on_chain = node.depth < len(offered) and [*node.branch] == offered[: node.depth]
        return Proposal({offered[node.depth]: CONTINUATION_PROB}, node.depth) if on_chain else None

    def _settle(self) -> None:
        work, self._work = self._work, None
        if work:
            self._hurry.set()
            try:
                work.result()
            finally:
                self._hurry.clear()

    def _winnings(self, seq: SequenceState) -> list[int]:
        for sequence in bet.sequences if (bet := self._bets.get(seq)) else ():
            tokens = [int(self._vocab_mapper.direct[piece]) for piece in sequence]
            if bet and seq.tokens[bet.length :] == [*bet.offered, tokens[0]]:
                return tokens[1 : [*tokens, -1].index(-1)][: self._config.depth]
        return []

    def _draft_ahead(self, bets: dict[SequenceState, Bet]) -> None:
        """It reads no job's tokens, which the engine is adding to."""
        if not bets:
            return
        runs = []
        for bet in bets.values():
            missing = bet.draft_seq.tokens[bet.draft_seq.computed :]
            runs.append(
                (
                    bet.draft_seq,
                    bet.draft_seq.computed,
                    missing + self._vocab_mapper.translate(bet.offered),
                )
            )
        for (seq, bet), row in zip(bets.items(), self._forward(runs, 1)[0], strict=True):
            step = self._step(seq, bet, row, 0)
            rivals = [piece for piece in step if step[piece] >= RIVAL * max(step.values())]
            firsts = dict.fromkeys([next(iter(step)), *rivals])
            bet.sequences = [[piece] for piece in firsts][: self._config.width]
        self._commit(bet.draft_seq for bet in bets.values())
        for drafted in range(1, self._config.depth):
            if drafted >= LEAST and self._hurry.is_set():
                return
            most = self._config.depth
            going = {
                j: b for j, b in bets.items() if drafted < max(most // len(b.sequences), LEAST)
            }
            self._lengthen(going, drafted)

    def _lengthen(self, bets: dict[SequenceState, Bet], drafted: int) -> None:
        segments, rows = [], [(j, b, each) for j, b in bets.items() for each in b.sequences]
        for bet in bets.values():
            trunk, count = len(bet.draft_seq.tokens) + len(bet.offered), len(bet.sequences)
            start = trunk + len(bet.parents)
            bet.parents += range(start - count, start) if bet.parents else [trunk - 1] * count
            segments.append(Segment(bet.draft_seq.pages, start, count, trunk, bet.parents))
        if rows:
            pieces = [sequence[-1] for _, _, sequence in rows]
            logits, _ = self._loaded.model.forward(
                ForwardBatch(pieces, segments, range(len(rows))), self.groups[1]
            )
            for (seq, bet, sequence), row in zip(rows, logits, strict=True):
                sequence.append(next(iter(self._step(seq, bet, row, drafted))))

    def _step(self, seq: SequenceState, bet: Bet, logits: Tensor, drafted: int) -> PieceProbs:
        probs, pieces = logits.softmax(0).nan_to_num_(0).topk(min(CANDIDATE_PIECES, len(logits)))
        noise = seq.sampling.temperature, seq.sampling.seed, bet.length + len(bet.offered) + drafted
        return top_pieces(
            pieces.cpu().numpy(), probs.cpu().numpy(), self._vocab_mapper, SamplingNoise(*noise)
        )
