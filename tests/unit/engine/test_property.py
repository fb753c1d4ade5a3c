"""Random requests, options, drafters, swaps, aborts and erasures, in a cache that is too small."""

import random
from dataclasses import replace

import pytest

from conf.schema import DraftConfig
from serving.models.draft.drafter import Blueprint
from tests.support.engines import GRAMMARS, Bench, ask, drafter_of, random_head
from tests.support.models import TWO_VOCABULARIES

SETTINGS = [{}, {"int8": True}, {"backend": "portable"}, {"backend": "torch"}, {}, {}, {}, {}]
FORMS = ['start: ("abc" | "abd" | /[0-9]{2}/)+ "."', 'start: %json {"type": "array"}']


def random_request(chance, stem):
    options = [
        {"temperature": chance.choice([0.3, 1])},
        {"top_p": 0.8},
        {"top_k": chance.randint(1, 9)},
        {"min_p": 0.2},
        {"frequency_penalty": chance.uniform(-2, 2)},
        {"presence_penalty": chance.uniform(-2, 2)},
        {"repetition_penalty": chance.uniform(0.5, 2)},
        {"logit_bias": {chance.randrange(101): 4.0}},
        {"stop": (f"{chance.randrange(10)}><{chance.randrange(10)}",)},
        {"keep_stop": True},
        {"tenant": "other"},
    ]
    ending = {"stop_tokens": frozenset([chance.randrange(101)]), "min_tokens": chance.randint(0, 5)}
    if chance.random() < 0.25:
        ending = {"stop_tokens": frozenset([0]), "grammar": chance.choice(FORMS)}
    request = ask(
        stem[: chance.randint(1, 50)] + chance.choices(range(4), k=chance.randint(0, 1)),
        chance.randint(1, 90),
        learn=chance.random() < 0.9,
        stream=chance.random() < 0.5,
        seed=chance.randrange(3),
        logprobs=chance.randint(0, 2),
        **ending,
        **{key: value for each in options if chance.random() < 0.3 for key, value in each.items()},
    )
    prediction = tuple(chance.choices(range(101), k=chance.choice([0, 20])))
    return replace(request, speculate=chance.random() < 0.9, prediction=prediction)


@pytest.mark.parametrize(("seed", "settings"), list(enumerate(SETTINGS)))
def test_every_reply_is_plain_decodings_and_no_page_leaks(tiny, tiny_gpt2, seed, settings):
    chance, small = random.Random(seed), seed >= 6
    sources = ("request", "history", "table", "model" if small else "head")
    bench = Bench(
        tiny,
        draft=DraftConfig(sources, chance.choice([4, 16]), tune=bool(seed % 2), confidence=0.1),
        blueprint=Blueprint(tiny, tiny_gpt2, TWO_VOCABULARIES) if small else None,
        grammars=GRAMMARS,
        **{"cache_tokens": 256, "max_batch_tokens": 23, "prefill_chunk": 7, **settings},
    )
    stem, aborted = chance.choices(range(101), k=50), set()
    requests = [ask([i], 120, logprobs=0) for i in range(3)]  # together, they outgrow the cache
    requests += [random_request(chance, stem) for _ in range(40)]

    def meddle():
        if chance.random() < 0.03:
            bench.swap(None if small else drafter_of(tiny, random_head(tiny, chance.randrange(99))))
        if chance.random() < 0.01:
            bench.parts.erase("other")
        if chance.random() < 0.03 and len(bench.engine.jobs) in range(1, 41):
            aborted.add(id_ := chance.choice(list(bench.engine.jobs)))
            bench.engine.abort(id_)

    replies, scheduler = bench.run(*requests, between_steps=meddle), bench.engine.scheduler
    assert aborted and scheduler.preemptions and scheduler.reused_tokens
    assert bench.engine.counts["accepted"]
    for request, reply in zip(requests, replies, strict=True):
        if request.id not in aborted:
            assert reply == bench.plain(request) and reply.finish in ("stop", "length")
