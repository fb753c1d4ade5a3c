"""What is needed to run a proposer along known text, with no engine stepping."""

import sys
from collections.abc import Sequence
from dataclasses import replace

from conf.schema import Config, DraftConfig
from datastore.records import Trace
from pipeline.bench.model import PLAIN
from serving.core.request import Request
from serving.core.sampling_params import SamplingParams
from serving.core.sequence import SequenceState
from serving.llm import LLM
from serving.models.causal_lm import CausalLM
from serving.models.draft.drafter import DrafterSpec
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.cost_model import CostModel
from serving.spec_decode.proposer import Proposal
from serving.tokenizer.detokenizer import IncrementalDetokenizer

UNLIMITED = SamplingParams(max_tokens=sys.maxsize)


def proposer_context(
    config: Config, draft: DraftConfig, drafter_spec: DrafterSpec, target: CausalLM
) -> ProposerContext:
    """Make the context that an engine would give its proposers, without measuring a cost curve."""
    llm = LLM(
        drafter_spec.target,
        config.engine,
        PLAIN,
        target=target,
        drafter_spec=drafter_spec,
        decode=_no_text,
        costs=CostModel([1], [1.0]),
    )
    return replace(llm.engine.speculator.policy.ctx, config=draft)


def make_sequence(prompt: list[int], reply: Sequence[int] = ()) -> SequenceState:
    request = Request("", prompt, UNLIMITED)
    seq = SequenceState(request, IncrementalDetokenizer.for_request(request, _no_text))
    seq.tokens += reply
    return seq


def started_sequence(trace: Trace) -> SequenceState:
    """Make a trace's sequence as it was after prefill, with its reply's first token."""
    return make_sequence(trace.prompt, [trace.tokens[trace.prompt_length]])


def finished_sequence(trace: Trace) -> SequenceState:
    return make_sequence(trace.prompt, trace.tokens[trace.prompt_length :])


def likeliest_token(proposal: Proposal | None) -> int | None:
    probs = proposal.probs if proposal else {}
    return max(probs, key=probs.__getitem__, default=None)


def _no_text(tokens: list[int]) -> str:
    return ""
