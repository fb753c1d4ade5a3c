"""Drafting time and memory as the history grows.

python -m pipeline.bench.engine.history REQUESTS.jsonl

The file's prompts stand in for replies. Each time that they run out their tokens are renamed, so
the history never stops meeting new text.
"""

import sys
import time
from itertools import count, islice

import torch

from conf.schema import Config, DraftConfig
from pipeline.bench.engine.step import memory
from pipeline.bench.model import bodies
from pipeline.launch.model import open_model
from serving.core.tree import Tree
from serving.spec_decode.calibration import ProposalCalibrator
from serving.spec_decode.merged_policy import grow
from serving.spec_decode.proposers.suffix import HistorySuffixProposer
from serving.spec_decode.proposers.token_table import TokenTableProposer
from tests.support.engines import ask, sequence_of


def replies(file):
    served = open_model(Config()).served
    texts = [served.tokenizer.encode(body["messages"][-1]["content"], False) for body in bodies(file)]
    for shift in count():
        yield from ([(token + 997 * shift) % 49152 for token in text] for text in texts)


def main(file):
    draft, source, learned = DraftConfig(), replies(file), 0
    history, table = (
        HistorySuffixProposer(draft.history_tokens),
        TokenTableProposer(draft.table_entries),
    )
    next(source)
    idle = memory(torch.device("cpu"))
    print("tokens seen  indexed  table entries  memory MB  drafting ms a step")
    for goal in (30_000, 300_000, 3_000_000):
        while learned < goal:
            seq = sequence_of(ask([1]))
            seq.tokens += (reply := next(source))
            history.learn(seq)
            for i, token in enumerate(reply, 1):
                table._table("default").add(tuple(seq.tokens[max(i - 3, 0) : i]), {token: 1.0})
            learned += len(reply)
        unseen = [reply[:end] for reply in islice(source, 40) for end in range(1, len(reply))]
        trees, calibrator = (
            [Tree(sequence_of(ask(text, 99))) for text in unseen],
            ProposalCalibrator(),
        )
        start = time.perf_counter()
        while trees:
            grow([trees.pop()], [history, table], calibrator, draft.max_rows, 0.02)
        step = (time.perf_counter() - start) / len(unseen)
        size = (memory(torch.device("cpu")) - idle) / 1e6
        print(f"{learned:11} {history.tokens:8} {table.entries:14} {size:10.0f} {step * 1e3:19.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
