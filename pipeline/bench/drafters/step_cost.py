"""What a step costs outside the target's pass: drafting in C, drafting in Python, and no drafting.

    python -m pipeline.bench.drafters.step_cost LEARN.jsonl EVAL.jsonl [--state FILE]

One engine learns from LEARN (`limit` requests, 300 by default). Three engines then start from what
it learned, and take turns step by step on EVAL, with real passes in between, so the processor's
caches are as cold as a server's. They go on learning, since that is a part of the cost. The tuner
is held to its costliest arm, and rows are cut as usual. Steps with a prompt in them, or with under
half of the clients, are not counted.

    draft    growing and cutting the trees, less the trained drafter's part
    learn    the proposers, the calibrator and the tuner learning from the result
    rest     scheduling, sampling, verifying, committing and emitting
    drafter  the trained drafter's own part; with draft.sibling=none there is none,
             unless given by --drafter or draft.model
"""

import copy
import json
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from conf.errors import UserError
from conf.registry import NATIVE_TWINS, POLICIES, PROPOSERS
from conf.schema import Config
from pipeline.bench.cli import BenchmarkParser, at_least, run_as_script
from pipeline.bench.drafters.recordings import SavedDrafter
from pipeline.bench.harness import EngineRun, TextMatch, race
from pipeline.bench.model import PLAIN, BenchModel, with_cache_tokens
from pipeline.bench.workload import read_bodies
from serving.core.request import Request
from serving.llm import LLM
from serving.spec_decode.factory import has_native_drafting
from serving.spec_decode.proposer import StagedProposer
from serving.spec_decode.tuner import Arm, UcbTuner

LEARNED_REQUESTS = 300
LEARNING_CLIENTS = 16
MIN_REQUESTS = 6  # for each engine, at any number of clients
SHARED_STATE = ("history", "table", "mixer")


class CostliestArmTuner(UcbTuner):
    """Does a tuner's work, and then drafts with every proposer all the same."""

    def choose(self, arms: Sequence[Arm], load: int, explore: bool) -> Arm:
        super().choose(arms, load, explore)
        return arms[0]


class StageTimedRun(EngineRun):
    """Adds up the time of each stage, over the steps in which enough clients were decoding."""

    def __init__(self, llm: LLM, requests: Sequence[Request], clients: int) -> None:
        super().__init__(llm, requests, clients)
        self.totals = Counter[str]()  # nanoseconds by stage, and also "steps" and "rows"
        self._step = Counter[str]()
        self._least_clients = clients / 2
        engine = llm.engine
        engine.target = copy.copy(engine.target)  # the engines share it, and time it apart
        self._time(engine, "step", "step")
        self._time(engine.target, "forward", "pass")
        self._time(engine.speculator, "draft", "draft")
        self._time(engine.speculator, "observe", "learn")
        is_staged = isinstance(llm.core.trained, StagedProposer)
        for method in ["answer"] if is_staged else ["select", "propose"]:
            self._time(llm.core.trained, method, "drafter")

    def step(self) -> None:
        self._step.clear()
        counts, decode_seconds = self._engine.counts.copy(), self.decode_seconds
        super().step()
        counts = self._engine.counts - counts
        if self.decode_seconds > decode_seconds and counts["passes"] >= self._least_clients:
            self.totals.update(self._step, steps=1, rows=counts["passes"] + counts["drafted"])

    def milliseconds(self) -> dict[str, float]:
        """Return the mean time of each stage in a step."""
        totals = self.totals
        if not totals["steps"]:
            raise UserError("no step had half of the clients decoding: use longer replies")
        nanoseconds = {
            "draft": totals["draft"] - totals["drafter"],
            "learn": totals["learn"],
            "rest": totals["step"] - totals["pass"] - totals["draft"] - totals["learn"],
            "drafter": totals["drafter"],
            "pass": totals["pass"],
        }
        return {stage: total / totals["steps"] / 1e6 for stage, total in nanoseconds.items()}

    def _time(self, owner: object, method: str, stage: str) -> None:
        original: Callable[..., Any] = getattr(owner, method)

        def timed(*arguments: object) -> Any:
            started_at = time.perf_counter_ns()
            result = original(*arguments)
            self._step[stage] += time.perf_counter_ns() - started_at
            return result

        setattr(owner, method, timed)


def draft_in_python(llm: LLM) -> None:
    """Replace a new engine's native proposers and policy with their twins in Python."""
    core, speculator = llm.core, llm.engine.speculator
    ctx = speculator.policy.ctx
    twins = {
        name: resolve_name(path)(ctx) for name, path in PROPOSERS.items() if path in NATIVE_TWINS
    }
    speculator.proposers = [twins.get(each.name, each) for each in speculator.proposers]
    speculator.policy = resolve_name(POLICIES[ctx.config.policy])(ctx)
    core.history, core.table = twins["history"], twins["table"]


def run(
    config: Config,
    learn_file: str,
    eval_file: str,
    *,
    clients: Sequence[int],
    state_file: Path | None,
    drafter_file: Path | None,
) -> None:
    if not has_native_drafting():
        raise UserError("drafting in C was not built; reinstall with a C compiler")
    bodies = read_bodies(eval_file, max(*clients, MIN_REQUESTS))
    drafter = SavedDrafter.load(drafter_file).weights if drafter_file else None
    model = BenchModel(with_room_for(max(*clients, LEARNING_CLIENTS), config))
    costs = model.llm(PLAIN).engine.speculator.costs

    def drafting_llm() -> LLM:
        llm = model.llm(config.draft, costs=copy.deepcopy(costs))
        llm.engine.speculator.tuner = CostliestArmTuner()
        if drafter:
            llm.swap(drafter)
        return llm

    state = learned_state(model, drafting_llm, learn_file, state_file)
    print("temperature clients drafting  rows   draft   learn    rest drafter    pass (ms a step)")
    for temperature in config.temperature or (0,):
        for count in clients:
            llms = {"C": drafting_llm(), "Python": drafting_llm()}
            draft_in_python(llms["Python"])
            for llm in llms.values():
                llm.core.restore(state)
            llms["none"] = model.llm(PLAIN, costs=copy.deepcopy(costs))
            requests = model.requests(bodies[: max(count, MIN_REQUESTS)], temperature=temperature)
            runs = {name: StageTimedRun(llm, requests, count) for name, llm in llms.items()}
            race(*runs.values())
            for name, each in runs.items():
                TextMatch.of(each.replies, runs["none"].replies).require_all(name)
                times = " ".join(f"{value:7.3f}" for value in each.milliseconds().values())
                rows = each.totals["rows"] / each.totals["steps"]
                print(f"{temperature:11g} {count:7} {name:>8} {rows:5.1f} {times}", flush=True)


def with_room_for(clients: int, config: Config) -> Config:
    """Let so many clients decode at once, which they do only if their prompts are read at once."""
    engine = replace(
        config.engine,
        max_requests=config.engine.max_requests or clients,
        prefill_chunk=config.engine.prefill_chunk or 1024,
    )
    return with_cache_tokens(replace(config, engine=engine), 512 * clients)


def learned_state(
    model: BenchModel, new_llm: Callable[[], LLM], file: str, kept_in: Path | None
) -> dict[str, Any]:
    if kept_in and kept_in.exists():
        try:
            saved = json.loads(kept_in.read_bytes())
            return {part: saved[part] for part in SHARED_STATE}
        except (OSError, ValueError, LookupError, TypeError):
            raise UserError(f"{kept_in} is not a state that this benchmark saved") from None
    bodies = read_bodies(file, model.config.limit or LEARNED_REQUESTS)
    llm = new_llm()
    race(EngineRun(llm, model.requests(bodies, temperature=0), LEARNING_CLIENTS))
    state = {part: own for part, own in llm.core.state().items() if part in SHARED_STATE}
    if kept_in:
        kept_in.write_text(json.dumps(state))
    return state


def main(argv: Sequence[str] | None = None) -> None:
    parser = BenchmarkParser(__doc__)
    parser.add_argument("learn_file", metavar="LEARN.jsonl")
    parser.add_argument("eval_file", metavar="EVAL.jsonl")
    parser.add_argument("--clients", type=at_least(1), nargs="+", default=[1, 64])
    parser.add_argument("--state", type=Path, help="keeps what was learned, for the next run")
    parser.add_argument("--drafter", type=Path, help="a head that `drafters.learning` saved")
    options, _, config = parser.parse_with_config(argv, ["draft.self_draft=false"])
    if config.draft.policy != "merged":
        parser.error("only draft.policy=merged has a twin in C")
    run(
        config,
        options.learn_file,
        options.eval_file,
        clients=options.clients,
        state_file=options.state,
        drafter_file=options.drafter,
    )


if __name__ == "__main__":
    run_as_script(main)
