"""`draftloop bench methods=…`: ranks presets on one traffic, from replies that are made once.

Every method is screened on some eval requests, by replay where it can be. The best few are then
timed for real on the others, so that no method's luck counts twice.
"""

import copy
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

import torch
from torch import Tensor

from conf.errors import UserError
from conf.schema import Config, TrainConfig
from datastore.records import Acceptance, Trace
from pipeline.bench.harness import EngineRun, Measurement, TextMatch, keeps_text, race
from pipeline.bench.methods.leaderboard import MethodResult, publish_leaderboard
from pipeline.bench.methods.presets import DEFAULT_METHOD
from pipeline.bench.methods.replay import Recording, recording_of
from pipeline.bench.methods.runner import MethodRunner
from pipeline.bench.methods.timed_training import train_offline
from pipeline.bench.model import PLAIN, BenchModel
from pipeline.bench.stats import speed_up
from pipeline.bench.workload import servable, unseen
from pipeline.launch.model import drafter_spec_for
from pipeline.progress import ProgressBar
from pipeline.traffic.corpus import as_corpus
from pipeline.traffic.request_log import LoggedRequest, OnSkip, RequestLog
from serving.core.request import Request
from serving.models.draft.drafter import DrafterSpec, DrafterWeights
from serving.models.target_head import TargetHead
from serving.ops.select import usable_cores
from serving.spec_decode.cost_model import Work

log = logging.getLogger(__name__)

FINALISTS = 3  # beside the default
WARM_UP_SHARE = 1 / 4  # of the learning traffic. Drafters are trained on the rest
SCREENING_SHARE = 1 / 3  # of the eval requests. The finalists are timed on the rest
CHECKED_TOKENS = 64  # of one reply, which a replayed method also generates for real


class Ranking:
    """Records the target's replies, and then compares methods on them."""

    def __init__(self, config: Config, train_log: RequestLog, eval_log: RequestLog) -> None:
        self.model = BenchModel(config)
        self._config = config
        self._temperature = config.temperature[0] if config.temperature else 0
        self._seeds = count()
        self._traces: dict[int, tuple[Trace, Tensor]] = {}  # by the request's seed
        self._drafters: dict[tuple[str, TrainConfig], DrafterWeights | None] = {}
        eval_set = self._translate(unseen(list(eval_log), train_log, eval_log.skip), eval_log.skip)
        train_set = self._translate(train_log, train_log.skip)
        self._plain = self.model.llm(
            PLAIN, drafter_spec=DrafterSpec(self.model.checkpoint), on_trace=self._keep_trace
        )
        self._recordings = self._record([*train_set, *eval_set])

        eval_set = [
            replace(request, learn=False, cache_salt="eval")
            for request in eval_set
            if len(self._plain_reply(request)) > 1
        ]
        if len(eval_set) < 3:
            raise UserError("eval needs at least three requests with a reply long enough to time")
        split = round(len(eval_set) * SCREENING_SHARE)
        self._screening_set, self._final_set = eval_set[:split], eval_set[split:]
        split = len(train_set) - int(len(train_set) * WARM_UP_SHARE)
        self._train_set, self._warm_up_set = train_set[:split], train_set[split:]
        if not self.model.corpora:
            self.model.corpora = [as_corpus(map(self._plain_reply, train_set))]

    def screen(self, name: str, preset: Config) -> tuple[MethodRunner, MethodResult]:
        """Train and warm up a method, estimate its speed, and check its text."""
        drafter_spec = drafter_spec_for(preset, self.model.checkpoint, self.model.tokenizer)
        drafter = self._train(drafter_spec, preset.train) if preset.train.enabled else None
        costs = copy.deepcopy(self._plain.engine.speculator.costs)
        llm = self.model.llm(preset.draft, drafter_spec=drafter_spec, costs=costs)
        runner = MethodRunner(llm, self._recordings)
        runner.learn(drafter, self._train_set, self._warm_up_set)

        same_text = keeps_text(preset.draft, self._temperature)
        replayed = runner.can_replay and same_text
        if replayed:
            run = runner.replay(self._screening_set)
            self._check_real_run(name, runner, self._screening_set[0])
        else:
            run = runner.run(self._screening_set)
            if same_text:
                self._check_text(name, self._screening_set, run.replies)
        return runner, MethodResult(
            tokens_per_pass=run.counts.tokens_per_pass,
            rows_per_pass=run.counts.rows_per_pass,
            estimate=self._plain_seconds(self._screening_set, run.replies) / run.decode_seconds,
            replayed=replayed,
            bytes=runner.drafting_bytes(),
            train_seconds=self._config.train_seconds if preset.train.enabled else 0.0,
            declined=preset.train.enabled and drafter is None,
        )

    def time_finalists(self, runners: Mapping[str, MethodRunner]) -> dict[str, list[Measurement]]:
        """Race the methods and "plain" on the real target, and measure each request."""
        llms = {"plain": self._plain} | {name: runner.llm for name, runner in runners.items()}
        measured: dict[str, list[Measurement]] = {name: [] for name in llms}
        with ProgressBar("Timing the best", len(self._final_set)) as bar:
            for request in self._final_set:
                runs = {name: EngineRun(llm, [request]) for name, llm in llms.items()}
                race(*runs.values())
                for name, run in runs.items():
                    if keeps_text(llms[name].engine.speculator.config, self._temperature):
                        self._check_text(name, [request], run.replies)
                    measured[name].append(run.decoding)
                bar.advance()
        return measured

    def _translate(self, logged: Iterable[LoggedRequest], on_skip: OnSkip) -> list[Request]:
        """Give each request the temperature and a seed of its own, and translate it."""
        seeded = []
        for request in logged:
            sampling = {"temperature": self._temperature, "seed": next(self._seeds)}
            seeded.append(replace(request, body=request.body | sampling))
        return [request for _, request in servable(seeded, self.model.served, on_skip)]

    def _keep_trace(self, trace: Trace, acceptance: Acceptance, features: Tensor) -> None:
        self._traces[trace.seed] = trace, features.cpu()

    def _record(self, requests: Sequence[Request]) -> dict[str, Recording]:
        """Decode the requests plainly, all at once."""
        too_long = sum(not self._plain.engine.fits(request) for request in requests)
        if too_long:
            raise UserError(f"{too_long} requests do not fit the cache; raise engine.context")
        with ProgressBar("Making the target's replies", len(requests)) as bar:
            for outputs in self._plain.steps(*requests):
                bar.advance(sum(output.finish is not None for output in outputs))
        target_head = TargetHead(self.model.checkpoint).to(self.model.backend.device.type)
        return {
            request.id: recording_of(*self._traces[request.sampling.seed], target_head)
            for request in requests
        }

    def _train(self, drafter_spec: DrafterSpec, config: TrainConfig) -> DrafterWeights | None:
        """Train a drafter, once for all the methods that share it. None: the gate declined it."""
        key = drafter_spec.fingerprint, config
        if key not in self._drafters:
            threads = torch.get_num_threads()
            torch.set_num_threads(self._config.engine.threads or usable_cores())
            self._drafters[key] = train_offline(
                self._config.train_seconds,
                drafter_spec,
                config=config,
                gate=self._config.gate,
                traces=[self._traces[request.sampling.seed] for request in self._train_set],
                device=self.model.backend.device.type,
            )
            torch.set_num_threads(threads)
        return self._drafters[key]

    def _plain_reply(self, request: Request) -> list[int]:
        """Return the recorded reply, up to the request's `max_tokens`."""
        reply = self._recordings[request.id].tokens[len(request.prompt) :]
        return reply[: request.sampling.max_tokens]

    def _plain_seconds(self, requests: Sequence[Request], replies: Sequence[list[int]]) -> float:
        """Model the time of plain decoding, after each reply's first token."""
        costs = self._plain.engine.speculator.costs
        return sum(
            costs.seconds(Work(rows=1, cached=cached, pairs=cached))
            for request, reply in zip(requests, replies, strict=True)
            for cached in range(len(request.prompt), len(request.prompt) + len(reply) - 1)
        )

    def _check_real_run(self, name: str, runner: MethodRunner, request: Request) -> None:
        """Check a method's text on the real target, since a replay only copies the recording."""
        max_tokens = min(request.sampling.max_tokens, CHECKED_TOKENS)
        request = replace(request, sampling=replace(request.sampling, max_tokens=max_tokens))
        self._check_text(name, [request], runner.run([request]).replies)

    def _check_text(
        self, name: str, requests: Sequence[Request], replies: Sequence[list[int]]
    ) -> None:
        TextMatch.of(replies, list(map(self._plain_reply, requests))).require_all(name)


def rank_methods(
    config: Config,
    presets: Mapping[str, Config],
    *,
    train_log: RequestLog,
    eval_log: RequestLog,
    out: Path,
) -> None:
    ranking = Ranking(config, train_log, eval_log)
    results: dict[str, MethodResult] = {}
    finalists: dict[str, MethodRunner] = {}
    for number, (name, preset) in enumerate(presets.items(), 1):
        finalists[name], results[name] = ranking.screen(name, preset)
        log.info("%d/%d %s: about %.2fx", number, len(presets), name, results[name]["estimate"])
        # Drop the others' engines now, as each holds a KV cache.
        rivals = [each for each in finalists if each != DEFAULT_METHOD]
        rivals.sort(key=lambda each: results[each]["estimate"], reverse=True)
        finalists = {each: finalists[each] for each in [DEFAULT_METHOD, *rivals[:FINALISTS]]}
    measured = ranking.time_finalists(finalists)
    for name in finalists:
        results[name]["speed_up"] = speed_up(measured[name], measured["plain"])
        results[name]["against_auto"] = speed_up(measured[name], measured[DEFAULT_METHOD])
    publish_leaderboard(config, presets, results, backend=ranking.model.backend.name, out=out)
