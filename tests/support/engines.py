"""Engines in this process, and scripted drafters for them."""

import itertools
import string
from dataclasses import dataclass, replace

import torch

from conf.schema import DraftConfig, EngineConfig
from serving.core.request import Request
from serving.core.sampling_params import SamplingParams
from serving.core.sequence import SequenceState
from serving.llm import LLM, join_outputs
from serving.models.draft.drafter import DrafterWeights
from serving.models.draft.eagle3 import head_shapes
from serving.ops.select import usable_cores
from serving.sampling.grammar import GrammarCompiler
from serving.spec_decode.cost_model import CostModel, Work
from serving.spec_decode.proposer import Proposal, Proposer
from serving.tokenizer.detokenizer import IncrementalDetokenizer
from tests.support.models import tokenizer_of

IDS = map(str, itertools.count())
# For a tiny model: an end token, and then one for each character.
GRAMMARS = GrammarCompiler(tokenizer_of(["</s>", *string.printable]), 101, [0])


def spell(tokens):
    return "".join(f"<{token}>" for token in tokens)


@dataclass
class Reply:
    """The parts of an output that must be the same however it was generated."""

    tokens: list
    text: str = ""
    logprobs: tuple = ()
    finish: str | None = None

    @classmethod
    def of(cls, output):
        return cls(output.tokens, output.text, tuple(output.logprobs), output.finish)


def sequence_of(request):
    return SequenceState(request, IncrementalDetokenizer.for_request(request, spell))


class CheckedLLM(LLM):
    """Keeps its traces and streamed chunks, and checks after each run that no page has leaked
    and no proposer has failed.

    Unless it is given a clock, time is simulated: a pass takes what the cost model says, and all
    else takes none. So what the tuner does is the same on any machine.
    """

    def __init__(
        self,
        checkpoint,
        decode=spell,
        draft=None,
        int8=False,
        on=None,
        drafter_spec=None,
        grammars=None,
        corpora=(),
        costs=None,
        clock=None,
        **settings,
    ):
        """`on` is a target that is already loaded, and `settings` are keys of EngineConfig."""
        defaults = {"cache_tokens": 2048, "threads": min(usable_cores(), 2), "stream_ms": 0}
        self.traces = []
        self.chunks = []
        self.may_fail = False  # whether a proposer may
        self.simulated_seconds = 0.0
        super().__init__(
            checkpoint,
            EngineConfig(**defaults | settings),
            draft or DraftConfig(tune=False, max_rows=16),
            int8=int8,
            target=on,
            drafter_spec=drafter_spec,
            decode=decode,
            grammars=grammars,
            corpora=corpora,
            on_trace=lambda *trace: self.traces.append(trace),
            costs=costs or CostModel([1, 8, 48], [0.001, 0.0012, 0.004]),
            clock=clock or (lambda: self.simulated_seconds),
        )
        if clock is None:
            self._simulate_pass_times()

    def _simulate_pass_times(self):
        speculator = self.engine.speculator
        time_pass = speculator.time_pass

        def advance_the_clock(step, rows, started_at):
            self.simulated_seconds += speculator.costs.seconds(Work.of(rows))
            time_pass(step, rows, started_at)

        speculator.time_pass = advance_the_clock

    def use(self, *proposers):
        """Draft with these alone."""
        self.engine.speculator.proposers = proposers

    def run(self, *requests, between_steps=lambda: None):
        outputs = []
        for new in self.steps(*requests):
            outputs += new
            between_steps()
        self.chunks = [output.text for output in outputs]
        block_manager = self.engine.cache.block_manager
        assert block_manager.available == block_manager.size, "a page leaked"
        assert self.may_fail or not self.engine.speculator.set_aside, "a proposer failed"
        return [Reply.of(output) for output in join_outputs(requests, outputs)]

    def plain(self, request):
        """Answer with no speculation, no learning and no cached prefix."""
        return self.run(replace(request, speculate=False, learn=False, cache_salt=next(IDS)))[0]

    def counted(self, *requests):
        """Return the replies, and what they added to the engine's counts."""
        before = self.engine.counts.copy()
        return self.run(*requests), self.engine.counts - before


def ask(prompt, max_tokens=16, *, learn=False, stream=True, tenant="default", **sampling):
    id_ = next(IDS)
    settings = SamplingParams(max_tokens, **sampling)
    return Request(
        id_, list(prompt), settings, stream, learn=learn, tenant=tenant, conversation=int(id_)
    )


class Oracle(Proposer):
    """Proposes the next `depth` tokens of each request's script, after a decoy if asked."""

    name = "oracle"

    def __init__(self, scripts, depth, shift=0, decoy=False):
        self.scripts = scripts  # by request id
        self.depth = depth  # one for all, or by request id
        self.shift = shift  # not 0: every proposal is wrong
        self.decoy = decoy

    def propose(self, nodes):
        return [self._proposal(node) for node in nodes]

    def _proposal(self, node):
        script = self.scripts[node.seq.request.id]
        at = node.seq.generated + node.depth
        depth = self.depth[node.seq.request.id] if isinstance(self.depth, dict) else self.depth
        if node.depth >= depth or at >= len(script):
            return None
        token = script[at] ^ self.shift
        return Proposal({token ^ 1: 0.55, token: 0.44} if self.decoy else {token: 0.99})


def random_head(checkpoint, seed=0, vocabulary=50, intermediate_size=96):
    torch.manual_seed(seed)
    shapes = head_shapes(checkpoint.spec, vocabulary, intermediate_size)
    tensors = {name: torch.randn(shape) * 0.2 for name, shape in shapes.items()}
    for tensor in tensors.values():
        if tensor.ndim == 1:  # a norm's weights
            tensor += 1
    tensors["d2t"] = torch.arange(vocabulary)  # the even ids
    return tensors


def drafter_of(checkpoint, tensors):
    return DrafterWeights.of(tensors, checkpoint.fingerprint)
