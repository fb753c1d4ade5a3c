"""The engine in this process, with no Ray, HTTP or stores: for scripts, benchmarks and tests.

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
(output,) = llm.generate("The capital of France is", SamplingParams(max_tokens=8))
print(output.text)
"""

import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from conf.schema import DraftConfig, EngineConfig
from serving.core.outputs import RequestOutput
from serving.core.request import Request
from serving.core.sampling_params import SamplingParams
from serving.engine.builder import TraceSink, build_engine
from serving.models.causal_lm import CausalLM
from serving.models.draft.drafter import DrafterSpec, DrafterWeights
from serving.models.loader.checkpoint import Checkpoint
from serving.models.loader.loading import open_checkpoint
from serving.ops.select import select_backend
from serving.sampling.grammar import GrammarCompiler
from serving.spec_decode.context import Corpus
from serving.spec_decode.cost_model import Clock, CostModel
from serving.tokenizer.detokenizer import Decode
from serving.tokenizer.tokenizer import Tokenizer

Prompt = str | list[int]


class LLM:
    """Generates on the caller's thread. The suffix indexes, the token table and the tuner learn
    from every request, as in a server, but nothing is trained or saved."""

    def __init__(
        self,
        model: str | Checkpoint,
        config: EngineConfig | None = None,
        draft: DraftConfig | None = None,
        *,
        int8: bool = False,
        int4: bool = False,
        target: CausalLM | None = None,
        drafter_spec: DrafterSpec | None = None,
        decode: Decode | None = None,
        grammars: GrammarCompiler | None = None,
        corpora: Sequence[Corpus] = (),
        on_trace: TraceSink | None = None,
        costs: CostModel | None = None,
        clock: Clock = time.perf_counter,
    ) -> None:
        """Load a model, given as a hub name, a folder, a GGUF file or an opened checkpoint.

        `int8` or `int4` rounds a 16-bit model, as the config key `weights` does.
        `target` is the model already loaded, so that several engines can share its weights.
        `decode` stands in for a tokenizer that the checkpoint lacks. The other arguments are as
        for `build_engine`.
        """
        config = config or EngineConfig()
        self.checkpoint = open_checkpoint(model) if isinstance(model, str) else model
        if int4 or int8:
            self.checkpoint = self.checkpoint.with_precision("int4" if int4 else "int8")
        self.drafter_spec = drafter_spec or DrafterSpec(self.checkpoint)
        spec = self.checkpoint.spec
        if decode is None:
            decode = self.tokenizer.decode
            serialised = self.tokenizer.serialise()
            grammars = grammars or GrammarCompiler(serialised, spec.vocab_size, sorted(self.eos))
        self.core = build_engine(
            target or CausalLM(self.checkpoint, select_backend(config, spec.head_dim), int8),
            config,
            draft or DraftConfig(),
            drafter_spec=self.drafter_spec,
            decode=decode,
            on_trace=on_trace,
            grammars=grammars,
            corpora=corpora,
            costs=costs,
            clock=clock,
        )
        self.engine = self.core.engine

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.checkpoint.load_tokenizer()

    @cached_property
    def eos(self) -> frozenset[int]:
        return self.checkpoint.end_tokens(self.tokenizer.eos)

    def generate(
        self, prompts: str | Sequence[Prompt], sampling: SamplingParams | None = None
    ) -> list[RequestOutput]:
        """Continue each prompt, given as text or as tokens, as /v1/completions would."""
        sampling = sampling or SamplingParams()
        sampling = replace(sampling, stop_tokens=sampling.stop_tokens | self.eos)
        requests = []
        for prompt in [prompts] if isinstance(prompts, str) else prompts:
            tokens = self.tokenizer.encode(prompt, True) if isinstance(prompt, str) else prompt
            requests.append(Request(uuid.uuid4().hex, tokens, sampling, continues_prompt=True))
        return self.run(*requests)

    def run(self, *requests: Request) -> list[RequestOutput]:
        """Serve the requests together, and return each one's whole output."""
        chunks = [output for outputs in self.steps(*requests) for output in outputs]
        return join_outputs(requests, chunks)

    def steps(self, *requests: Request) -> Iterator[list[RequestOutput]]:
        """Serve the requests together, and yield the new outputs after each step."""
        seqs = [self.engine.prepare(request) for request in requests]  # all are checked first
        for seq in seqs:
            self.engine.add(seq)
        while self.engine.seqs:
            yield self.engine.step()

    def swap(self, drafter: DrafterWeights | None, version: int | None = 1) -> None:
        """Draft with these trained weights from now on."""
        proposer = self.core.proposer_for(drafter)
        self.core.swap(proposer.prepare(drafter), version, proposer)


def join_outputs(
    requests: Sequence[Request], chunks: Sequence[RequestOutput]
) -> list[RequestOutput]:
    """Join streamed chunks into one output for each request."""
    by_id = defaultdict(list)
    for chunk in chunks:
        by_id[chunk.id].append(chunk)
    outputs = []
    for request in requests:
        own = by_id[request.id] or [RequestOutput(request.id)]
        outputs.append(
            replace(
                own[-1],
                tokens=[token for chunk in own for token in chunk.tokens],
                text="".join(chunk.text for chunk in own),
                logprobs=[each for chunk in own for each in chunk.logprobs],
                prompt_logprobs=own[0].prompt_logprobs,
            )
        )
    return outputs
