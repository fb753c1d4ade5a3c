"""Drafts with a sibling, in cascade with the proposers that cost nothing.

A pass of the sibling costs little more for a few tokens than for one. So it is run only where the
other proposers are unsure, and then covers both the tokens that it skipped and those that the
others expect next. Where it agrees with them, one pass serves several depths of the tree.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from serving.core.batch import PAGE_SIZE, ForwardBatch, Segment
from serving.core.sequence import SequenceState
from serving.core.tree import Branch, Node
from serving.kv_cache.block_manager import BlockManager
from serving.models.draft.drafter import DrafterWeights
from serving.models.draft.sibling.model import SiblingBuilder, SiblingModel
from serving.models.spec import ModelSpec
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.cost_model import Work
from serving.spec_decode.proposer import Proposal, Proposer, TrainedProposer
from serving.spec_decode.proposers.sibling_cache import SiblingSequence
from serving.spec_decode.proposers.top_tokens import TopTokens

MAX_PAGES = 1024
DRAFT_SLOTS = 32  # for one sequence in one step
PREFILL_TOKENS = 256  # for the whole batch in one step
VOTES = 8  # against 1 for each other proposer, before calibration

# A node's gain is its weight times the other proposers' uncertainty after it.
NODES_PER_DEPTH = 2  # of one sequence
MIN_NODE_GAIN = 0.12
# For each sequence, a pass must gain this much times its cost in plain passes of the target.
MIN_PASS_GAIN = 2.3
RETIMING_STEPS = 16  # after which it runs in any case, as its cost may have been overestimated
MIN_GUESS_PROB = 0.4  # that the others' guesses are right, for them to join a pass
MAX_GUESSES = 6  # after one node

# It reads only the end of a prompt. The rest gains little, as the suffix index copies from it.
PROMPT_WINDOWS = (64, 128, 256, 512, 1024)  # tokens
PROMPT_SHARE = 0.03  # of a usual reply's time in plain decoding, which reading the prompt may take
ASSUMED_COST = 0.2  # of its pass, in the target's, until one has been timed


def sibling_bytes(spec: ModelSpec) -> int:
    """Estimate a sibling's memory during a swap, when there are two of its layers and KV cache."""
    version = spec.active_weights() * 9 // 16 + 2 * spec.kv_size() * MAX_PAGES * PAGE_SIZE
    return 2 * version + 2 * spec.vocab_size * spec.hidden_size * (1 if spec.tied else 2)


@dataclass(frozen=True)
class LoadedSibling:
    model: SiblingModel
    block_manager: BlockManager


class SiblingProposer(TrainedProposer[LoadedSibling | None]):
    """Continues any node, whichever proposer it came from. It drafts before any training."""

    name = "sibling"

    def __init__(self, ctx: ProposerContext, guides: Sequence[Proposer]) -> None:
        """`guides` are the proposers whose guesses it runs ahead of being asked."""
        self._ctx = ctx
        self._guides = guides
        self._drafter_spec = ctx.drafter_spec.kinds[0]
        small = self._drafter_spec.small
        assert small is not None
        self._small = small
        self._pages = min(ctx.cache.block_manager.size * 5 // 4, MAX_PAGES)
        self._context = min(small.spec.context, self._pages * PAGE_SIZE)
        self._top_tokens = TopTokens(ctx.config)
        self._seqs: dict[SequenceState, SiblingSequence] = {}
        # Of this step, for each sequence that can be drafted for:
        self._proposals: dict[SequenceState, dict[Branch, Proposal]] = {}
        self._passes_before_step = 0
        self._steps_without_pass = 0
        self._loaded: LoadedSibling | None = None

    @cached_property
    def _builder(self) -> SiblingBuilder:
        target = self._ctx.target
        return SiblingBuilder(self._small, target.backend, target.spec.vocab_size, target.executor)

    @property
    def ready(self) -> bool:
        return self._loaded is not None

    def prepare(self, drafter: DrafterWeights | None) -> LoadedSibling:
        changes = self._drafter_spec.open(drafter) if drafter else {}
        model = self._builder.build(changes, self._pages, self._context)
        if self._ctx.target.backend.device.type == "cuda":  # the first pass captures its graphs
            model.forward(ForwardBatch([0], [Segment([0], 0, 1, 1)], [0]))
        shares_prefixes = self._ctx.cache.block_manager.shares_prefixes
        return LoadedSibling(model, BlockManager(self._pages, shares_prefixes))

    def swap(self, prepared: LoadedSibling | None, version: int | None) -> None:
        self._loaded, self.version = prepared, version
        self._seqs.clear()
        self._proposals.clear()

    def select(self, nodes: Sequence[Node], uncertainty: Callable[[Node], float]) -> Sequence[Node]:
        """Choose the nodes that it has already run, and any others that are worth a pass."""
        if nodes[0].depth == 0:
            self._start_step([node.seq for node in nodes])
        known = []
        gains: dict[Node, float] = {}
        counts = dict.fromkeys(self._proposals, 0)
        for node in nodes:  # within a sequence, the likeliest come first
            if node.seq not in self._proposals:
                continue
            if node.branch in self._proposals[node.seq]:
                known.append(node)
            elif counts[node.seq] < NODES_PER_DEPTH:
                gain = node.weight * uncertainty(node)
                if gain >= MIN_NODE_GAIN:
                    gains[node] = gain
                    counts[node.seq] += 1
        return [*known, *gains] if gains and self._is_worth_a_pass(gains) else known

    def propose(self, nodes: Sequence[Node]) -> list[Proposal | None]:
        new = [node for node in nodes if node.branch not in self._proposals[node.seq]]
        if new:
            self._run(new)
        return [self._proposals[node.seq].get(node.branch) for node in nodes]

    def release(self, seq: SequenceState) -> None:
        self._proposals.pop(seq, None)
        own = self._seqs.pop(seq, None)
        if own and self._loaded:
            self._loaded.block_manager.release(own)

    def erase(self, tenant: str) -> None:
        if self._loaded:
            self._loaded.block_manager.forget_prefixes()

    def _is_worth_a_pass(self, gains: dict[Node, float]) -> bool:
        if self.passes - self._passes_before_step >= self._ctx.config.model_depth:
            return False
        if self._steps_without_pass >= RETIMING_STEPS:
            return True
        costs, batch = self._ctx.costs, len(self._proposals)
        cost = self.relative_cost or 0
        cost *= costs.seconds(Work(len(gains))) / costs.seconds(Work(batch))
        return sum(gains.values()) >= MIN_PASS_GAIN * batch * cost

    def _start_step(self, seqs: Sequence[SequenceState]) -> None:
        """Bring the KV cache up to date, as far as one step's share of prefill allows."""
        loaded = self._loaded
        assert loaded is not None
        self._proposals.clear()
        self._passes_before_step = self.passes
        self._steps_without_pass += 1
        budget = PREFILL_TOKENS
        for seq in seqs:
            own = self._advance(loaded, seq)
            if own is None:
                continue
            started_at = self._ctx.clock()
            if own.missing > PAGE_SIZE and budget:
                tokens, segment = own.prefill(min(own.missing - 1, budget))
                loaded.model.forward(ForwardBatch(tokens, [segment], ()))
                budget -= len(tokens)
            self.prefill_cost.add(seq, self._ctx.clock() - started_at)
            loaded.block_manager.publish(own)
            if own.missing <= PAGE_SIZE:
                self._proposals[seq] = {}

    def _advance(self, loaded: LoadedSibling, seq: SequenceState) -> SiblingSequence | None:
        """Give a sequence its new tokens and room for a draft. Return None if there is none."""
        own = self._seqs.get(seq)
        if own and (moves := own.advance(seq)):
            loaded.model.move(moves)
        if own is None or len(own.tokens) + DRAFT_SLOTS > self._context:
            self.release(seq)
            own = self._seqs[seq] = SiblingSequence(seq, self._prompt_window(seq))
            loaded.block_manager.reuse_prefix(own)
        if not loaded.block_manager.reserve(own, len(own.tokens) + DRAFT_SLOTS):
            self.release(seq)
            return None
        return own

    def _prompt_window(self, seq: SequenceState) -> int:
        """Choose how many of a sequence's last tokens to read: as many as are cheap."""
        costs = self._ctx.costs
        budget = PROMPT_SHARE * self.prefill_cost.reply_tokens * costs.seconds(Work(1))
        cost = self.relative_cost or ASSUMED_COST
        cheap = [size for size in PROMPT_WINDOWS if cost * costs.seconds(Work(size)) <= budget]
        window = max(cheap, default=PROMPT_WINDOWS[0])
        # A prefix that the target had cached is a common one, so it is read once for many requests.
        if len(seq.tokens) <= min(seq.cached_tokens + window, PROMPT_WINDOWS[-1]):
            window = PROMPT_WINDOWS[-1]
        return min(window, self._context // 2)

    def _run(self, nodes: Sequence[Node]) -> None:
        """Make one pass over the nodes, their missing ancestors and their guessed descendants."""
        assert self._loaded is not None
        started_at = self._ctx.clock()
        by_seq: dict[SequenceState, list[Node]] = {}
        for node in nodes:
            by_seq.setdefault(node.seq, []).append(node)
        tokens: list[int] = []
        segments = []
        answered: dict[int, Node] = {}  # by row
        for seq, asked in by_seq.items():
            own = self._seqs[seq]
            wanted = {node.branch: node for node in [*asked, *self._guesses(asked[0])]}
            branches = _with_ancestors(wanted, own)[: DRAFT_SLOTS - own.draft_tokens]
            if not (branches or own.missing):
                continue
            new_tokens, segment = own.draft(branches)
            tokens += new_tokens
            segments.append(segment)
            for row, branch in enumerate([(), *branches], len(tokens) - len(branches) - 1):
                if branch in wanted:
                    answered[row] = wanted[branch]
        if not tokens:
            return
        logits = self._loaded.model.forward(ForwardBatch(tokens, segments, list(answered)))
        for node, row in zip(answered.values(), logits, strict=True):
            proposal = self._top_tokens.of(node, row, None, None)
            self._proposals[node.seq][node.branch] = replace(proposal, grade=0, votes=VOTES)
        self._steps_without_pass = 0
        self.time_pass(self._ctx.clock() - started_at, self._ctx.costs.seconds(Work(len(tokens))))

    def _guesses(self, node: Node) -> Iterator[Node]:
        """Yield the chain that the guides expect after a node, for as long as it is likely."""
        prob = 1.0
        for _ in range(MAX_GUESSES):
            misses: dict[int, float] = {}  # the chance that every guide is wrong about a token
            for guide in self._guides:
                (proposal,) = guide.propose([node])
                for token, own_prob in proposal.probs.items() if proposal else ():
                    misses[token] = misses.get(token, 1.0) * (1 - own_prob)
            if not misses:
                return
            token = min(misses, key=misses.__getitem__)
            prob *= 1 - misses[token]
            node = node.child(token, 1 - misses[token], self.name)
            if prob < MIN_GUESS_PROB or not node.can_expand:
                return
            yield node


def _with_ancestors(wanted: dict[Branch, Node], own: SiblingSequence) -> list[Branch]:
    """List the branches below the root that must be run for these nodes, parents first."""
    prefixes = (branch[:length] for branch in wanted for length in range(1, len(branch) + 1))
    return [branch for branch in dict.fromkeys(prefixes) if not own.has(branch)]
