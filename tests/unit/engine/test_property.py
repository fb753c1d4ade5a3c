"""Random requests, options, drafters, swaps, aborts and erasures, in a cache that is too small."""

import random
from dataclasses import replace

import pytest

from conf.schema import DraftConfig
from serving.models.draft.drafter import DrafterSpec
from tests.support.engines import GRAMMARS, CheckedLLM, ask, drafter_of, random_head
from tests.support.models import TWO_VOCABULARIES

# By seed. Odd seeds use the tuner, 6 and 7 a draft model, and 4 and 5 a sibling.
CASES = [
    (0, {}),
    (1, {"int8": True}),
    (2, {"backend": "portable"}),
    pytest.param(3, {"backend": "torch"}, marks=pytest.mark.long),
    (4, {}),
    (5, {}),
    (6, {}),
    (7, {}),
    (8, {"model": "tiny_gguf"}),
    pytest.param(9, {"model": "tiny_int4"}, marks=pytest.mark.long),
]
FORMS = ['start: ("abc" | "abd" | /[0-9]{2}/)+ "."', 'start: %json {"type": "array"}']


def random_request(rng, stem):
    options = [
        {"temperature": rng.choice([0.3, 1])},
        {"top_p": 0.8},
        {"top_k": rng.randint(1, 9)},
        {"min_p": 0.2},
        {"frequency_penalty": rng.uniform(-2, 2)},
        {"presence_penalty": rng.uniform(-2, 2)},
        {"repetition_penalty": rng.uniform(0.5, 2)},
        {"logit_bias": {rng.randrange(101): 4.0}},
        {"stop": (f"{rng.randrange(10)}><{rng.randrange(10)}",)},
        {"keep_stop": True},
        {"tenant": "other"},
    ]
    ending = {"stop_tokens": frozenset([rng.randrange(101)]), "min_tokens": rng.randint(0, 5)}
    if rng.random() < 0.25:
        ending = {"stop_tokens": frozenset([0]), "grammar": rng.choice(FORMS)}
    request = ask(
        stem[: rng.randint(1, 50)] + rng.choices(range(4), k=rng.randint(0, 1)),
        rng.randint(1, 90),
        learn=rng.random() < 0.9,
        stream=rng.random() < 0.5,
        seed=rng.randrange(3),
        logprobs=rng.randint(0, 2),
        **ending,
        **{key: value for each in options if rng.random() < 0.3 for key, value in each.items()},
    )
    prediction = tuple(rng.choices(range(101), k=rng.choice([0, 20])))
    return replace(request, speculate=rng.random() < 0.9, prediction=prediction)


@pytest.mark.parametrize(("seed", "settings"), CASES)
def test_every_reply_is_plain_decodings_and_no_page_leaks(request, tiny_gpt2, seed, settings):
    settings = dict(settings)
    tiny = request.getfixturevalue(settings.pop("model", "tiny"))
    rng, small = random.Random(seed), seed in (6, 7)
    sources = ("request", "history", "table", "model" if small else "head")
    drafter_spec = None
    if small:
        drafter_spec = DrafterSpec(tiny, tiny_gpt2, TWO_VOCABULARIES)
    elif seed in (4, 5):
        drafter_spec = DrafterSpec(tiny, sibling=tiny)
    llm = CheckedLLM(
        tiny,
        draft=DraftConfig(sources, rng.choice([4, 16]), tune=bool(seed % 2), confidence=0.1),
        drafter_spec=drafter_spec,
        grammars=GRAMMARS,
        **{"cache_tokens": 256, "max_batch_tokens": 23, "prefill_chunk": 7, **settings},
    )
    stem, aborted = rng.choices(range(101), k=50), set()
    requests = [ask([i], 120, logprobs=0) for i in range(3)]  # together, they outgrow the cache
    requests += [random_request(rng, stem) for _ in range(40)]

    def meddle():
        if rng.random() < 0.03:
            untrained = small or (drafter_spec and rng.random() < 0.7)
            llm.swap(None if untrained else drafter_of(tiny, random_head(tiny, rng.randrange(99))))
        if rng.random() < 0.05:
            llm.core.background.replace([ask(stem, rng.choice([1, 9]))])
        if rng.random() < 0.01:
            llm.core.erase("other")
        if rng.random() < 0.03 and len(llm.engine.seqs) in range(1, 41):
            aborted.add(id_ := rng.choice(list(llm.engine.seqs)))
            llm.engine.abort(id_)

    replies, scheduler = llm.run(*requests, between_steps=meddle), llm.engine.scheduler
    assert aborted and scheduler.preemptions and scheduler.reused_tokens
    assert llm.engine.counts["accepted"] and not llm.engine.speculator.set_aside
    for asked, reply in zip(requests, replies, strict=True):
        if asked.id not in aborted:
            assert reply == llm.plain(asked) and reply.finish in ("stop", "length")
