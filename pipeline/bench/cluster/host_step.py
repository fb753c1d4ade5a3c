"""What the host adds to a step when the pass runs on a device, with a stub in the device's place.

    python -m pipeline.bench.cluster.host_step LEARN.jsonl EVAL.jsonl [--state FILE]

The target's replies are recorded first. An engine that has learned from LEARN then serves EVAL from
those recordings, with the training-free sources, and goes on learning. A pass returns at once, and
its tokens arrive a fixed time later, so what the host does meanwhile is free. Everything else in a
step counts, with the GPU's attention metadata. Launching kernels and a trained drafter do not.
Steps with a prompt in them, or with under three quarters of the clients, are left out.
"""

import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from conf.errors import UserError
from conf.schema import Config
from datastore.records import Trace
from pipeline.bench.cli import BenchmarkParser, at_least, positive_number, run_as_script
from pipeline.bench.drafters.step_cost import CostliestArmTuner, learned_state, with_room_for
from pipeline.bench.harness import EngineRun
from pipeline.bench.methods.replay import RecordedOutput, Recording, recording_of
from pipeline.bench.model import PLAIN, BenchModel
from pipeline.bench.workload import read_bodies
from serving.core.batch import ForwardBatch
from serving.core.request import Request
from serving.core.tree import Tree
from serving.llm import LLM
from serving.models.causal_lm import CausalLM
from serving.models.target_head import TargetHead
from serving.ops.cuda.metadata import build_host_metadata
from serving.sampling.base import PendingSample
from serving.spec_decode.cost_model import CostModel

TILE_ROWS = 16
FREE_ROWS = 128  # that a pass takes in its least time, roughly as an 8B model's does on an H100
MIN_REQUESTS = 8


class StubDevice:
    """Stands in for the target and the sampler of a GPU."""

    keeps_own_cache = False

    def __init__(self, target: CausalLM, recordings: dict[str, Recording], seconds: float) -> None:
        self.spec, self.backend, self.loras = target.spec, target.backend, target.loras
        self._recordings = recordings
        self._seconds = seconds
        self._done_at = 0.0

    def forward(self, batch: ForwardBatch, cache: object) -> tuple[None, Tensor]:
        build_host_metadata(batch.segments, TILE_ROWS)
        self._done_at = time.perf_counter() + self._seconds
        return None, torch.empty(len(batch.tokens), 0)

    def move(self, cache: object, pairs: Sequence[tuple[int, int]]) -> None:
        torch.tensor(pairs)  # for the device to copy

    def launch(self, trees: Sequence[Tree], logits: Tensor) -> PendingSample:
        outputs = [
            RecordedOutput(tree, self._recordings[tree.seq.request.id], len(tree.seq.tokens))
            for tree in trees
        ]

        def wait() -> list[RecordedOutput]:
            while time.perf_counter() < self._done_at:  # as CUDA spins
                pass
            return outputs

        return PendingSample(wait, device_tokens=torch.empty(0))


def run(
    config: Config,
    learn_file: str,
    eval_file: str,
    *,
    clients: Sequence[int],
    pass_ms: float,
    state: Path | None,
) -> None:
    model = BenchModel(with_room_for(max(clients), config))
    seconds = pass_ms / 1000

    def new_llm() -> LLM:
        costs = CostModel([1, FREE_ROWS, 4 * FREE_ROWS], [seconds, 1.1 * seconds, 3 * seconds])
        llm = model.llm(config.draft, costs=costs)
        llm.engine.speculator.tuner = CostliestArmTuner()
        return llm

    learned = learned_state(model, lambda: model.llm(config.draft), learn_file, state)
    bodies = read_bodies(eval_file, max(2 * max(clients), MIN_REQUESTS))
    requests = model.requests(bodies, temperature=0, stream=True)
    recordings = _record(model, requests)
    print("clients   rows  tokens  the host adds (ms a step)")
    for count in clients:
        llm = new_llm()
        llm.core.restore(learned)
        _serve_from_stub(llm, StubDevice(llm.engine.target, recordings, seconds))
        _report(llm, requests[: max(2 * count, MIN_REQUESTS)], count, seconds)


def _record(model: BenchModel, requests: list[Request]) -> dict[str, Recording]:
    head, by_prompt = TargetHead(model.checkpoint), {}

    def record(trace: Trace, _: object, features: Tensor) -> None:
        by_prompt[tuple(trace.prompt)] = recording_of(trace, features, head)

    model.llm(PLAIN, on_trace=record).run(*requests)
    return {request.id: by_prompt[tuple(request.prompt)] for request in requests}


def _serve_from_stub(llm: LLM, device: StubDevice) -> None:
    engine = llm.engine
    engine.target = engine.cache._target = device  # type: ignore[assignment]
    engine.sampler = device
    engine.cache._features = engine.cache._features[:, :0]  # a GPU would copy them by itself
    engine.speculator.costs.observe = lambda work, seconds: None  # type: ignore[method-assign]


def _report(llm: LLM, requests: Sequence[Request], clients: int, pass_seconds: float) -> None:
    run, steps = EngineRun(llm, requests, clients), []
    while not run.done:
        before, seconds = llm.engine.counts.copy(), run.decode_seconds
        run.step()
        counts = llm.engine.counts - before
        if run.decode_seconds > seconds and counts["passes"] >= 0.75 * clients:
            added = run.decode_seconds - seconds - pass_seconds
            steps.append((counts["passes"] + counts["drafted"], counts["tokens"], added))
    if not steps:
        raise UserError("no step had three quarters of the clients decoding: use longer replies")
    rows, tokens, added = map(fmean, zip(*steps, strict=True))
    print(f"{clients:7} {rows:6.1f} {tokens:7.1f}  {1000 * added:.2f}", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = BenchmarkParser(__doc__)
    parser.add_argument("learn_file", metavar="LEARN.jsonl")
    parser.add_argument("eval_file", metavar="EVAL.jsonl")
    parser.add_argument("--clients", type=at_least(1), nargs="+", default=[1, 16, 64])
    parser.add_argument("--pass-ms", type=positive_number, default=7)
    parser.add_argument("--state", type=Path, help="keeps what was learned, for the next run")
    options, _, config = parser.parse_with_config(
        argv, ["draft.sibling=none", "draft.self_draft=false"]
    )
    run(config, **vars(options))


if __name__ == "__main__":
    run_as_script(main)
