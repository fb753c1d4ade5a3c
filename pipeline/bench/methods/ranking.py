"""`draftloop bench methods=…`: ranks presets on one traffic, from traces that are made once."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch

from conf.errors import UserError
from conf.schema import Config, DraftConfig, TrainConfig
from pipeline.bench.methods.leaderboard import publish_leaderboard
from pipeline.bench.methods.replay import Recording
from pipeline.bench.methods.runner import Outcome, Trial, race
from pipeline.bench.servers.figures import speed_up
from pipeline.bench.workload import servable, unseen
from pipeline.launch.model import drafter_spec_for, open_model
from pipeline.progress import ProgressBar
from pipeline.traffic.corpus import as_corpus
from pipeline.traffic.request_log import LoggedRequest, OnSkip, RequestLog
from serving.core.request import Request
from serving.models.causal_lm import CausalLM
from serving.models.draft.drafter import DrafterSpec, DrafterWeights
from serving.models.target_head import TargetHead
from serving.ops.select import select_backend, usable_cores
from serving.sampling.base import TOP_TOKENS
from training.offline import train_offline

log = logging.getLogger(__name__)

FINALISTS = 3
REHEARSED = 1 / 4  # of the lessons
SCREENING = 1 / 3  # of the exam. The rest times the finalists, so that no luck counts twice

Row = dict[str, Any]


class Ranking:
    def __init__(self, config: Config, lessons: RequestLog, exam: RequestLog) -> None:
        self._config, self._model = config, open_model(config)
        self._seeds = count()
        self._exam = self._requests(unseen(list(exam), lessons, exam.skip), exam.skip)
        self._lessons = self._requests(list(lessons), lessons.skip)
        checkpoint, self._drafters = self._model.checkpoint, dict[object, DrafterWeights | None]()
        self.backend = select_backend(config.engine, checkpoint.spec.head_dim)
        self._target = CausalLM(checkpoint, self.backend, config.weights == "int8")
        plainly = replace(self._model, drafter_spec=DrafterSpec(checkpoint))
        self._plain = Trial(plainly, self._target, config.engine, DraftConfig(()))
        self._known = self._record()
        self._exam = [replace(each, learn=False, cache_salt="exam") for each in self._exam]
        cut = round(len(self._exam) * SCREENING)
        self._screening, self._final = self._exam[:cut], self._exam[cut:]
        cut = len(self._lessons) - int(len(self._lessons) * REHEARSED)
        self._read, self._rehearsed = self._lessons[:cut], self._lessons[cut:]
        if not self._model.corpora:
            replies = [self._known[each.id].tokens[len(each.prompt) :] for each in self._lessons]
            self._model = replace(self._model, corpora=[as_corpus(replies)])

    def try_out(self, preset: Config) -> tuple[Trial, Row]:
        vocabulary, config = self._model.served.tokenizer, self._config
        drafter_spec = drafter_spec_for(preset, self._model.checkpoint, vocabulary)
        drafter = self._trained(drafter_spec, preset.train) if preset.train.enabled else None
        model = replace(self._model, drafter_spec=drafter_spec)
        trial = Trial(model, self._target, config.engine, preset.draft, self._plain.costs)
        trial.learn(drafter, self._read, self._rehearsed, self._known)
        exact = trial.replays and self._keeps_text(trial)
        outcomes = [trial.run(each, self._known if exact else None) for each in self._screening]
        self._check(trial, self._screening, outcomes)
        counts = sum((outcome.counts for outcome in outcomes), Counter[str]())
        seconds = sum(each.seconds for each in outcomes)
        return trial, {
            "tokens_per_pass": counts["tokens"] / counts["passes"],
            "rows_per_pass": 1 + counts["drafted"] / counts["passes"],
            "estimate": sum(outcome.plain_seconds for outcome in outcomes) / seconds,
            "replayed": exact,
            "bytes": trial.drafting_bytes(),
            "train_seconds": config.train_seconds * preset.train.enabled,
            "declined": preset.train.enabled and not drafter,
        }

    def final(self, trials: dict[str, Trial]) -> dict[str, Row]:
        """For real, beside plain decoding."""
        heats = []
        with ProgressBar("Timing the best", len(self._final)) as bar:
            for request in self._final:
                heats.append(race([self._plain, *trials.values()], request))
                bar.advance()
        totals = {}
        for name, outcomes in zip(["plain", *trials], zip(*heats, strict=True), strict=True):
            self._check(trials.get(name, self._plain), self._final, outcomes)
            totals[name] = np.array([(each.counts["tokens"], each.seconds) for each in outcomes])
        return {
            name: {key: speed_up(totals[name], totals[key]) for key in ("plain", "auto")}
            for name in trials
        }

    def _requests(self, logged: Sequence[LoggedRequest], skip: OnSkip) -> list[Request]:
        heat = {"temperature": next(iter(self._config.temperature), 0)}
        seeded = [replace(e, body=e.body | heat | {"seed": next(self._seeds)}) for e in logged]
        return [request for _, request in servable(seeded, self._model.served, skip)]

    def _record(self) -> dict[str, Recording]:
        requests, known = self._lessons + self._exam, {}
        target_head = TargetHead(self._model.checkpoint).to(self.backend.device.type)
        if too_long := [r for r in requests if not self._plain.engine.fits(r)]:
            raise UserError(f"{len(too_long)} requests do not fit the cache; raise engine.context")
        with ProgressBar("Making the target's replies", len(requests)) as bar:
            for ended in self._plain.serve(requests):
                bar.advance(ended)
        for request in requests:
            trace, features = self._plain.traces[request.sampling.seed]
            size = len(trace.tokens) - trace.prompt_length
            ids, probs = (
                top[:, :TOP_TOKENS].tolist() for top in target_head.top_tokens(features[-size:])
            )
            tops = [dict(zip(*row, strict=True)) for row in zip(ids, probs, strict=True)]
            known[request.id] = Recording(trace.tokens, features, [{}] * (size - len(tops)) + tops)
        self._exam = [each for each in self._exam if len(known[each.id].likeliest) > 1]
        if len(self._exam) < 3:
            raise UserError("eval needs at least three requests with a reply long enough to time")
        return known

    def _trained(self, drafter_spec: DrafterSpec, config: TrainConfig) -> DrafterWeights | None:
        if (key := (drafter_spec.fingerprint, config)) not in self._drafters:
            traces = [self._plain.traces[each.sampling.seed] for each in self._read]
            threads, seconds = torch.get_num_threads(), self._config.train_seconds
            torch.set_num_threads(self._config.engine.threads or usable_cores())
            gate, device = self._config.gate, self.backend.device.type
            self._drafters[key] = train_offline(
                seconds, drafter_spec, config=config, gate=gate, traces=traces, device=device
            )
            torch.set_num_threads(threads)
        return self._drafters[key]

    def _keeps_text(self, trial: Trial) -> bool:
        """Under sampling, a rejection verifier's text is its own."""
        verifier = trial.engine.speculator.config.verifier
        return verifier == "match" or not any(self._config.temperature)

    def _check(self, trial: Trial, asked: Sequence[Request], outcomes: Sequence[Outcome]) -> None:
        if self._keeps_text(trial):
            for request, outcome in zip(asked, outcomes, strict=True):
                if outcome.tokens != self._known[request.id].tokens:
                    raise UserError(
                        "a method's text differed from plain decoding's, which is a bug"
                    )


def rank_methods(
    config: Config, presets: dict[str, Config], lessons: RequestLog, exam: RequestLog, out: Path
) -> None:
    ranking, rows, best = Ranking(config, lessons, exam), dict[str, Row](), dict[str, Trial]()
    for number, (name, preset) in enumerate(presets.items(), 1):
        best[name], rows[name] = ranking.try_out(preset)
        log.info("%d/%d %s: about %.2fx", number, len(presets), name, rows[name]["estimate"])
        others = sorted(best.keys() - {"auto"}, key=lambda name: -rows[name]["estimate"])
        best = {name: best[name] for name in ["auto", *others[:FINALISTS]]}
    for name, timed in ranking.final(best).items():
        rows[name] |= {"speed_up": timed["plain"], "against_auto": timed["auto"]}
    publish_leaderboard(config, presets, rows, ranking.backend.name, out)
