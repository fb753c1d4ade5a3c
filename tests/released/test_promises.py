"""Each folder here holds what a release offered and stored. Never edit one: add a migration."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch

from conf.schema import StoreConfig, TrainConfig
from datastore.home import open_home
from datastore.traces.store import StoreAddress, TraceStore
from pipeline.traffic.log_cursor import LogCursor
from pipeline.traffic.request_log import RequestLog
from serving.models.draft.drafter import INTEGER_TENSORS, DrafterWeights
from tests.released.record import LOG, drafter_spec_of
from tests.released.surface import surface
from tests.support.engines import CheckedLLM, ask
from training.budget import TrainingBudget
from training.checkpoint import CheckpointManager
from training.state_store import TrainerStateStore

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/surface.json"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def test_all_that_it_offered_is_still_offered(release):
    now = surface()
    for kind, names in json.loads((release / "surface.json").read_text()).items():
        assert set(names) <= now[kind]


def test_its_home_opens_whole(release, tiny, tmp_path):
    path = shutil.copytree(release / "home", tmp_path / "home")
    with closing(sqlite3.connect(path / "traces.db")) as database:
        database.executescript((release / "traces.sql").read_text())
    (tmp_path / "log").write_text(LOG)
    with open_home(path, "tiny", "f1", "redis") as home:
        store = TraceStore(StoreAddress(path, None, "f1", StoreConfig()))
        ((_, trace),) = store.read(None)
        assert trace.prompt == [5, 9, 5, 9] and store.features.get(trace.id).tolist() == [[1, 1]]

        (llm := CheckedLLM(tiny)).core.restore(state := home.read_engine_state())
        assert json.loads(json.dumps(llm.core.state())) == state and all(
            state[part] for part in ("history", "table", "tuner")
        )
        llm.run(ask([5, 9], 4))

        state_store = TrainerStateStore(path, "f1")
        kinds = [file.stem.removeprefix("f1") for file in (path / "trainer").glob("*.json")]
        assert "" in kinds
        for kind in kinds:
            assert TrainingBudget(state_store, TrainConfig(), kind).progress.steps == 1
            weights, steps, tenants = CheckpointManager(state_store, TrainConfig(), kind).load(3)
            assert (weights["trained"]["w"].tolist(), steps, tenants) == ([1, 1], 7, ["default"])
        assert home.read_erasures() == ["legal"]
        tenants = [file.stem.removeprefix("logs.") for file in path.glob("logs.*.json")]
        for cursors in map(home.log_cursors_of, ["default", *tenants]):
            assert LogCursor(cursors, RequestLog("", str(tmp_path / "log"), None)).played == 1


def test_its_drafters_still_fit(release, tiny, tmp_path):
    for kind, shapes in json.loads((release / "drafters.json").read_text()).items():
        drafter_spec = drafter_spec_of(kind, tiny, tmp_path)
        tensors = {
            name: torch.zeros(
                shape, dtype=torch.int64 if name in INTEGER_TENSORS else torch.bfloat16
            )
            for name, shape in shapes.items()
        }
        weights = DrafterWeights.of(tensors, "").weights
        assert (
            drafter_spec.open(DrafterWeights(weights, drafter_spec.fingerprint, 1, 1)).keys()
            == shapes.keys()
        )
