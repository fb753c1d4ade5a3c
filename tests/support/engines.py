"""Engines in this process, and scripted drafters for them."""

import itertools
import string
from dataclasses import dataclass, replace

import torch

from conf.schema import DraftConfig, EngineConfig
from serving.core.request import Request, SamplingParams
from serving.engine.builder import build_engine
from serving.models.causal_lm import CausalLM
from serving.models.draft.drafter import DrafterSpec, DrafterWeights
from serving.models.draft.eagle3 import head_shapes
from serving.ops.select import select_backend, usable_cores
from serving.sampling.grammar import GrammarCompiler
from serving.spec_decode.proposer import Proposal, Proposer
from tests.support.models import tokenizer_of

IDS = map(str, itertools.count())
# For a tiny model: an end token, and then one for each character.
GRAMMARS = GrammarCompiler(tokenizer_of(["</s>", *string.printable]), 101, [0])


def spell(tokens):
    return "".join(f"<{token}>" for token in tokens)


@dataclass
class Reply:
    tokens: list
    text: str = ""
    logprobs: tuple = ()
    finish: str | None = None


class CheckedLLM:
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
        **settings,
    ):
        config = EngineConfig(
            **{
                "cache_tokens": 2048,
                "backend": "auto",
                "threads": min(usable_cores(), 2),
                "stream_ms": 0,
                **settings,
            }
        )
        target = on or CausalLM(checkpoint, select_backend(config, 16), int8=int8)
        self.checkpoint, self.traces, self.chunks = checkpoint, [], []
        self.drafter_spec = drafter_spec or DrafterSpec(checkpoint)
        draft = draft or DraftConfig(tune=False, max_rows=16)
        sink = lambda *trace: self.traces.append(trace)  # noqa: E731
        self.core = build_engine(
            target,
            self.drafter_spec,
            decode,
            config,
            draft,
            sink,
            grammars,
            corpora=corpora,
            costs=costs,
        )
        self.engine = self.core.engine

    def use(self, *sources):
        self.engine.speculator.proposers = sources

    def swap(self, drafter, version=1):
        self.core.swap(self.core.learned.prepare(drafter), version)

    def run(self, *requests, between_steps=lambda: None):
        replies = {request.id: Reply([]) for request in requests}
        self.chunks = []
        for request in requests:
            self.engine.add(self.engine.prepare(request))
        while self.engine.seqs:
            for event in self.engine.step():
                reply = replies[event.id]
                reply.tokens += event.tokens
                reply.text += event.text
                reply.logprobs += tuple(event.logprobs)
                reply.finish = event.finish
                self.chunks.append(event.text)
            between_steps()
        assert self.engine.cache.block_manager.available == self.engine.cache.block_manager.size, (
            "a page leaked"
        )
        return list(replies.values())

    def plain(self, request):
        return self.run(replace(request, speculate=False, learn=False, cache_salt=next(IDS)))[0]

    def counted(self, *requests):
        """The replies, and what they added to the engine's counts."""
        before = self.engine.counts.copy()
        return self.run(*requests), self.engine.counts - before


def ask(prompt, max_tokens=16, *, learn=False, stream=True, tenant="default", **sampling):
    id_ = next(IDS)
    settings = SamplingParams(max_tokens, **sampling)
    return Request(id_, list(prompt), settings, stream, True, learn, tenant, conversation=int(id_))


class Oracle(Proposer):
    """Proposes the next `depth` tokens of each request's script, after a decoy if asked."""

    name = "oracle"

    def __init__(self, scripts, depth, shift=0, decoy=False):
        self.scripts, self.depth, self.shift, self.decoy = scripts, depth, shift, decoy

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
    tensors = {name: torch.randn(shape) * 0.2 + (len(shape) == 1) for name, shape in shapes.items()}
    tensors["d2t"] = torch.arange(vocabulary)  # the even ids
    return tensors


def drafter_of(checkpoint, tensors):
    return DrafterWeights.of(tensors, checkpoint.fingerprint)
