"""The engine in this process, as a script would use it."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from conf.schema import DraftConfig, EngineConfig
from serving.core.sampling_params import SamplingParams
from serving.llm import LLM
from tests.support.engines import CheckedLLM, ask, drafter_of, random_head


@pytest.fixture(scope="module")
def llm(tiny_chat):
    return LLM(str(tiny_chat), EngineConfig(backend="portable", context=128))


def test_it_continues_texts_and_tokens_as_transformers_does(llm, tiny_chat):
    tokenizer = AutoTokenizer.from_pretrained(tiny_chat)
    prompt = tokenizer.encode("The tide came in")
    model = AutoModelForCausalLM.from_pretrained(tiny_chat, dtype=torch.float32)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[0].tolist()

    from_text, from_tokens = llm.generate(["The tide came in", prompt], SamplingParams(6))
    assert from_text.tokens == from_tokens.tokens == expected[len(prompt) :]
    assert "The tide came in" + from_text.text == tokenizer.decode(expected)
    assert from_text.finish == "length"


def test_it_stops_at_the_models_end_token(llm):
    end = max(llm.eos)
    (output,) = llm.generate("Hello", SamplingParams(8, logit_bias={end: 100.0}))
    assert (output.tokens, output.text, output.finish) == ([end], "", "stop")


def test_one_prompt_that_is_too_long_starts_none(llm):
    with pytest.raises(ValueError, match="context of 128 tokens"):
        llm.generate([[1, 2], [3] * 200])
    assert not llm.engine.seqs


def test_the_order_of_the_proposers_does_not_change_what_is_drafted(tiny):
    def counts(*sources):
        llm = CheckedLLM(tiny, draft=DraftConfig(sources, tune=False))
        llm.swap(drafter_of(tiny, random_head(tiny)))
        for _ in range(2):
            llm.run(*(ask([seed, 7] * 5, 40, learn=True) for seed in range(4)))
        return llm.engine.counts

    usual = counts("request", "history", "table", "head")
    assert usual["accepted"] > 50
    assert counts("head", "table", "history", "request") == usual
