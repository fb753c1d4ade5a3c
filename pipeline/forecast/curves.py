"""Replays a log in order, and adds up the results by kind of traffic and by requests seen."""

import random
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from conf.schema import DraftConfig
from pipeline.forecast.replay import SuffixReplay, Tally
from pipeline.progress import ProgressBar
from pipeline.traffic.request_log import RequestLog
from serving.api.errors import ApiError
from serving.api.intake.tokens import ParsedBody, parse_body, tokenize
from serving.api.openai.protocol import ChatCompletionRequest, text_of
from serving.api.served_model import ServedModel
from serving.spec_decode.cost_model import CostModel

ALL = "all traffic"
FIRST_STAGE = 16  # requests; each later stage is as long as all before it
# Every reply is indexed, but of a longer stage only a random sample of this size is drafted for.
DRAFTED_IN_A_STAGE = 192
LABEL_CHARACTERS = 40  # of a system prompt
MAX_LABELS = 256
MIN_SHARE = 0.05  # of the requests, for a system prompt to be a kind of its own


@dataclass
class Stage:
    """The results for one kind of traffic in one stretch of the log, weighted for the sampling."""

    full: Tally = field(default_factory=Tally)  # with all of `draft.max_rows`
    tuned: defaultdict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))  # by costs

    def add(self, other: "Stage", weight: float = 1) -> None:
        self.full.add(other.full, weight)
        for name, tally in other.tuned.items():
            self.tuned[name].add(tally, weight)


Kind = tuple[str, str]  # the form of a request, and the start of its system prompt
Curve = defaultdict[int, Stage]  # by the number of requests at each stage's end


@dataclass
class Curves:
    requests: Counter[str]  # by the name of a kind
    by_kind: dict[str, Curve]


def replay_log(
    requests: RequestLog, model: ServedModel, draft: DraftConfig, costs: Mapping[str, CostModel]
) -> Curves:
    """Each reply is drafted for with only the replies before it, as a new server would."""
    replay = SuffixReplay(draft)
    counts = Counter[Kind]()
    curves: defaultdict[Kind, Curve] = defaultdict(lambda: defaultdict(Stage))
    ends = stage_ends(requests.with_replies)
    sampler = random.Random(0)
    seen = 0
    with ProgressBar("Replaying", len(requests)) as bar:
        for request in requests:
            bar.advance()
            if request.reply is None:
                requests.skip(request.where, "it has no logged reply")
                continue
            seen += 1
            try:
                body = parse_body(request.body)
                prompt, _, reply = tokenize(body, request.reply, model)
                if not reply:
                    raise ApiError("the chat template cannot write its logged reply")
            except ApiError as reason:
                requests.skip(request.where, reason)
                continue
            kind = _kind_of(body)
            if kind not in counts and len(counts) >= MAX_LABELS:
                kind = kind[0], ""
            counts[kind] += 1
            start, end = next(
                pair for pair in zip([0, *ends], ends, strict=False) if seen <= pair[1]
            )
            chance = min(DRAFTED_IN_A_STAGE / (end - start), 1)
            if sampler.random() < chance:
                result = Stage()
                for name, own in costs.items():
                    result.tuned[name] = replay.draft_along(prompt, reply, own)
                result.full = replay.draft_along(prompt, reply, None)  # last, since it learns
                curves[kind][end].add(result, 1 / chance)
            replay.learn(prompt, reply)
    return _named(counts, curves)


def stage_ends(count: int) -> list[int]:
    """Halve the log again and again, so that the last stage is its second half."""
    ends = [count]
    while ends[0] >= 2 * FIRST_STAGE:
        ends.insert(0, ends[0] // 2)
    return ends


def _kind_of(body: ParsedBody) -> Kind:
    if not isinstance(body, ChatCompletionRequest):
        return "completions", ""
    has_format = body.response_format is not None and body.response_format.type != "text"
    form = "tools" if body.tools else "formats" if has_format or body.structured_outputs else "chat"
    first = body.messages[0]
    system = text_of(first.content) if first.role in ("system", "developer") else ""
    words = " ".join(system[: 4 * LABEL_CHARACTERS].split())[:LABEL_CHARACTERS]
    return form, "".join(filter(str.isprintable, words))


def _named(counts: Counter[Kind], curves: Mapping[Kind, Curve]) -> Curves:
    """Name the kinds, the commonest first. Rare system prompts go with the rest of their form."""
    named = Curves(Counter(), defaultdict(lambda: defaultdict(Stage)))
    for (form, system), count in counts.most_common():
        is_common = system and count >= MIN_SHARE * counts.total()
        for name in (ALL, f'{form}: "{system}…"' if is_common else form):
            named.requests[name] += count
            for end, stage in curves.get((form, system), {}).items():
                named.by_kind[name][end].add(stage)
    return named
