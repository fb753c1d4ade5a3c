"""How near `draftloop forecast` comes to the engine's tokens a pass.

    python -m pipeline.forecast.accuracy LEARN.jsonl[,...] limit=64

A new engine answers each file's requests greedily, one at a time, with the suffix indexes and all
of `draft.max_rows`. The forecast gets only the log of their texts. Both count its second half.
"""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from conf.errors import UserError
from conf.schema import Config
from pipeline.bench.cli import BenchmarkParser, comma_separated, run_as_script
from pipeline.bench.model import BenchModel
from pipeline.bench.workload import read_bodies
from pipeline.forecast.curves import ALL, replay_log, stage_ends
from pipeline.forecast.replay import SOURCES
from pipeline.traffic.request_log import RequestLog
from serving.llm import LLM

DEFAULT_REQUESTS = 64


def run(config: Config, files: Sequence[str]) -> None:
    model = BenchModel(config)
    draft = replace(config.draft, sources=SOURCES, tune=False)
    for file in files:
        bodies = read_bodies(file, config.limit or DEFAULT_REQUESTS)
        *_, uncounted, last = 0, *stage_ends(len(bodies))
        llm = LLM(model.checkpoint, config.engine, draft, target=model.target)
        requests = model.requests(bodies, temperature=0)
        outputs = [llm.run(request)[0] for request in requests[:uncounted]]
        before = llm.engine.counts.copy()
        outputs += [llm.run(request)[0] for request in requests[uncounted:]]
        counts = llm.engine.counts - before
        if not counts["passes"]:
            raise UserError(f"no reply to {file} has more than one token")

        with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as log:
            for body, output in zip(bodies, outputs, strict=True):
                print(json.dumps({"request": body, "response": output.text}), file=log, flush=True)
            curves = replay_log(
                RequestLog("traffic", log.name, None), model.served, draft, costs={}
            )
        replayed = curves.by_kind[ALL][last].full
        made, forecast = counts["tokens"] / counts["passes"], replayed.tokens / replayed.passes
        error = forecast / made - 1
        name = Path(file).name
        print(f"{name}: engine {made:.2f}, forecast {forecast:.2f}, {error:+.1%}", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = BenchmarkParser(__doc__)
    parser.add_argument("file", metavar="LEARN.jsonl[,...]", type=comma_separated)
    options, _, config = parser.parse_with_config(argv)
    run(config, options.file)


if __name__ == "__main__":
    run_as_script(main)
