"""Nothing about drafts, batches or the cache may change a reply. Logprobs make it bit for bit."""

from dataclasses import replace

import pytest

from tests.support.engines import CheckedLLM, Oracle, ask, spell

PROMPT = [5, 17, 30, 41, 8, 64, 9]


@pytest.fixture(scope="module")
def llm(tiny):
    return CheckedLLM(tiny)


def speculate(llm, request, depth, **oracle):
    """Checks a scripted drafter against plain decoding, and returns the reply and its counts."""
    endless = replace(request.sampling, stop=(), stop_tokens=frozenset())
    plain = llm.plain(request)
    script = (
        plain.tokens + llm.plain(replace(request, sampling=endless)).tokens[len(plain.tokens) :]
    )
    llm.use(Oracle({request.id: script}, depth, **oracle))
    (reply,), counts = llm.counted(request)
    assert reply == plain
    assert counts["generated_tokens"] == len(plain.tokens) == counts["tokens"] + 1
    assert counts["tokens"] == counts["passes"] + counts["accepted"]
    assert counts["drafted"] or request.sampling.max_tokens < 3
    return reply, counts


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("oracle", [{}, {"decoy": True}])
def test_accepted_drafts_save_passes_and_change_nothing(llm, temperature, oracle):
    request = ask(PROMPT, 40, temperature=temperature, seed=3, logprobs=2)
    assert speculate(llm, request, 3, **oracle)[1]["passes"] == 10


def test_wrong_drafts_are_never_accepted(llm):
    assert speculate(llm, ask(PROMPT, logprobs=0), 1, shift=1)[1]["accepted"] == 0


@pytest.mark.parametrize("at", range(1, 7))
def test_an_end_token_inside_a_draft_ends_the_reply(llm, at):
    tokens = llm.plain(ask(PROMPT)).tokens
    assert tokens[at] not in tokens[:at]
    reply, _ = speculate(llm, ask(PROMPT, stop_tokens=frozenset([tokens[at]])), 4)
    assert (reply.tokens, reply.text, reply.finish) == (
        tokens[: at + 1],
        spell(tokens[:at]),
        "stop",
    )


@pytest.mark.parametrize("depth", [1, 2, 3, 5, 12])
def test_no_part_of_a_stop_string_is_streamed(llm, depth):
    tokens = llm.plain(ask(PROMPT)).tokens
    reply, _ = speculate(llm, ask(PROMPT, 30, stop=(spell(tokens[4:6])[1:-1],), logprobs=1), depth)
    assert (reply.text, reply.finish) == (spell(tokens[:4]) + "<", "stop")
    assert len(reply.tokens) == len(reply.logprobs) == 6


def test_a_stream_gathers_tokens_but_never_holds_back_the_first_or_the_last(tiny, llm):
    slow, request = CheckedLLM(tiny, stream_ms=1e6), ask(PROMPT, 30, logprobs=1)
    assert slow.run(request) == [plain := llm.plain(request)]
    assert slow.chunks == [spell(plain.tokens[:1]), spell(plain.tokens[1:])]


@pytest.mark.parametrize("limit", range(1, 13))
def test_max_tokens_is_met_exactly(llm, limit):
    reply, _ = speculate(llm, ask(PROMPT, limit), 4)
    assert (len(reply.tokens), reply.finish) == (limit, "length")


@pytest.mark.parametrize("shift", [0, 1])
def test_drafts_shrink_at_the_end_of_the_context(llm, shift):
    assert len(speculate(llm, ask([7, 3] * 125, 6), 8, shift=shift)[0].tokens) == 6


@pytest.mark.parametrize(
    "option",
    [
        {"frequency_penalty": -2},
        {"frequency_penalty": 2},
        {"presence_penalty": 2},
        {"repetition_penalty": 1.8},
        {"logit_bias": {4: 3.0}},
    ],
)
def test_each_drafted_position_has_its_own_penalties(llm, option):
    reply, counts = speculate(llm, ask(PROMPT, 48, **option), 6)
    assert counts["passes"] == 7
    assert reply.tokens != llm.plain(ask(PROMPT, 48)).tokens


def test_min_tokens_counts_inside_a_draft(llm):
    request = ask(PROMPT, 30, stop_tokens=frozenset([4]), logit_bias={4: 50.0}, min_tokens=8)
    assert speculate(llm, request, 6)[0].tokens.index(4) == 8


def test_a_batch_of_unequal_drafts_keeps_requests_apart(llm):
    requests = [ask([i + 1] * (3 + 5 * i), 9 + 3 * i, logprobs=0) for i in range(8)]
    plain = [llm.plain(request) for request in requests]
    scripts = {request.id: reply.tokens for request, reply in zip(requests, plain, strict=True)}
    llm.use(Oracle(scripts, {request.id: i for i, request in enumerate(requests)}))
    replies, counts = llm.counted(*requests)
    assert replies == plain
    assert counts["accepted"] > 90


@pytest.mark.parametrize("depth", [1, 4])
def test_the_text_may_end_with_what_stopped_it(llm, depth):
    tokens = llm.plain(ask(PROMPT)).tokens
    for stop in ({"stop": (spell(tokens[2:4]),)}, {"stop_tokens": frozenset([tokens[3]])}):
        reply, _ = speculate(llm, ask(PROMPT, keep_stop=True, **stop), depth)
        assert (reply.text, reply.finish) == (spell(tokens[:4]), "stop")
