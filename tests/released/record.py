"""Writes a new release's folder: `python -m tests.released.record 0.3`.

It holds the public surface, a tiny home, and the shapes of each kind of drafter.
"""

import json
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import torch

from conf.registry import LIGHT_HEADS
from conf.schema import DraftConfig, StoreConfig, TrainConfig
from datastore.home import open_home
from datastore.traces.store import StoreAddress, TraceStore
from pipeline.traffic.log_cursor import LogCursor
from pipeline.traffic.request_log import RequestLog
from serving.models.draft.drafter import DrafterSpec
from serving.models.loader.loading import open_checkpoint
from tests.released.surface import surface
from tests.support.engines import CheckedLLM, ask, random_head
from tests.support.families import FAMILIES
from tests.support.models import save_tiny
from training.budget import TrainingBudget
from training.checkpoint import CheckpointManager
from training.state_store import TrainerStateStore

LOG = '{"prompt": "One"}\n'
SIBLING_SUFFIX = "-sibling-f2"


def drafter_spec_of(kind, tiny, scratch):
    if kind == "small":
        return DrafterSpec(tiny, tiny)
    if kind == "sibling":
        return DrafterSpec(tiny, sibling=tiny).kinds[0]
    if kind == "mtp":
        hybrid = save_tiny(scratch / "hybrid", dtype=torch.float32, **FAMILIES["qwen3.5"])
        return DrafterSpec(open_checkpoint(str(hybrid)), head=kind)
    return DrafterSpec(tiny, head=kind)


def drafter_shapes(kind, tiny, scratch):
    drafter_spec = drafter_spec_of(kind, tiny, scratch)
    # The tensors from which a version's own sizes are read.
    sizes = {"d2t": torch.zeros(5), "layer.down": torch.zeros(2, 1)}
    if kind == "eagle3":
        sizes = random_head(tiny, vocabulary=5, intermediate_size=8)
    spec = (drafter_spec.small or drafter_spec.target).spec
    return resolve_name(drafter_spec.kind.shapes)(spec, drafter_spec.head, sizes)


def fill_home(path, tiny, scratch):
    with open_home(path, "tiny", "f1", "sqlite") as home:
        llm = CheckedLLM(tiny, draft=DraftConfig())
        llm.run(ask([5, 9, 5, 9], 6, learn=True))
        home.write_engine_state(llm.core.state())
        ((trace, acceptance, _),) = llm.traces
        store = TraceStore(StoreAddress(path, None, "f1", StoreConfig()))
        store.add(replace(trace, conversation=0), acceptance, torch.ones(1, 2))

        state_store = TrainerStateStore(path, "f1")
        weights = {"trained": {"w": torch.ones(2)}}
        workers = SimpleNamespace(rank0=SimpleNamespace(steps=7), state_dict=lambda: weights)
        for kind in ("", SIBLING_SUFFIX):
            budget = TrainingBudget(state_store, TrainConfig(), kind)
            budget.add_trace(trace, 96)
            budget.record_step()
            budget.save()
            checkpoints = CheckpointManager(state_store, TrainConfig(), kind)
            checkpoints.save(workers, champion=3, tenants=["default"])

        home.write_erasures(["legal"])
        (scratch / "log").write_text(LOG)
        requests = RequestLog("", str(scratch / "log"), None)
        for tenant in ("default", "legal"):
            cursor = LogCursor(home.log_cursors_of(tenant), requests)
            cursor.finish(next(cursor.track(requests)))
            cursor.save()


def record(folder, scratch):
    folder.mkdir()
    tiny = open_checkpoint(str(save_tiny(scratch / "tiny")))
    write_by_line(folder / "surface.json", {k: sorted(names) for k, names in surface().items()})
    kinds = ["eagle3", "mtp", *LIGHT_HEADS, "small", "sibling"]
    write_by_line(folder / "drafters.json", {k: drafter_shapes(k, tiny, scratch) for k in kinds})
    fill_home(scratch / "home", tiny, scratch)
    with closing(sqlite3.connect(scratch / "home" / "traces.db")) as database:
        (folder / "traces.sql").write_text("".join(f"{line}\n" for line in database.iterdump()))
    left_out = shutil.ignore_patterns("traces.db*", "lock")
    shutil.copytree(scratch / "home", folder / "home", ignore=left_out)


def write_by_line(path, document):
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(own)}" for key, own in document.items())
    path.write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    (name,) = sys.argv[1:]
    with tempfile.TemporaryDirectory() as temporary:
        record(Path(__file__).parent / name, Path(temporary))
